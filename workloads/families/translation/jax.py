"""The encoder-decoder transformer, and its beam search.

Shapes: B batch, T and S time, W beams, H heads, K head size, D width, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from timetrial.datasets.vocabularies import EOS
from timetrial.workloads.families.translation import metrics
from timetrial.workloads.families.translation.config import (
    ATTENTION,
    BEAMS,
    TranslationConfig,
    length_penalty,
    visible,
)
from timetrial.workloads.jax import functional, layers, losses
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.jax.model import JaxModel, Params
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.param_spec import sinusoids

_Arrays = Sequence[Array]
_OWN, _CROSS = f"{ATTENTION}_0", f"{ATTENTION}_1"


def _project(p: Params, x_BTD: Array, *parts: str) -> list[Array]:
    return [layers.to_heads(p[part], x_BTD) for part in parts]


def _attention(run: Pass, p: Params, q: Array, k: Array, v: Array, seen: Array) -> Array:
    return run.drop(layers.dense(p["out"], run.attend_unfused(q, k, v, seen, dropout=True)))


def _layer(run: Pass, p: Params, x_BTD: Array, seen: Array, source: _Arrays = ()) -> Array:
    """`source` is the encoder's keys, its values, and which of them are seen."""
    q, k, v = _project(p[_OWN], layers.layer_norm(p["LayerNorm_0"], x_BTD), "query", "key", "value")
    return _after_own(run, p, x_BTD + _attention(run, p[_OWN], q, k, v, seen), source)


def _cached_layer(
    p: Params, x_BWD: Array, source: _Arrays, cache: _Arrays, n: Array
) -> tuple[Array, _Arrays]:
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


def _after_own(run: Pass, p: Params, x_BTD: Array, source: _Arrays) -> Array:
    if source:
        (q,) = _project(p[_CROSS], layers.layer_norm(p["LayerNorm_1"], x_BTD), "query")
        x_BTD += _attention(run, p[_CROSS], q, *source)
    mlp, normed = p["MlpBlock_0"], layers.layer_norm(p[f"LayerNorm_{2 if source else 1}"], x_BTD)
    hidden = run.drop(jax.nn.relu(layers.dense(mlp["Dense_0"], normed)))
    return x_BTD + run.drop(layers.dense(mlp["Dense_1"], hidden))


class Transformer:
    def __init__(self, config: TranslationConfig, run: Pass, params: Params) -> None:
        self._config, self._run, self._params = config, run, params
        self._table = params["shared_embedding"]["embedding"]
        self._positions = jnp.asarray(sinusoids(config.length, config.width))
        self._decoding = [
            params["decoder"][f"encoderdecoderblock_{n}"] for n in range(config.layers)
        ]

    def forward(self, batch: DeviceBatch) -> Array:
        sources = self._sources(batch, visible(batch, "targets", "inputs"))
        shifted_BT = jnp.pad(batch["targets"], ((0, 0), (1, 0)))[:, :-1]
        x_BTD = self._embed(shifted_BT, batch.get("targets_position"))
        seen = jnp.tril(visible(batch, "targets", "targets"))
        for p, source in zip(self._decoding, sources, strict=True):
            x_BTD = self._run.block(_layer, p, x_BTD, seen, source)
        return self._logits(x_BTD)

    def translate(self, inputs: Array, length: int) -> Array:
        config = self._config
        sources = self._sources({"inputs": inputs}, (inputs > 0)[:, None, None])

        def step(n: Array, tokens_BW: Array, caches: list[_Arrays]) -> tuple[Array, list[_Arrays]]:
            x_BWD, new = self._table[tokens_BW] + self._positions[n], []
            for p, source, cache in zip(self._decoding, sources, caches, strict=True):
                x_BWD, cache = _cached_layer(p, x_BWD, source, cache, n)
                new.append(cache)
            return self._logits(x_BWD), new

        empty = jnp.zeros((len(inputs), BEAMS, config.heads, length, config.width // config.heads))
        return beam_search(step, [[empty, empty]] * config.layers, len(inputs), length)[0]

    def _sources(self, batch: DeviceBatch, seen: Array) -> list[_Arrays]:
        """What each of the decoder's layers attends to."""
        x_BSD = self._embed(batch["inputs"], batch.get("inputs_position"))
        encoder, among_inputs = self._params["encoder"], visible(batch, "inputs", "inputs")
        for n in range(self._config.layers):
            x_BSD = self._run.block(_layer, encoder[f"encoderblock_{n}"], x_BSD, among_inputs)
        x_BSD = layers.layer_norm(encoder["encoder_layernorm"], x_BSD)
        return [(*_project(p[_CROSS], x_BSD, "key", "value"), seen) for p in self._decoding]

    def _embed(self, tokens_BT: Array, places_BT: Array | None) -> Array:
        places = slice(tokens_BT.shape[1]) if places_BT is None else places_BT
        return self._run.drop(self._table[tokens_BT] + self._positions[places])

    def _logits(self, x_BTD: Array) -> Array:
        normed_BTD = layers.layer_norm(self._params["decoder"]["encoderdecoder_layernorm"], x_BTD)
        return jnp.einsum("btd,vd->btv", normed_BTD * x_BTD.shape[-1] ** -0.5, self._table)


#: Gets the step's number, each beam's last token and the cache. Gives the logits and the cache.
Step = Callable[[Array, Array, Any], tuple[Array, Any]]


class _Beams(NamedTuple):
    n: Any
    live_BWT: Array
    sums_BW: Array
    best_BT: Array
    best_B: Array
    #: Arrays that start with (B, W).
    cache: Any


def beam_search(step: Step, cache: Any, rows: int, length: int) -> tuple[Array, Array]:
    """Each row's best finished translation and its score, or else its best live one."""

    def goes_on(beams: _Beams) -> Array:
        is_settled = beams.best_B > beams.sums_BW[:, 0] / length_penalty(length)
        return (beams.n < length - 1) & ~is_settled.all()

    def extend(beams: _Beams) -> _Beams:
        n = beams.n
        logits_BWV, cache = step(n, beams.live_BWT[..., n], beams.cache)
        every = beams.sums_BW[..., None] + jax.nn.log_softmax(logits_BWV)
        sums, places = lax.top_k(every.reshape(rows, -1), 2 * BEAMS)
        parents, tokens = jnp.divmod(places, logits_BWV.shape[-1])
        extended = _pick(beams.live_BWT, parents).at[..., n + 1].set(tokens)
        ended = jnp.where(tokens == EOS, sums / length_penalty(n + 1), -jnp.inf)
        is_better = (ended.max(1) > beams.best_B)[:, None]
        best_BT = jnp.where(is_better, _pick(extended, ended.argmax(1)), beams.best_BT)
        sums_BW, kept = lax.top_k(jnp.where(tokens == EOS, -jnp.inf, sums), BEAMS)
        cache = jax.tree.map(lambda held: _pick(held, _pick(parents, kept)), cache)
        best_B = jnp.fmax(beams.best_B, ended.max(1))
        return _Beams(n + 1, _pick(extended, kept), sums_BW, best_BT, best_B, cache)

    live_BWT = jnp.zeros((rows, BEAMS, length), jnp.int32)
    sums_BW = jnp.full((rows, BEAMS), -jnp.inf, jnp.float32).at[:, 0].set(0)
    first = _Beams(0, live_BWT, sums_BW, live_BWT[:, 0], sums_BW[:, 1], cache)
    last = lax.while_loop(goes_on, extend, first)
    has_ended = last.best_B > -jnp.inf
    chosen_BT = jnp.where(has_ended[:, None], last.best_BT, last.live_BWT[:, 0])
    return chosen_BT[:, 1:], jnp.where(has_ended, last.best_B, last.sums_BW[:, 0])


@jax.vmap
def _pick(beams: Array, which: Array) -> Array:
    """From each row's own."""
    return beams[which]


def _transformer(config: TranslationConfig, run: Pass, params: Params, batch: DeviceBatch) -> Array:
    return Transformer(config, run, params).forward(batch)


def jax_model(config: TranslationConfig, workload: JaxWorkload) -> JaxModel:
    def decode(params: Params, batch: DeviceBatch) -> dict[str, Array]:
        model = Transformer(config, Pass(None), params)
        return {"translations": model.translate(batch["inputs"], config.length)}

    return JaxModel(
        parameters=config.param_spec(),
        forward=functional.forward(workload, _transformer, config.dropout_rate),
        decode=decode,
        loss=losses.ready_made("cross_entropy"),
        eval_outputs=metrics.eval_outputs,
        has_dropout=True,
    )
