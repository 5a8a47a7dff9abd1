"""The settings that both speech models have, and the parameters of their first layers."""

import dataclasses

from timetrial.common.errors import UsageError
from timetrial.workloads.layout import Layout, xavier
from timetrial.workloads.speech import features

BATCH_NORM_EPSILON = 1e-3


def subsampled(size: int) -> int:
    """An axis after both strided convolutions."""
    return -(-size // 4)


def same_padding(size: int) -> tuple[int, int]:
    """Before and after an axis, for a window of 3 at a stride of 2."""
    return size % 2, 1


@dataclasses.dataclass(frozen=True)
class Shape:
    vocab_size: int
    width: int
    #: The longest input: in samples, or in frames if it comes as features.
    samples: int
    #: The longest transcript, in tokens.
    label_width: int
    #: 0 for audio. Otherwise the input is frames of so many numbers, which skip the front end.
    features: int
    time_mask_count: int
    freq_mask_count: int
    dropout_rate: float
    #: The share of its running statistics that a batch norm keeps in each step.
    batch_norm_decay: float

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

    def subsampling(self, linear: str) -> Layout:
        """A layout that starts with these layers. Only the name of the last differs."""
        layout = Layout(self.width, "lin", "Dense_0")
        for n, channels in enumerate((1, self.width)):
            name, path = f"subsample.conv{n + 1}", f"Subsample_0/Conv2dSubsampling_{n}"
            layout.layer(name, path, (self.width, channels, 3, 3), xavier, weight="kernel")
        shape = (self.width, self.flattened)
        layout.layer(f"subsample.{linear}", "Subsample_0/Dense_0", shape, xavier)
        return layout

    def add_head(self, layout: Layout) -> Layout:
        layout.layer_norm("ln", "LayerNorm_0", self.width, gain=0, weight="scale")
        layout.layer("lin", "Dense_0", (self.vocab_size, self.width), xavier)
        return layout
