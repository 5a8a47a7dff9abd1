"""The settings that both speech models have, and the parameters of their first layers."""

import dataclasses

from timetrial.common.errors import UsageError
from timetrial.workloads.families.speech import features
from timetrial.workloads.param_spec import ParamSpec, xavier
from timetrial.workloads.settings import DepthOrZero, Rate, Size, SizeOrZero

BATCH_NORM_EPSILON = 1e-3


def subsampled(size: int) -> int:
    """An axis after both strided convolutions."""
    return -(-size // 4)


def same_padding(size: int) -> tuple[int, int]:
    """Before and after an axis, for a window of 3 at a stride of 2."""
    return size % 2, 1


@dataclasses.dataclass(frozen=True)
class SpeechConfig:
    vocab_size: Size
    width: Size
    #: The longest input: in samples, or in frames if it comes as features.
    samples: Size
    #: The longest transcript, in tokens.
    label_width: Size
    #: 0 for audio. Otherwise the input is frames of so many numbers, which skip the front end.
    features: SizeOrZero
    time_mask_count: DepthOrZero
    freq_mask_count: DepthOrZero
    dropout_rate: Rate
    #: The share of its running statistics that a batch norm keeps in each step.
    batch_norm_decay: Rate

    def __post_init__(self) -> None:
        if self.frames < 1 or self.vocab_size < 4:
            raise UsageError(
                f"`model.samples` must exceed {features.WINDOW}, and `model.vocab_size` 3."
            )

    @property
    def frames(self) -> int:
        return self.samples if self.features else features.count_frames(self.samples)

    @property
    def flattened(self) -> int:
        """The width of a frame that leaves the convolutions."""
        return subsampled(self.features or features.MELS) * self.width

    def subsampling(self, linear: str) -> ParamSpec:
        """A spec that starts with these layers. Only the name of the last differs."""
        spec = ParamSpec(self.width, "lin", "Dense_0")
        for n, channels in enumerate((1, self.width)):
            name, path = f"subsample.conv{n + 1}", f"Subsample_0/Conv2dSubsampling_{n}"
            spec.layer(name, path, (self.width, channels, 3, 3), xavier, weight="kernel")
        shape = (self.width, self.flattened)
        spec.layer(f"subsample.{linear}", "Subsample_0/Dense_0", shape, xavier)
        return spec

    def add_head(self, spec: ParamSpec) -> ParamSpec:
        spec.layer_norm("ln", "LayerNorm_0", self.width, gain=0, weight="scale")
        spec.layer("lin", "Dense_0", (self.vocab_size, self.width), xavier)
        return spec
