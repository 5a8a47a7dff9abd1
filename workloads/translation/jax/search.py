"""Beam search.

Shapes: B batch, W beams, T time, V vocabulary.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from timetrial.datasets.vocabularies import EOS
from timetrial.workloads.translation.shape import BEAMS, length_penalty

#: Gets the step's number, each beam's last token and the cache. Gives the logits and the cache.
Step = Callable[[jax.Array, jax.Array, Any], tuple[jax.Array, Any]]


class _Beams(NamedTuple):
    n: Any
    live_BWT: jax.Array
    sums_BW: jax.Array
    best_BT: jax.Array
    best_B: jax.Array
    #: Arrays that start with (B, W).
    cache: Any


def search(step: Step, cache: Any, rows: int, length: int) -> tuple[jax.Array, jax.Array]:
    """Each row's best finished translation and its score, or else its best live one."""

    def goes_on(beams: _Beams) -> jax.Array:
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
def _pick(beams: jax.Array, which: jax.Array) -> jax.Array:
    """From each row's own."""
    return beams[which]
