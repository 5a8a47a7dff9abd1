"""The U-Net in PyTorch."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.execution import Execution
from timetrial.workloads.families.unet import metrics
from timetrial.workloads.families.unet.config import EPSILON, SLOPE, UNetConfig
from timetrial.workloads.pytorch import internals, layers, modules, numerics
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel

# With fewer, a CPU's channels-last norm takes longer than reordering there and back.
_FEWEST_CHANNELS_LAST = 32
# From so many values in an example, a call for each example costs less than it saves.
_FEWEST_VALUES_APART = 2**16


class InstanceNorm(nn.Module):
    """With fp32 statistics. PyTorch's own class would give up the channels-last order."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        channels, is_tuned = x.shape[1], x.is_cpu and not internals.functorch_is_active()
        if is_tuned and channels < _FEWEST_CHANNELS_LAST:
            normed = F.group_norm(x.contiguous(), channels, eps=EPSILON)
            return normed.to(x.dtype, memory_format=torch.channels_last)
        if is_tuned and x.shape[1:].numel() >= _FEWEST_VALUES_APART and not modules.is_traced():
            # A CPU's batch norm is the fast kernel for this order. An fp32 gain keeps its sums so.
            gain, options = torch.ones(channels), (None, True, 0.0, EPSILON)
            return torch.cat([F.batch_norm(one, None, None, gain, *options) for one in x.split(1)])
        return F.group_norm(x, channels, eps=EPSILON).to(x.dtype)


class PlainInstanceNorm(nn.Module):
    """PyTorch's own, as autocast alone would leave it."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with numerics.autocast(x.device, False):
            return F.instance_norm(x, eps=EPSILON)


def _activation(plain: bool) -> tuple[nn.Module, ...]:
    return PlainInstanceNorm() if plain else InstanceNorm(), nn.LeakyReLU(SLOPE, inplace=True)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, dropout_rate: float, plain: bool) -> None:
        super().__init__()
        self.conv_layers = nn.Sequential()
        for width in (inputs, outputs):
            convolution = nn.Conv2d(width, outputs, 3, padding=1, bias=False)
            self.conv_layers.extend([convolution, *_activation(plain), nn.Dropout2d(dropout_rate)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv_layers(x)


class Upsample(nn.Module):
    def __init__(self, outputs: int, plain: bool) -> None:
        super().__init__()
        convolution = nn.ConvTranspose2d(2 * outputs, outputs, 2, stride=2, bias=False)
        self.layers = nn.Sequential(convolution, *_activation(plain))

    def forward(self, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        x = self.layers(x)
        if x.shape != skip.shape:
            x = F.pad(x, (0, skip.shape[3] % 2, 0, skip.shape[2] % 2), "reflect")
        return torch.cat((x, skip), dim=1)


class Head(nn.Conv2d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        assert self.bias is not None
        return layers.exact_matmul(x.permute(0, 2, 3, 1), self.weight.view(-1, 1)) + self.bias


class UNet(nn.Module):
    def __init__(self, config: UNetConfig, execution: Execution) -> None:
        super().__init__()
        self.execution, self.remat = execution, execution.remat
        widths, plain = config.widths, execution.plain
        block = functools.partial(Block, dropout_rate=config.dropout_rate, plain=plain)
        self.down_sample_layers = nn.ModuleList(map(block, [1, *widths], widths))
        self.conv = block(widths[-1], 2 * widths[-1])
        self.up_conv = nn.ModuleList(block(2 * width, width) for width in reversed(widths))
        head = (nn.Conv2d if plain else Head)(widths[0], 1, 1)
        self.up_conv[-1] = nn.Sequential(self.up_conv[-1], head)
        self.up_transpose_conv = nn.ModuleList(Upsample(width, plain) for width in reversed(widths))

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        x, skips = layers.laid_out_for_convolutions(slices[:, None], self.execution), []
        for block in self.down_sample_layers:
            skips.append(layers.run_block(block, self.remat, x))
            x = F.avg_pool2d(skips[-1], 2)
        x = layers.run_block(self.conv, self.remat, x)
        for upsample, block in zip(self.up_transpose_conv, self.up_conv, strict=True):
            x = layers.run_block(block, self.remat, upsample(x, skips.pop()))
        return x.view(slices.shape)


def pytorch_model(config: UNetConfig, workload: PyTorchWorkload) -> PyTorchModel:
    return PyTorchModel(
        parameters=config.param_spec(),
        network=lambda: UNet(config, workload.execution),
        loss=metrics.LOSS,
        eval_outputs=metrics.eval_outputs,
        has_dropout=True,
    )
