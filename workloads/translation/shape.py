"""A translation model's settings, and the parameters that follow from them."""

import dataclasses
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.workloads import twinned
from timetrial.workloads.layout import Layout, Tensor, normal, xavier
from timetrial.workloads.spec import ParameterType

BEAMS = 4
ATTENTION = "MultiHeadDotProductAttention"


def length_penalty(tokens: Any) -> Any:
    """What divides a finished translation's log-probability."""
    return ((5 + tokens) / 6) ** 0.6


@dataclasses.dataclass(frozen=True)
class Shape:
    vocab_size: int
    width: int
    heads: int
    #: Of the encoder, and of the decoder.
    layers: int
    mlp_width: int
    #: Of a row, in tokens.
    length: int
    dropout_rate: float

    def __post_init__(self) -> None:
        twinned.check_multiple(self, "width", self.heads, "`model.heads`")
        twinned.check_multiple(self, "width", 2, "2")
        if self.vocab_size < 2 * BEAMS or self.length < 2:
            raise UsageError(f"`model.vocab_size` must reach {2 * BEAMS}, and `model.length` 2.")

    def layout(self) -> Layout:
        layout = Layout(self.width, "shared_embedding", "shared_embedding")
        table = Tensor((self.vocab_size, self.width), ParameterType.EMBEDDING, normal(1))
        layout.add("shared_embedding.weight", "shared_embedding/embedding", table)
        for side, prefix in (("encoder", "encoder"), ("decoder", "encoderdecoder")):
            for n in range(self.layers):
                name, path = f"{side}.{side}.layers.{n}", f"{side}/{prefix}block_{n}"
                self._add_layer(layout, name, path, crosses=side == "decoder")
            layout.layer_norm(f"{side}.{side}.norm", f"{side}/{prefix}_layernorm", self.width)
        return layout

    def _add_layer(self, layout: Layout, name: str, path: str, crosses: bool) -> None:
        attentions: dict[str, Any] = {"self_attn": {"in_proj": ("query", "key", "value")}}
        if crosses:
            attentions["multihead_attn"] = {"q_proj": ("query",), "kv_proj": ("key", "value")}
        for n, (attention, projections) in enumerate(attentions.items()):
            own = f"{path}/{ATTENTION}_{n}"
            for projection, parts in projections.items():
                layout.to_heads(f"{name}.{attention}.{projection}", own, parts, self.heads, False)
            layout.from_heads(f"{name}.{attention}.out_proj", own, self.heads, has_bias=False)
        for n, shape in enumerate(((self.mlp_width, self.width), (self.width, self.mlp_width))):
            dense = f"{path}/MlpBlock_0/Dense_{n}"
            layout.layer(f"{name}.linear{n + 1}", dense, shape, xavier, normal(1e-6))
        for n in range(2 + crosses):
            layout.layer_norm(f"{name}.norm{n + 1}", f"{path}/LayerNorm_{n}", self.width)
