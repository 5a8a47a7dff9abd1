"""A translation model's settings, and the parameters that follow from them."""

import dataclasses
from collections.abc import Mapping

from timetrial.common.errors import UsageError
from timetrial.workloads.param_spec import ParamSpec, Tensor, normal, xavier
from timetrial.workloads.settings import Depth, Rate, Size, check_multiple
from timetrial.workloads.spec import ParameterType
from timetrial.workloads.spec import Tensor as Array

BEAMS = 4
ATTENTION = "MultiHeadDotProductAttention"


def visible(batch: Mapping[str, Array], queries: str, keys: str) -> Array:
    """Which keys each query may see, as (B, 1, T, S): the real ones of its own sentence."""
    seen = (batch[queries] > 0)[:, :, None] & (batch[keys] > 0)[:, None]
    if (segments := batch.get(f"{queries}_segmentation")) is not None:
        seen = seen & (segments[:, :, None] == batch[f"{keys}_segmentation"][:, None])
    return seen[:, None]


def length_penalty(tokens: Array) -> Array:
    """What divides a finished translation's log-probability."""
    return ((5 + tokens) / 6) ** 0.6


@dataclasses.dataclass(frozen=True)
class TranslationConfig:
    vocab_size: Size
    width: Size
    heads: Size
    #: Of the encoder, and of the decoder.
    layers: Depth
    mlp_width: Size
    #: Of a row, in tokens.
    length: Size
    dropout_rate: Rate

    def __post_init__(self) -> None:
        check_multiple("width", self.width, self.heads, "heads")
        check_multiple("width", self.width, 2)
        if self.vocab_size < 2 * BEAMS or self.length < 2:
            raise UsageError(f"`model.vocab_size` must reach {2 * BEAMS}, and `model.length` 2.")

    def param_spec(self) -> ParamSpec:
        spec = ParamSpec(self.width, "shared_embedding", "shared_embedding")
        table = Tensor((self.vocab_size, self.width), ParameterType.EMBEDDING, normal(1))
        spec.add("shared_embedding.weight", "shared_embedding/embedding", table)
        for side, prefix in (("encoder", "encoder"), ("decoder", "encoderdecoder")):
            for n in range(self.layers):
                name, path = f"{side}.{side}.layers.{n}", f"{side}/{prefix}block_{n}"
                self._add_layer(spec, name, path, crosses=side == "decoder")
            spec.layer_norm(f"{side}.{side}.norm", f"{side}/{prefix}_layernorm", self.width)
        return spec

    def _add_layer(self, spec: ParamSpec, name: str, path: str, crosses: bool) -> None:
        attentions: dict[str, dict[str, tuple[str, ...]]] = {
            "self_attn": {"in_proj": ("query", "key", "value")}
        }
        if crosses:
            attentions["multihead_attn"] = {"q_proj": ("query",), "kv_proj": ("key", "value")}
        for n, (attention, projections) in enumerate(attentions.items()):
            own = f"{path}/{ATTENTION}_{n}"
            for projection, parts in projections.items():
                spec.to_heads(f"{name}.{attention}.{projection}", own, parts, self.heads, False)
            spec.from_heads(f"{name}.{attention}.out_proj", own, self.heads, has_bias=False)
        for n, shape in enumerate(((self.mlp_width, self.width), (self.width, self.mlp_width))):
            dense = f"{path}/MlpBlock_0/Dense_{n}"
            spec.layer(f"{name}.linear{n + 1}", dense, shape, xavier, normal(1e-6))
        for n in range(2 + crosses):
            spec.layer_norm(f"{name}.norm{n + 1}", f"{path}/LayerNorm_{n}", self.width)
