"""Greedy decoding in JAX, with a KV cache and without. `pytorch_decoding` mirrors it.

Shapes: B rows, T time, S the cache's positions, D width, H heads, K head size, V vocabulary.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array
from jax.sharding import Mesh

from timetrial.workloads.execution import Execution
from timetrial.workloads.families.lm.config import HEAD_MULTIPLE, NORM_EPSILON
from timetrial.workloads.families.lm.jax import attention, matmul
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.model import Mode, Params
from timetrial.workloads.task import Task

#: Each layer's keys and values, of shape (slots, H, S, K).
_Cache = list[list[Array]]
_Mix = Callable[[int, Array, Array, Array], Array]
# Without a cache, a sequence is padded to a multiple of this share of the context.
_UNCACHED_SHAPES = 8


def workload_on_one_device(task: Task, execution: Execution) -> JaxWorkload:
    mesh = Mesh(np.array(jax.local_devices()[:1]), ("batch",))
    workload = JaxWorkload(task, execution, mesh=mesh)
    workload.set_matmul_precision(workload.precision)
    return workload


class Cached:
    """The training model's operations, with attention over a cache."""

    def __init__(
        self, workload: JaxWorkload, weights: Mapping[str, np.ndarray], slots: int
    ) -> None:
        config = self._config = workload.task.config
        self._policy, self._mesh = workload.precision, workload.mesh
        self._dtype = matmul.operand_dtype(self._policy)
        self.attention_kernel = "xla"
        on_cpu, self._on_gpu = workload.platform == "cpu", workload.platform == "gpu"
        self._params = jax.device_put(self._pack(weights, 1 if on_cpu else HEAD_MULTIPLE))
        size = (slots, config.heads, config.context, config.head_size)
        # To write one position of a bf16 cache, XLA on a CPU would convert all of it.
        self._held = jnp.float32 if on_cpu else self._dtype
        self._cache = [[jnp.zeros(size, self._held) for _ in "kv"] for _ in range(config.layers)]
        self._compiled_prefill = jax.jit(self._prefill, donate_argnums=1)
        self._compiled_step = jax.jit(self._step, donate_argnums=1)

    def prefill(
        self, slots_B: np.ndarray, tokens_BT: np.ndarray, lengths_B: np.ndarray
    ) -> np.ndarray:
        chosen_B, self._cache = self._compiled_prefill(
            self._params, self._cache, slots_B, tokens_BT, lengths_B
        )
        return np.asarray(chosen_B)

    def step(self, tokens_B: np.ndarray, positions_B: np.ndarray) -> np.ndarray:
        inputs_2B = np.stack((tokens_B, positions_B))
        chosen_B, self._cache = self._compiled_step(self._params, self._cache, inputs_2B)
        return np.asarray(chosen_B)

    def _pack(self, weights: Mapping[str, np.ndarray], multiple: int) -> dict[str, Any]:
        """Casts and reorders the matrices once. Training does so in each pass, which here would
        cost more than the matmuls."""
        config, table_VD = self._config, weights["embed_tokens.weight"]
        packed: dict[str, Any] = {name: values.T for name, values in weights.items()}
        packed["head"] = np.pad(table_VD, ((0, -config.vocab_size % multiple), (0, 0))).T
        del packed["embed_tokens.weight"]
        for name in (f"layers.{layer}.attn.w_qkv.weight" for layer in range(config.layers)):
            q, k, v = np.split(packed[name].reshape(config.width, -1, config.head_size), 3, axis=1)
            parts = (attention.split_pairs(jnp.asarray(x)) for x in (q, k))
            packed[name] = np.concatenate((*parts, v), axis=1).reshape(config.width, -1)
        packed = {name: x.astype(self._dtype) if x.ndim == 2 else x for name, x in packed.items()}
        return packed | {"table": table_VD, "rope": config.rope_tables()}

    def _prefill(
        self, params: Params, cache: _Cache, slots_B: Array, tokens_BT: Array, lengths_B: Array
    ) -> tuple[Array, _Cache]:
        rows, width = tokens_BT.shape

        def mix(layer: int, q: Array, k: Array, v: Array) -> Array:
            cache[layer] = [
                old.at[slots_B, :, :width].set(new.swapaxes(1, 2), unique_indices=True)
                for old, new in zip(cache[layer], (k, v), strict=True)
            ]
            return attention.attend(q, k, v, self._policy, self.attention_kernel, self._mesh)

        x_BTD = self._trunk(params, tokens_BT, slice(width), mix)
        return self._choose(params, x_BTD[jnp.arange(rows), lengths_B - 1]), cache

    def _step(self, params: Params, cache: _Cache, inputs_2B: Array) -> tuple[Array, _Cache]:
        tokens_B, positions_B = inputs_2B
        rows = len(tokens_B)
        seen_B11S = jnp.arange(self._config.context) <= positions_B[:, None, None, None]

        def mix(layer: int, q: Array, k: Array, v: Array) -> Array:
            cache[layer] = [
                old.at[jnp.arange(rows), :, positions_B].set(new[:, 0], unique_indices=True)
                for old, new in zip(cache[layer], (k, v), strict=True)
            ]
            keys_BHSK, values_BHSK = (x[:rows] for x in cache[layer])
            scores_BH1S = self._product(q.swapaxes(1, 2), keys_BHSK.mT)
            shares_BH1S = jax.nn.softmax(jnp.where(seen_B11S, scores_BH1S, -jnp.inf))
            return self._product(shares_BH1S.astype(self._held), values_BHSK).swapaxes(1, 2)

        x_B1D = self._trunk(params, tokens_B[:, None], positions_B[:, None], mix)
        return self._choose(params, x_B1D[:, 0]), cache

    def _trunk(
        self, params: Params, tokens_BT: Array, positions: Array | slice, mix: _Mix
    ) -> Array:
        cos, sin = (table[positions][..., None, :] for table in params["rope"])
        x_BTD = params["table"][tokens_BT]
        for layer in range(self._config.layers):
            at = f"layers.{layer}."
            normed_BTD = _norm(x_BTD, params[at + "attn_norm.weight"])
            qkv = self._dense(normed_BTD, params[at + "attn.w_qkv.weight"])
            q, k, v = jnp.split(qkv.reshape(*tokens_BT.shape, -1, self._config.head_size), 3, -2)
            q = attention.rotate_and_normalise(q, cos, sin, params[at + "attn.attn_scale"])
            k = attention.rotate_and_normalise(k, cos, sin, 1.0)
            mixed_BTHK = mix(
                layer, *(part.astype(self._dtype).astype(self._held) for part in (q, k, v))
            )
            x_BTD += self._dense(mixed_BTHK.reshape(x_BTD.shape), params[at + "attn.w_out.weight"])
            normed_BTD = _norm(x_BTD, params[at + "mlp_norm.weight"])
            hidden = nn.glu(self._dense(normed_BTD, params[at + "mlp.fc1.weight"]))
            x_BTD += self._dense(hidden, params[at + "mlp.fc2.weight"])
        return x_BTD

    def _choose(self, params: Params, x_BD: Array) -> Array:
        logits_BV = self._dense(_norm(x_BD, params["out_norm.weight"]), params["head"])
        return logits_BV[:, : self._config.vocab_size].argmax(-1)

    def _dense(self, x: Array, kernel: Array) -> Array:
        return matmul.dense(x, kernel, self._policy, on_gpu=self._on_gpu)

    def _product(self, a: Array, b: Array) -> Array:
        if b.dtype == jnp.bfloat16:
            return matmul.accumulate_in_fp32(a, b)
        return jnp.matmul(a, b, precision=matmul.lax_precision(self._policy))


def _norm(x: Array, scale_D: Array) -> Any:
    return nn.RMSNorm(NORM_EPSILON).apply({"params": {"scale": scale_D}}, x)


class Uncached:
    """The training model as it is, on one whole sequence a call."""

    def __init__(self, workload: JaxWorkload, weights: Mapping[str, np.ndarray]) -> None:
        self._context = workload.task.config.context
        self._params, _ = workload.with_weights(weights.items())

        def logits(params: Params, tokens_T: Array) -> Array:
            batch = {"inputs": tokens_T[None]}
            logits_BTV, _ = workload.model.forward(params, None, batch, Mode(workload.precision))
            return logits_BTV[0]

        self._logits = jax.jit(logits)
        self._next_token = jax.jit(lambda params, tokens, at: logits(params, tokens)[at].argmax())

    def logits(self, tokens_T: np.ndarray) -> np.ndarray:
        logits_TV = self._logits(self._params, _padded(tokens_T, self._context))
        return np.asarray(logits_TV, np.float32)[: len(tokens_T)]

    def next_token(self, tokens_T: np.ndarray) -> int:
        unit = -(-self._context // _UNCACHED_SHAPES)
        width = min(self._context, -(-len(tokens_T) // unit) * unit)
        return int(self._next_token(self._params, _padded(tokens_T, width), len(tokens_T) - 1))


def _padded(tokens_T: np.ndarray, width: int) -> np.ndarray:
    return np.pad(tokens_T.astype(np.int32), (0, width - len(tokens_T)))
