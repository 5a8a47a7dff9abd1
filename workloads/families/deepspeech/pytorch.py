"""DeepSpeech in PyTorch.

Shapes: B batch, T frames, D width. `real_BT1` is True where a frame isn't padding.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.execution import Execution
from timetrial.workloads.families.deepspeech.config import DIRECTIONS, DeepSpeechConfig
from timetrial.workloads.families.speech import pytorch as speech
from timetrial.workloads.pytorch import recurrent
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel

# Several, so that the rows stay aligned for the fast kernels.
_FLAG_COLUMNS = 8
_SHUT = -1024.0


class Lstm(nn.Module):
    """Both directions in one call of the library's kernel, with `nn.LSTM`'s parameters.

    The backward direction must start at each utterance's last real frame. Packing would copy the
    lengths to the host in every layer. Instead, further inputs flag the padding and shut the input
    gate there, so the state stays exactly zero until that frame.
    """

    def __init__(self, config: DeepSpeechConfig) -> None:
        super().__init__()
        self.parts = tuple(config.lstm_shapes)
        for direction in DIRECTIONS:
            for part, size in config.lstm_shapes.items():
                initial = 0.1 * torch.randn(size)
                self.register_parameter(f"{part}_{direction}", nn.Parameter(initial))

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        rows, state, weights = len(x_BTD), x_BTD.shape[-1] // 2, []
        shut = F.pad(x_BTD.new_full((state, _FLAG_COLUMNS), _SHUT), (0, 0, 0, 3 * state))
        for direction in DIRECTIONS:
            from_inputs, *others = (getattr(self, f"{part}_{direction}") for part in self.parts)
            weights += [torch.cat((from_inputs, shut), dim=1), *others]
        flagged = torch.cat((x_BTD, (~real_BT1).float().expand(-1, -1, _FLAG_COLUMNS)), dim=-1)
        return _both_ways(flagged, x_BTD.new_zeros(2, rows, state), weights).float()


@torch.compiler.disable
def _both_ways(
    x_BTD: torch.Tensor, zeros: torch.Tensor, weights: list[torch.Tensor]
) -> torch.Tensor:
    one_layer = (True, 1, 0.0, torch.is_grad_enabled(), True, True)
    return recurrent.with_loose_weights(torch.lstm, x_BTD, (zeros, zeros), weights, *one_layer)[0]


class Recurrent(nn.Module):
    def __init__(self, config: DeepSpeechConfig) -> None:
        super().__init__()
        self.bn_normalization_layer = speech.BatchNorm(config, "weight", spans_ranks=True)
        self.lstm = Lstm(config)

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        return self.lstm(self.bn_normalization_layer(x_BTD, real_BT1), real_BT1) * real_BT1


class FeedForward(nn.Module):
    def __init__(self, config: DeepSpeechConfig) -> None:
        super().__init__()
        self.bn_normalization_layer = speech.BatchNorm(config, "weight", spans_ranks=True)
        self.lin = nn.Linear(config.width, config.width)
        self.dropout = nn.Dropout(config.dropout_rate)

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        normed_BTD = self.bn_normalization_layer(x_BTD, real_BT1)
        return self.dropout(self.lin(normed_BTD).relu() * real_BT1)


class DeepSpeech(nn.Module):
    def __init__(self, config: DeepSpeechConfig, execution: Execution) -> None:
        super().__init__()
        self.front_end = speech.FrontEnd(config)
        self.subsample = speech.Subsample(config, execution, "lin")
        self.dropout = nn.Dropout(config.dropout_rate)
        self.lstms = nn.ModuleList(Recurrent(config) for _ in range(config.lstm_layers))
        self.ffns = nn.ModuleList(FeedForward(config) for _ in range(config.ffn_layers))
        self.ln = speech.LayerNorm(config.width)
        self.lin = nn.Linear(config.width, config.vocab_size)

    def forward(self, inputs: torch.Tensor, paddings: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x_BTD, real_BT1 = self.subsample(*self.front_end(inputs, paddings))
        x_BTD = self.dropout(x_BTD)
        for branch in (*self.lstms, *self.ffns):
            x_BTD = x_BTD + branch(x_BTD, real_BT1)
        return self.lin(self.ln(x_BTD)), (~real_BT1[..., 0]).float()


def pytorch_model(config: DeepSpeechConfig, workload: PyTorchWorkload) -> PyTorchModel:
    execution = workload.execution
    model = speech.model(config.param_spec(), lambda: DeepSpeech(config, execution), execution)
    return dataclasses.replace(model, has_lstm=True)
