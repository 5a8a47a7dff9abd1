"""Measures a JAX trial's layers, and its optimizer's time."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from timetrial.common import patching
from timetrial.datasets.examples import Batch
from timetrial.runners.backends import interface
from timetrial.runners.backends.interface import Layers, Pass
from timetrial.submissions.jax_gradients import jitted_gradients
from timetrial.workloads import spec
from timetrial.workloads.jax.adapter import JaxWorkload

_TIMED_PASSES = 3
_SHORTEST_TIMING_SEC = 0.01


class Meter(interface.Meter):
    _pass_secs: tuple[float, ...] = ()

    def weights(self, params: spec.ParameterContainer) -> Layers:
        leaves = jax.tree.leaves_with_path(params)
        return {jax.tree_util.keystr(p, simple=True, separator="/"): _on_host(x) for p, x in leaves}

    def gradients(self, model: spec.ModelInitState, batch: Batch, smoothing: float) -> Pass:
        """The model is a pure function, so the trial's own will do, and may be compiled already."""
        own = cast(JaxWorkload, self.inspector.workload)
        with contextlib.ExitStack() as stack:
            workload = own
            if self.is_touched():
                workload = cast(JaxWorkload, stack.enter_context(self.inspector.using_reference()))
            stack.enter_context(patching.attributes(own, model_was_run=False, kernels_used=set()))
            state, key = own.state_shapes and model[1], jnp.asarray(np.zeros(2, np.uint32))
            given = jax.block_until_ready((model[0], state, workload.to_device(batch), key))
            options = {"label_smoothing": smoothing, "dropout_rate": own.dropout_rate}
            run = functools.partial(jitted_gradients, workload, *given, **options)
            if not self._pass_secs:  # It may have to compile.
                jax.block_until_ready(run())
            grads, seconds = _timed(run, 1)
            if seconds < _SHORTEST_TIMING_SEC:  # Short steps overlap, and so must their passes.
                grads, seconds = _timed(run, math.ceil(_SHORTEST_TIMING_SEC / seconds))
            self._pass_secs = (seconds, *self._pass_secs)[:_TIMED_PASSES]
            return self.weights(grads), workload.format_losses(given[:2], given[2])

    def optimizer_sec(self, steps_sec: float, batches: int) -> float | None:
        """A step is one program, so this is what it takes beyond the gradients alone."""
        return steps_sec - batches * statistics.median(self._pass_secs) if self._pass_secs else None


def _timed(run: Callable[[], Any], count: int) -> tuple[spec.ParameterContainer, float]:
    """The gradients, and the mean time of that many passes."""
    start = time.perf_counter()
    for _ in range(count):
        grads = run()[1]
    return jax.block_until_ready(grads), (time.perf_counter() - start) / count


def _on_host(leaf: Any) -> np.ndarray:
    shards = {str(shard.index): shard.data for shard in jnp.asarray(leaf).addressable_shards}
    # Copies, since a view would keep the next step from reusing the buffer.
    flat = np.concatenate([np.array(shard).ravel() for shard in shards.values()])
    return (
        flat.view(np.float32) if flat.dtype == np.complex64 else flat.astype(np.float32, copy=False)
    )
