"""A language model's settings, and the parameters and RoPE tables that follow from them."""

import dataclasses
import math
from typing import Annotated

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.workloads import settings
from timetrial.workloads.param_spec import ParamSpec, Tensor, constant, normal
from timetrial.workloads.spec import ParameterType as Type

# The head's matmul is padded to this multiple, since an odd size such as 50,257 misses an
# accelerator's fast kernels.
HEAD_MULTIPLE = 128
NORM_EPSILON = 1e-6
_INIT_STD = 0.02
_ROPE_BASE = 500_000.0
_Size = Annotated[int, settings.COUNT]


@dataclasses.dataclass(frozen=True)
class LmConfig:
    vocab_size: _Size
    width: _Size
    heads: _Size
    layers: Annotated[int, settings.whole(1, 100_000)]
    mlp_width: _Size
    context: _Size

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise UsageError(
                f"`model.width` ({self.width}) must split into `model.heads` ({self.heads}) "
                "heads of an even size, because RoPE rotates pairs."
            )
        for key in ("context", "vocab_size"):
            if getattr(self, key) < 2:
                raise UsageError(f"`model.{key}` must be at least 2.")

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def param_spec(self) -> ParamSpec:
        width, mlp = self.width, self.mlp_width
        spec = ParamSpec(width, "embed_tokens", "lm_head", "embed", "embedding")
        usual, last = normal(_INIT_STD), normal(_INIT_STD / math.sqrt(2 * self.layers))
        gain = Tensor((width,), Type.LAYER_NORM_SCALE, constant(1))
        scale = Tensor((), Type.WEIGHT, constant(math.log2(self.context**2 - self.context)))
        table = Tensor((self.vocab_size, width), Type.EMBEDDING, usual)
        spec.add("embed_tokens.weight", "embed/embedding", table)
        for n in range(self.layers):
            name, path = f"layers.{n}", f"blocks_{n}"
            own, attention = f"{name}.attn", f"{path}/CausalAttn_0"
            spec.add(f"{own}.attn_scale", f"{attention}/attn_scale", scale)
            qkv, out = ("query", "key", "value"), f"{attention}/attn_out_proj"
            spec.to_heads(f"{own}.w_qkv", attention, qkv, self.heads, False, usual)
            spec.layer(f"{own}.w_out", out, (width, width), last, None, Type.ATTENTION_OUT)
            spec.add(f"{name}.attn_norm.weight", f"{path}/RMSNorm_0/scale", gain)
            spec.layer(f"{name}.mlp.fc1", f"{path}/Mlp_0/Dense_0", (2 * mlp, width), usual, None)
            spec.layer(f"{name}.mlp.fc2", f"{path}/Mlp_0/Dense_1", (width, mlp), last, None)
            spec.add(f"{name}.mlp_norm.weight", f"{path}/RMSNorm_1/scale", gain)
        spec.add("out_norm.weight", "out_ln/scale", gain)
        return spec

    def rope_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The cosines and sines of the RoPE angles, each of shape (context, head size / 2)."""
        exponents = np.arange(0, self.head_size, 2) / self.head_size
        frequencies = (_ROPE_BASE**-exponents).astype(np.float32)
        angles = np.arange(self.context, dtype=np.float32)[:, None] * frequencies
        return np.cos(angles), np.sin(angles)
