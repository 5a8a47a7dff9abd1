"""Measures a few of a trial's steps with the clock stopped: each layer's weights, gradient and
update, and what the optimizer costs. It works for any plug-in, and changes no result."""

import contextlib
import math
from typing import Any

import numpy as np

from timetrial.common import trees
from timetrial.common.errors import CommandError
from timetrial.common.trial_folders import DIAGNOSTICS
from timetrial.runners.backends.interface import Layers
from timetrial.runners.base.progress import Progress
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.checkpoints.origins import Origins
from timetrial.runners.records.documents import FORMAT_VERSION
from timetrial.runners.trials.errors import in_brief
from timetrial.runners.trials.setup import Setup

# A pass of the runner's own before the first step would take compiling off the clock.
_FIRST_STEP = 2
_PER_STEP_HINT, _LEAST_PER_STEP_HINT, _USUAL_LEAST_GAP = 20, 4, 50
# A share that is a difference of two timings may fall this far below zero.
_NOISE = 0.1
_LOST = ("underflow", "clipped")

#: Each layer's value of each quantity.
_ByQuantity = dict[str, dict[str, float]]


class Diagnostics:
    """Every rank has one, and makes the same calls."""

    def __init__(self, setup: Setup, progress: Progress) -> None:
        self._setup, self._meter = setup, setup.referee.new_meter()
        hint, options = setup.workload.step_hint, setup.job.options
        self._is_on = options.diagnostics and not options.traces  # A trace shows steps alone.
        least = min(_USUAL_LEAST_GAP, hint // _LEAST_PER_STEP_HINT)
        self._gap = max(hint // _PER_STEP_HINT, least, _FIRST_STEP)
        self._seen_step, self._due = progress.step, self._next_step(progress.step + 1)
        #: The weights before the step that is being measured, and what the runner's pass found.
        self._before: tuple[Layers, _ByQuantity] | None = None
        self._timed_from: tuple[float, float, int] | None = None
        self._has_gradients = True
        self._found: dict[str, Any] = {"optimizer_state_bytes": None, "measurements": []}
        self.divergence: dict[str, Any] | None = None
        if progress.step and setup.backend.ranks.is_leader:
            self._keep_earlier(progress.step)

    def after_step(self, progress: Progress) -> bool:
        """On the clock. Returns whether it needs the clock stopped, for `observe`."""
        self._meter.end_step()
        return self._is_on and progress.step >= self._due - 1

    def observe(self, progress: Progress, goes_on: bool) -> bool:
        """With the clock stopped, before any `prepare_for_eval`, which may swap the weights.

        Returns whether the document has changed.
        """
        if progress.step == self._seen_step:
            return False
        try:
            return self._observe(progress, goes_on)
        except CommandError:
            raise
        except Exception as error:  # A plug-in's state may hold anything. The trial matters more.
            self._is_on, self._before = False, None
            self._setup.warn(f"the diagnostics end here, as they raised {in_brief(error)}")
            return False

    def summary(self) -> dict[str, Any]:
        """The part that result.json has too."""
        timed = [row for row in self._found["measurements"] if row["optimizer_sec"] is not None]
        own, whole = (sum(row[key] for row in timed) for key in ("optimizer_sec", "steps_sec"))
        is_known = whole > 0 and own / whole > -_NOISE
        return {
            "optimizer_share": min(max(own / whole, 0.0), 1.0) if is_known else None,
            "optimizer_state_bytes": self._found["optimizer_state_bytes"],
            "divergence": self.divergence,
        }

    def document(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | self.summary() | self._found

    def first_weight_sizes(self) -> dict[str, float]:
        rows = self._found["measurements"][:1]
        return {name: x["weight_rms"] or 0.0 for row in rows for name, x in row["layers"].items()}

    def _observe(self, progress: Progress, goes_on: bool) -> bool:
        self._seen_step, is_first = progress.step, self._timed_from is None
        if is_first:  # A process's first step compiles, and says little of the others.
            self._timed_from = _position(progress)
        is_measured = self._before is not None
        if is_first or is_measured:
            self._found["optimizer_state_bytes"] = self._state_bytes()
        if self._before is not None:
            self._found["measurements"].append(self._after(progress, *self._before))
            self._before, self._due = None, self._next_step(progress.step)
        if self._is_on and goes_on and progress.step >= self._due - 1:
            with self._setup.backend.uncounted_memory():
                self._before = self._meter.weights(self._setup.algorithm.params), self._gradients()
        return is_first or is_measured

    def _next_step(self, after: int) -> int:
        """The same for all of a workload's trials. Past the step hint, the gaps grow."""
        if after < _FIRST_STEP:
            return _FIRST_STEP
        gap = self._gap * 2 ** (after // (self._gap * _PER_STEP_HINT)).bit_length()
        return (after // gap + 1) * gap

    def _keep_earlier(self, step: int) -> None:
        """The file is written before each checkpoint, so it has all the steps up to this one."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            earlier = self._setup.job.folder.read_json(DIAGNOSTICS)
            self._found["optimizer_state_bytes"] = earlier["optimizer_state_bytes"]
            self._found["measurements"] = [r for r in earlier["measurements"] if r["step"] <= step]

    def _gradients(self) -> _ByQuantity:
        setup, problem = self._setup, ""
        if not self._has_gradients:
            return {}
        batch = trees.apply(np.copy, setup.algorithm.queue.upcoming)  # A model may edit its inputs.
        smoothing = (setup.job.point or {}).get("label_smoothing") or 0.0
        try:
            gradients, lost = self._meter.gradients(setup.algorithm.model, batch, smoothing)
        except Exception as error:  # Such as too little memory. The trial matters more.
            problem = in_brief(error)
        if problem := max(setup.backend.ranks.gather(problem)):
            self._has_gradients = False
            setup.warn(f"the diagnostics will have no gradients, as their pass raised {problem}")
            return {}
        shares = {key: {name: lost[name][key] for name in lost} for key in _LOST if lost}
        return {"gradient_rms": sizes(gradients, setup.backend.ranks)} | shares

    def _after(self, progress: Progress, before: Layers, of_pass: _ByQuantity) -> dict[str, Any]:
        setup, ranks = self._setup, self._setup.backend.ranks
        after = self._meter.weights(setup.algorithm.params)
        weights = sizes(before, ranks)
        with np.errstate(all="ignore"):
            alike = (n for n in before if n in after and after[n].shape == before[n].shape)
            changes = {name: np.subtract(after[name], before[name], after[name]) for name in alike}
        found = {"weight_rms": weights, "update_rms": sizes(changes, ranks)} | of_pass
        start, self._timed_from = self._timed_from or (0, 0, 0), _position(progress)
        steps_sec, stall_sec, batches = (
            b - a for a, b in zip(start, self._timed_from, strict=True)
        )
        return {
            "step": progress.step,
            "steps_sec": steps_sec,
            "optimizer_sec": self._meter.optimizer_sec(steps_sec - stall_sec, int(batches)),
            "layers": {name: {key: found[key].get(name) for key in found} for name in weights},
        }

    def _state_bytes(self) -> int:
        """On the device that has the most."""
        setup, algorithm = self._setup, self._setup.algorithm
        codec = setup.backend.codecs(algorithm.params)()
        known = codec.known() | {"workload": setup.workload, "queue": algorithm.queue}
        state = Origins({"state": algorithm.optimizer_state}, codec, known, algorithm.plugin.files)
        own = codec.held_bytes(state.arrays(codec), algorithm.held_params)
        return max(setup.backend.ranks.gather(own))


def sizes(layers: Layers, ranks: Ranks) -> dict[str, float]:
    """Each layer's root mean square, over all ranks' shares."""
    with np.errstate(all="ignore"):
        own = {n: (np.einsum("i,i", x, x, dtype=np.float64), x.size) for n, x in layers.items()}
        by_rank = ranks.gather(own)
        sums = {name: np.sum([each[name] for each in by_rank], axis=0) for name in own}
    return {name: math.sqrt(total / max(count, 1)) for name, (total, count) in sums.items()}


def _position(progress: Progress) -> tuple[float, float, int]:
    return progress.training_sec, progress.data_stall_sec, progress.batches_drawn
