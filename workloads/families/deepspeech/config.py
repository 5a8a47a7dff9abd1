"""DeepSpeech's settings, and the parameters that follow from them."""

import dataclasses
import functools

import numpy as np

from timetrial.workloads.families.speech.config import SpeechConfig
from timetrial.workloads.param_spec import Leaf, ParamSpec, Tensor, uniform, xavier
from timetrial.workloads.settings import Depth, check_multiple
from timetrial.workloads.spec import ParameterType

#: Input, forget, cell and output, in the order of PyTorch's rows.
GATES = "ifgo"
#: What ends the names of each direction's parameters in PyTorch.
DIRECTIONS = ("l0", "l0_reverse")


@dataclasses.dataclass(frozen=True)
class DeepSpeechConfig(SpeechConfig):
    lstm_layers: Depth
    ffn_layers: Depth

    def __post_init__(self) -> None:
        super().__post_init__()
        check_multiple("width", self.width, 2)

    @property
    def lstm_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one direction."""
        rows, state = 2 * self.width, self.width // 2
        matrices = {"weight_ih": (rows, self.width), "weight_hh": (rows, state)}
        return {**matrices, "bias_ih": (rows,), "bias_hh": (rows,)}

    def param_spec(self) -> ParamSpec:
        spec, width = self.subsampling("lin"), self.width
        for n in range(self.lstm_layers):
            name, path = f"lstms.{n}", f"BatchRNN_{n}"
            spec.batch_norm(f"{name}.bn_normalization_layer", f"{path}/BatchNorm_0", width, gain=0)
            for k, direction in enumerate(DIRECTIONS):
                cell = f"{path}/LSTM_0/LSTM/LSTMSequenceEncoder_{k}/cell"
                self._add_cell(spec, f"{name}.lstm.{{}}_{direction}", cell)
        for n in range(self.ffn_layers):
            name, path = f"ffns.{n}", f"FeedForwardModule_{n}"
            spec.batch_norm(f"{name}.bn_normalization_layer", f"{path}/BatchNorm_0", width, gain=0)
            spec.layer(f"{name}.lin", f"{path}/Dense_0", (width, width), xavier)
        return self.add_head(spec)

    def _add_cell(self, spec: ParamSpec, pattern: str, path: str) -> None:
        """JAX has a leaf for each gate, and one bias, which is the sum of PyTorch's two."""
        state = self.width // 2
        for part, size in self.lstm_shapes.items():
            kind = ParameterType.WEIGHT if size[1:] else ParameterType.BIAS
            initial = uniform(-(state**-0.5), state**-0.5)
            spec.tensors[pattern.format(part)] = Tensor(size, kind, initial, stacked=len(GATES))
        biases = pattern.format("bias_ih"), pattern.format("bias_hh")
        for n, gate in enumerate(GATES):
            own = functools.partial(_of_gate, n)
            spec.view(pattern.format("weight_ih"), f"{path}/i{gate}/kernel", own)
            spec.view(pattern.format("weight_hh"), f"{path}/h{gate}/kernel", own)
            spec.leaves[f"{path}/h{gate}/bias"] = Leaf((state,), ParameterType.BIAS, biases, own)


def _of_gate(number: int, *tensors: np.ndarray) -> np.ndarray:
    return np.split(functools.reduce(np.add, tensors), len(GATES))[number].T
