"""The model's tensors in NumPy: their order, shapes and initial values, and the RoPE tables.

Names and layouts are PyTorch's. The JAX side splits and transposes them.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from timetrial.workloads.lm.shape import ModelShape
from timetrial.workloads.spec import ParameterType

NORM_EPSILON = 1e-6
_INIT_STD = 0.02
_ROPE_BASE = 500_000.0


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    type: ParameterType
    #: The initial values' mean and standard deviation.
    mean: float = 0.0
    std: float = 0.0


def tensor_specs(model: ModelShape) -> Iterator[TensorSpec]:
    width, mlp, kind = model.width, model.mlp_width, ParameterType
    std, out_std = _INIT_STD, _INIT_STD / math.sqrt(2 * model.layers)
    scale = math.log2(model.context**2 - model.context)
    yield TensorSpec("embed_tokens.weight", (model.vocab_size, width), kind.EMBEDDING, std=std)
    for layer in (f"layers.{n}" for n in range(model.layers)):
        yield from (
            TensorSpec(f"{layer}.attn.attn_scale", (), kind.WEIGHT, mean=scale),
            TensorSpec(
                f"{layer}.attn.w_qkv.weight", (3 * width, width), kind.ATTENTION_QKV, 0, std
            ),
            TensorSpec(
                f"{layer}.attn.w_out.weight", (width, width), kind.ATTENTION_OUT, 0, out_std
            ),
            TensorSpec(f"{layer}.attn_norm.weight", (width,), kind.LAYER_NORM_SCALE, mean=1),
            TensorSpec(f"{layer}.mlp.fc1.weight", (2 * mlp, width), kind.WEIGHT, std=std),
            TensorSpec(f"{layer}.mlp.fc2.weight", (width, mlp), kind.WEIGHT, std=out_std),
            TensorSpec(f"{layer}.mlp_norm.weight", (width,), kind.LAYER_NORM_SCALE, mean=1),
        )
    yield TensorSpec("out_norm.weight", (width,), kind.LAYER_NORM_SCALE, mean=1)


def parameter_count(model: ModelShape) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensor_specs(model))


def initial_weights(model: ModelShape, rng: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yields one tensor at a time, so that a model larger than the host's memory can be sharded."""
    words = [int(word) % 2**32 for word in np.asarray(rng).ravel()]
    for index, tensor in enumerate(tensor_specs(model)):
        # NumPy guarantees RandomState's stream across releases, and not Generator's.
        noise = np.random.RandomState([*words, index]).standard_normal(tensor.shape)
        yield tensor.name, np.asarray(tensor.mean + tensor.std * noise, np.float32)


def rope_tables(model: ModelShape) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and sines of the RoPE angles, each of shape (context, head size / 2)."""
    exponents = np.arange(0, model.head_size, 2) / model.head_size
    frequencies = (_ROPE_BASE**-exponents).astype(np.float32)
    angles = np.arange(model.context, dtype=np.float32)[:, None] * frequencies
    return np.cos(angles), np.sin(angles)
