"""Finds the step and the layer at which a trial diverged.

Only an eval notices a divergence, since a check of every step would be on the clock. So the steps
since the checkpoint before it are taken again, once the trial is over.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from timetrial.common.interrupts import StopRequest
from timetrial.runners.base.progress import Progress
from timetrial.runners.plugins.algorithm import train_state
from timetrial.runners.trials import diagnostics
from timetrial.runners.trials.setup import Setup
from timetrial.runners.trials.snapshot import Snapshots

LONGEST_REPLAY_SEC = 600

_Sizes = dict[str, float]
#: The step, and each layer's size before and after it.
_Found = tuple[int, _Sizes, _Sizes]


def find(
    setup: Setup,
    progress: Progress,
    initial: _Sizes,
    checkpoint: dict[str, bytes] | None,
    stop: StopRequest,
) -> dict[str, Any]:
    """It uses up the trial's algorithm. Without a `checkpoint`, it starts from step 0."""
    meter, ranks = setup.referee.new_meter(), setup.backend.ranks

    def measure() -> _Sizes:
        return diagnostics.sizes(meter.weights(setup.algorithm.params), ranks)

    def most_grown(names: Iterable[str], sizes: _Sizes) -> tuple[str, str]:
        name = max(names, key=lambda name: sizes[name] - initial.get(name, 0))
        return name, f"had grown the most, to an RMS of {sizes[name]:.3g}"

    last = measure()
    if not (gone := _gone(last)):
        layer, growth = most_grown(last, last)
        return _record(
            progress.step,
            layer,
            f"The loss was out of range at the eval of step {progress.step:,}. All weights were "
            f"finite, and those of {layer} {growth}.",
        )
    deadline, found = time.monotonic() + LONGEST_REPLAY_SEC, None

    def must_stop() -> bool:
        return any(ranks.gather(bool(stop.signal) or time.monotonic() > deadline))

    if setup.job.options.diagnostics:
        with contextlib.suppress(Exception):  # Whatever the plug-in does, the result stands.
            found = _replay(setup, progress, checkpoint, measure, must_stop)
    if found is None:
        only = gone[0] if len(gone) == 1 else None
        where = only or f"{len(gone):,} of {len(last):,} layers"
        text = f"The weights of {where} weren't finite at the eval of step {progress.step:,}."
        return _record(progress.step, only, text)
    step, before, after = found
    gone = _gone(after)
    layer, growth = most_grown(gone, before)
    text = f"Step {step:,} left the weights of {layer} not finite, before any other layer's."
    if len(gone) > 1:
        text = (
            f"Step {step:,} left the weights of {len(gone):,} of {len(after):,} layers not finite. "
            f"Until then, those of {layer} {growth}."
        )
    return _record(step, layer, text)


def _replay(
    setup: Setup,
    progress: Progress,
    checkpoint: dict[str, bytes] | None,
    measure: Callable[[], _Sizes],
    must_stop: Callable[[], bool],
) -> _Found | None:
    """None if it has to stop, or if the steps don't diverge again."""
    evals, start = {row["global_step"]: row for row in progress.evals}, 0
    with setup.starting_over() as algorithm:
        if checkpoint:
            snapshots = Snapshots(algorithm, setup.backend, setup.sources)
            start = snapshots.restore(checkpoint).progress.step
        before = measure()
        for step in range(start + 1, progress.step + 1) if not _gone(before) else ():
            seconds = progress.training_sec * (step - 1) / progress.step
            state = functools.partial(train_state, accumulated_submission_time=seconds)
            algorithm.update(step - 1, state)
            if step in evals:
                if algorithm.plugin.prepare_for_eval:
                    algorithm.prepare_for_eval(step)
                algorithm.eval_results.append((step, dict(evals[step])))
            if _gone(after := measure()):
                return step, before, after
            if must_stop():
                return None
            before = after
    # A signal may have saved a checkpoint between the divergence and its eval.
    return _replay(setup, progress, None, measure, must_stop) if start and _gone(before) else None


def _gone(sizes: _Sizes) -> list[str]:
    return [name for name, size in sizes.items() if not math.isfinite(size)]


def _record(step: int, layer: str | None, description: str) -> dict[str, Any]:
    return {"step": step, "layer": layer, "description": description}
