"""A U-Net's settings, and the parameters that follow from them."""

import dataclasses

from timetrial.common.errors import UsageError
from timetrial.workloads.param_spec import ParamSpec, Tensor, lecun
from timetrial.workloads.settings import Depth, Rate, Size
from timetrial.workloads.spec import ParameterType

EPSILON, SLOPE = 1e-5, 0.2
SSIM_WINDOW = 7


@dataclasses.dataclass(frozen=True)
class UNetConfig:
    #: Of the first level. Each later one doubles them.
    channels: Size
    levels: Depth
    image_size: Size
    dropout_rate: Rate

    def __post_init__(self) -> None:
        if self.image_size < (least := max(2 ** (self.levels + 1), SSIM_WINDOW)):
            raise UsageError(f"with these `model.levels`, `model.image_size` must reach {least}.")

    @property
    def widths(self) -> list[int]:
        """Of each level, from the top."""
        return [self.channels * 2**level for level in range(self.levels)]

    def param_spec(self) -> ParamSpec:
        widths, last = self.widths, f"up_conv.{self.levels - 1}"
        spec = ParamSpec(2 * widths[-1], f"{last}.1", "Conv_0")
        blocks = [
            *((f"down_sample_layers.{n}", w // 2 if n else 1, w) for n, w in enumerate(widths)),
            ("conv", widths[-1], 2 * widths[-1]),
            *((f"up_conv.{n}", 2 * w, w) for n, w in enumerate(widths[:0:-1])),
            (f"{last}.0", 2 * widths[0], widths[0]),
        ]
        for index, (name, inputs, outputs) in enumerate(blocks):
            for n, shape in enumerate(((outputs, inputs, 3, 3), (outputs, outputs, 3, 3))):
                path = f"ConvBlock_{index}/Conv_{n}"
                spec.layer(f"{name}.conv_layers.{4 * n}", path, shape, lecun, bias=None)
        spec.layer(f"{last}.1", "Conv_0", (1, widths[0], 1, 1), lecun)
        for n, width in enumerate(reversed(widths)):
            spec.add(
                f"up_transpose_conv.{n}.layers.0.weight",
                f"TransposeConvBlock_{n}/ConvTranspose_0/kernel",
                Tensor((2 * width, width, 2, 2), ParameterType.CONV_WEIGHT, lecun),
                lambda weight: weight.transpose(2, 3, 0, 1)[::-1, ::-1],
            )
        return spec
