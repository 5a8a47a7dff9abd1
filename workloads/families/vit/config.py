"""A vision transformer's settings, and the parameters and positions that follow from them."""

import dataclasses

import numpy as np

from timetrial.workloads.param_spec import ZERO, ParamSpec, lecun, normal, sinusoids, xavier
from timetrial.workloads.settings import Depth, Flag, Rate, Size, check_multiple


@dataclasses.dataclass(frozen=True)
class ViTConfig:
    image_size: Size
    patch: Size
    width: Size
    heads: Size
    layers: Depth
    mlp_width: Size
    classes: Size
    dropout_rate: Rate
    augment: Flag

    def __post_init__(self) -> None:
        check_multiple("image_size", self.image_size, self.patch, "patch")
        check_multiple("width", self.width, self.heads, "heads")
        check_multiple("width", self.width, 4)

    def positions(self) -> np.ndarray:
        """A row for each patch: its column's sinusoids, and then its row's."""
        side = self.image_size // self.patch
        table = sinusoids(side, self.width // 2)
        return np.concatenate((np.tile(table, (side, 1)), table.repeat(side, axis=0)), axis=1)

    @property
    def mixes(self) -> bool:
        return self.augment

    def param_spec(self) -> ParamSpec:
        width, spec = self.width, ParamSpec(self.width, "head", "head")
        spec.layer("pre_logits", "pre_logits", (width, width), lecun)
        patches = (width, 3, self.patch, self.patch)
        spec.layer("conv_patch_extract", "conv_patch_extract", patches, lecun)
        for n in range(self.layers):
            name, path = f"encoder.net.{n}", f"Transformer/encoderblock_{n}"
            spec.layer_norm(f"{name}.layer_norm0", f"{path}/LayerNorm_0", width)
            own, attention = f"{name}.self_attention1", f"{path}/MultiHeadDotProductAttention_1"
            for part in ("query", "key", "value"):
                spec.to_heads(f"{own}.{part}", attention, (part,), self.heads, has_bias=True)
            spec.from_heads(f"{own}.out", attention, self.heads, has_bias=True)
            spec.layer_norm(f"{name}.layer_norm2", f"{path}/LayerNorm_2", width)
            for k, shape in enumerate(((self.mlp_width, width), (width, self.mlp_width))):
                dense = f"{path}/MlpBlock_3/Dense_{k}"
                spec.layer(f"{name}.mlp3.linear{k + 1}", dense, shape, xavier, normal(1e-6))
        spec.layer_norm("encoder.encoder_norm", "Transformer/encoder_layernorm", width)
        spec.layer("head", "head", (self.classes, width), ZERO)
        return spec
