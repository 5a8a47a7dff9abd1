"""The encoder-decoder transformer.

Shapes: B batch, T and S time, W beams, H heads, K head size, D width.
"""

from typing import Any

import jax
import jax.numpy as jnp

from timetrial.workloads.jax import layers
from timetrial.workloads.jax.layers import Params, Pass
from timetrial.workloads.layout import sinusoids
from timetrial.workloads.translation.jax import search
from timetrial.workloads.translation.model import visible
from timetrial.workloads.translation.shape import ATTENTION, BEAMS, Shape

_OWN, _CROSS = f"{ATTENTION}_0", f"{ATTENTION}_1"


def _project(p: Params, x_BTD: jax.Array, *parts: str) -> list[jax.Array]:
    return [layers.to_heads(p[part], x_BTD) for part in parts]


def _attention(run: Pass, p: Params, q: Any, k: Any, v: Any, seen: Any) -> jax.Array:
    return run.drop(layers.dense(p["out"], run.attend_unfused(q, k, v, seen, dropout=True)))


def _layer(run: Pass, p: Params, x_BTD: jax.Array, seen: Any, source: Any = ()) -> jax.Array:
    """`source` is the encoder's keys, its values, and which of them are seen."""
    q, k, v = _project(p[_OWN], layers.layer_norm(p["LayerNorm_0"], x_BTD), "query", "key", "value")
    return _after_own(run, p, x_BTD + _attention(run, p[_OWN], q, k, v, seen), source)


def _cached_layer(p: Params, x_BWD: jax.Array, source: Any, cache: Any, n: jax.Array) -> Any:
    """For the beams of step `n`. The cache is their keys and values, each (B, W, H, T, K)."""
    run, (rows, beams, width) = Pass(None), x_BWD.shape
    normed = layers.layer_norm(p["LayerNorm_0"], x_BWD).reshape(-1, 1, width)
    q, *new = _project(p[_OWN], normed, "query", "key", "value")
    cache = [
        held.at[:, :, :, n].set(x.reshape(rows, beams, -1, x.shape[-1]))
        for held, x in zip(cache, new, strict=True)
    ]
    k, v = (held.reshape(-1, *held.shape[2:]) for held in cache)
    mixed = _attention(run, p[_OWN], q, k, v, jnp.arange(k.shape[2]) <= n)
    return _after_own(run, p, x_BWD + mixed.reshape(x_BWD.shape), source), cache


def _after_own(run: Pass, p: Params, x_BTD: jax.Array, source: Any) -> jax.Array:
    if source:
        (q,) = _project(p[_CROSS], layers.layer_norm(p["LayerNorm_1"], x_BTD), "query")
        x_BTD += _attention(run, p[_CROSS], q, *source)
    mlp, normed = p["MlpBlock_0"], layers.layer_norm(p[f"LayerNorm_{2 if source else 1}"], x_BTD)
    hidden = run.drop(jax.nn.relu(layers.dense(mlp["Dense_0"], normed)))
    return x_BTD + run.drop(layers.dense(mlp["Dense_1"], hidden))


class Transformer:
    def __init__(self, shape: Shape, run: Pass, params: Params) -> None:
        self._shape, self._run, self._params = shape, run, params
        self._table = params["shared_embedding"]["embedding"]
        self._positions = jnp.asarray(sinusoids(shape.length, shape.width))
        self._decoding = [
            params["decoder"][f"encoderdecoderblock_{n}"] for n in range(shape.layers)
        ]

    def forward(self, batch: dict[str, jax.Array]) -> jax.Array:
        targets, sources = (
            batch["targets"],
            self._sources(batch, visible(batch, "targets", "inputs")),
        )
        x_BTD = self._embed(
            jnp.pad(targets, ((0, 0), (1, 0)))[:, :-1], batch.get("targets_position")
        )
        seen = jnp.tril(visible(batch, "targets", "targets"))
        for p, source in zip(self._decoding, sources, strict=True):
            x_BTD = self._run.block(_layer, p, x_BTD, seen, source)
        return self._logits(x_BTD)

    def translate(self, inputs: jax.Array, length: int) -> jax.Array:
        sources, shape = self._sources({"inputs": inputs}, (inputs > 0)[:, None, None]), self._shape

        def step(n: jax.Array, tokens_BW: jax.Array, caches: Any) -> tuple[jax.Array, Any]:
            x_BWD, new = self._table[tokens_BW] + self._positions[n], []
            for p, source, cache in zip(self._decoding, sources, caches, strict=True):
                x_BWD, cache = _cached_layer(p, x_BWD, source, cache, n)
                new.append(cache)
            return self._logits(x_BWD), new

        empty = jnp.zeros((len(inputs), BEAMS, shape.heads, length, shape.width // shape.heads))
        return search.search(step, [[empty, empty]] * shape.layers, len(inputs), length)[0]

    def _sources(self, batch: dict[str, jax.Array], seen: jax.Array) -> list[Any]:
        """What each of the decoder's layers attends to."""
        x_BSD = self._embed(batch["inputs"], batch.get("inputs_position"))
        encoder, among_inputs = self._params["encoder"], visible(batch, "inputs", "inputs")
        for n in range(self._shape.layers):
            x_BSD = self._run.block(_layer, encoder[f"encoderblock_{n}"], x_BSD, among_inputs)
        x_BSD = layers.layer_norm(encoder["encoder_layernorm"], x_BSD)
        return [(*_project(p[_CROSS], x_BSD, "key", "value"), seen) for p in self._decoding]

    def _embed(self, tokens_BT: jax.Array, places_BT: jax.Array | None) -> jax.Array:
        places = slice(tokens_BT.shape[1]) if places_BT is None else places_BT
        return self._run.drop(self._table[tokens_BT] + self._positions[places])

    def _logits(self, x_BTD: jax.Array) -> jax.Array:
        normed_BTD = layers.layer_norm(self._params["decoder"]["encoderdecoder_layernorm"], x_BTD)
        return jnp.einsum("btd,vd->btv", normed_BTD * x_BTD.shape[-1] ** -0.5, self._table)
