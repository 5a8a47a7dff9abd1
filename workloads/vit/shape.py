"""A vision transformer's settings, and the parameters and positions that follow from them."""

import dataclasses

import numpy as np

from timetrial.workloads import twinned
from timetrial.workloads.layout import ZERO, Layout, lecun, normal, sinusoids, xavier


@dataclasses.dataclass(frozen=True)
class Shape:
    image_size: int
    patch: int
    width: int
    heads: int
    layers: int
    mlp_width: int
    classes: int
    dropout_rate: float
    augment: bool

    def __post_init__(self) -> None:
        twinned.check_multiple(self, "image_size", self.patch, "`model.patch`")
        twinned.check_multiple(self, "width", self.heads, "`model.heads`")
        twinned.check_multiple(self, "width", 4, "4")

    def positions(self) -> np.ndarray:
        """A row for each patch: its column's sinusoids, and then its row's."""
        side = self.image_size // self.patch
        table = sinusoids(side, self.width // 2)
        return np.concatenate((np.tile(table, (side, 1)), table.repeat(side, axis=0)), axis=1)

    def layout(self) -> Layout:
        width, layout = self.width, Layout(self.width, "head", "head")
        layout.layer("pre_logits", "pre_logits", (width, width), lecun)
        patches = (width, 3, self.patch, self.patch)
        layout.layer("conv_patch_extract", "conv_patch_extract", patches, lecun)
        for n in range(self.layers):
            name, path = f"encoder.net.{n}", f"Transformer/encoderblock_{n}"
            layout.layer_norm(f"{name}.layer_norm0", f"{path}/LayerNorm_0", width)
            own, attention = f"{name}.self_attention1", f"{path}/MultiHeadDotProductAttention_1"
            for part in ("query", "key", "value"):
                layout.to_heads(f"{own}.{part}", attention, (part,), self.heads, has_bias=True)
            layout.from_heads(f"{own}.out", attention, self.heads, has_bias=True)
            layout.layer_norm(f"{name}.layer_norm2", f"{path}/LayerNorm_2", width)
            for k, shape in enumerate(((self.mlp_width, width), (width, self.mlp_width))):
                dense = f"{path}/MlpBlock_3/Dense_{k}"
                layout.layer(f"{name}.mlp3.linear{k + 1}", dense, shape, xavier, normal(1e-6))
        layout.layer_norm("encoder.encoder_norm", "Transformer/encoder_layernorm", width)
        layout.layer("head", "head", (self.classes, width), ZERO)
        return layout
