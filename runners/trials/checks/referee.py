"""Checks, off the clock, that the workload's own model is trained from its own weights, on it.

It guards against mistakes and shortcuts, and is no sandbox. While a plug-in has touched nothing
but the weights, it only takes checksums. Otherwise it compares what the model computes with a
reference model that is built afresh, so a hook that only observes is no offence.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from timetrial.datasets.examples import Data
from timetrial.runners.backends.interface import Backend, Meter
from timetrial.runners.base.clock import Clock
from timetrial.runners.checkpoints.origins import Origins
from timetrial.runners.plugins.algorithm import Algorithm
from timetrial.runners.trials.evaluation import Evaluator
from timetrial.workloads.adapter import CHANGING, Adapter
from timetrial.workloads.spec import ParameterContainer

OTHER_PARAMETERS = "the model has other parameters than the workload's"
OTHER_MODEL = "in training, the model computed something else than the workload's does"
OTHER_EVAL = "an eval computed something else than the workload's does with those weights"

# Relative. They allow for other kernels, such as compiled ones, and for nothing more.
_LOGITS_TOLERANCE = {"fp32": 2e-4, "tf32": 1e-2, "bf16": 5e-2, "fp16": 1e-2}
_LOSS_TOLERANCE = {"fp32": 1e-5, "tf32": 1e-4, "bf16": 1e-3}
# A count of right answers jumps where a rounding breaks a tie.
_METRIC_TOLERANCE = 2e-2
_OWN_MODULES = ("timetrial.workloads", "timetrial_workload", "timetrial.runners.trials.evaluation")
#: A compiler replaces these on its own account.
_IGNORED = ("__init__", "__setstate__", "__annotations__", "__slotnames__")
_ABSENT = object()


class Referee:
    """Make it before the plug-in is loaded. Every rank must make the same calls."""

    def __init__(
        self,
        backend: Backend,
        data: Data,
        clock: Clock,
        build_reference: Callable[[], Adapter],
    ) -> None:
        self._backend, self._data, self._clock = backend, data, clock
        self._workload = workload = backend.workload
        self._inspector = backend.inspector_type(workload, self._using_reference, self._judge)
        self._build_reference = build_reference
        self._reference: Adapter | None = None
        self._originals = Originals([*self._inspector.libraries, *self._workload.model.layer_types])
        self._members = self._workload_members()
        self._found: list[str] = []

    def note_initial_weights(self, algorithm: Algorithm) -> None:
        self._algorithm, self._has_started = algorithm, False
        self._shapes = self._inspector.shapes(algorithm.params)
        self._inspector.note(algorithm.params)
        self._new_codec = self._backend.codecs(algorithm.params)
        self._frozen = self._frozen_samples()
        self._in_bf16 = self._inspector.checksum_in_bf16(algorithm.params)
        self._note()

    def note_stop(self) -> list[str]:
        """After the clock has stopped, or a checkpoint was restored. Returns as `before_start`."""
        self._has_started, self._workload.model_was_run = True, False
        self._note()
        return self._shared()

    def _note(self) -> None:
        self._position = self._algorithm.queue.position
        self.weights, self._statistics = self._checksums()

    def _checksums(self) -> tuple[str, str]:
        model = self._algorithm.model
        return self._backend.checksum(model[0]), self._inspector.state_checksum(model)

    def _frozen_samples(self) -> list[np.ndarray]:
        frozen = self._inspector.frozen_weights(self._algorithm.model)
        return [self._new_codec().sample(each).copy() for each in frozen]

    def before_start(self) -> list[str]:
        """The rules that any rank has seen broken so far."""
        params = self._algorithm.params
        if not self._has_started:
            self._check(OTHER_PARAMETERS, self._inspector.shapes(params) != self._shapes)
            is_trained = self._workload.model_was_run and self._holds_trained_weights()
            self._check("a copy of the weights was trained before the clock started", is_trained)
        self._check_pause()
        if self._is_suspect(params, unless=OTHER_MODEL):
            self._inspector.compare_training(self._algorithm.model)
        return self._shared()

    def after_eval(
        self, metrics: Mapping[str, Any], between_passes: Callable[[], None]
    ) -> list[str]:
        params, model_state = self._algorithm.model
        self._check(OTHER_PARAMETERS, self._inspector.shapes(params) != self._shapes)
        pairs = zip(self._frozen_samples(), self._frozen, strict=False)
        # Averaging them with themselves may round them.
        is_kept = all(a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-7) for a, b in pairs)
        self._check("the plug-in changed weights that the workload freezes", not is_kept)
        other_types = self._backend.weight_types(params) - {"float32", "bfloat16"}
        self._check("the plug-in's parameters are not fp32 or bf16", bool(other_types))
        if self._is_suspect(params, unless=OTHER_EVAL):
            with self._using_reference() as reference:
                evaluate = Evaluator(reference, self._data, self._backend.ranks)
                model = (self._inspector.copy_to_reference(reference, params), model_state)
                expected = evaluate(model, between_passes)
            loss_tolerance = _LOSS_TOLERANCE[reference.eval_precision.mode]
            for key, value in expected.items():
                tolerance = loss_tolerance if "/loss" in key else _METRIC_TOLERANCE
                self._check(OTHER_EVAL, _differ(metrics.get(key, math.nan), value, tolerance))
        self._check_pause()
        return self._shared()

    def _check_pause(self) -> None:
        algorithm, started = self._algorithm, self._has_started
        when = "while the clock was stopped" if started else "before the clock started"
        weights, statistics = self._checksums()
        self._check(
            f"the weights changed {when}", weights != self.weights and not self._is_cast(weights)
        )
        self._check(f"the model's state changed {when}", statistics != self._statistics)
        self._check(f"batches were drawn {when}", algorithm.queue.position != self._position)
        self._check(f"the plug-in ran the model {when}", started and self._workload.model_was_run)

    def _is_cast(self, weights: str) -> bool:
        """Whether the initial weights have only been cast to bf16, some or all of them."""
        if self._has_started or "bfloat16" not in self._backend.weight_types(
            self._algorithm.params
        ):
            return False
        sums = itertools.zip_longest(weights.split(), self.weights.split(), self._in_bf16.split())
        return all(now in allowed for now, *allowed in sums)

    def _is_suspect(self, params: ParameterContainer, unless: str) -> bool:
        """Whether anything has been touched that could change what the model computes."""
        if {OTHER_PARAMETERS, unless} & set(self._shared()):
            return False
        return any(
            self._backend.ranks.gather(self.is_touched() or self._inspector.is_altered(params))
        )

    def is_touched(self) -> bool:
        """Whether any of the workload's members, or of the code that it calls, was replaced."""
        now, before = self._workload_members(), self._members
        is_changed = any(now.get(name) is not before.get(name) for name in now | before)
        return is_changed or bool(self._originals.replaced())

    def new_meter(self) -> Meter:
        return self._backend.meter_type(self._inspector, self.is_touched)

    @contextlib.contextmanager
    def _using_reference(self) -> Iterator[Adapter]:
        """The workload as it was shipped. Within a step, it stops the clock meanwhile."""
        self._backend.drain()
        bucket = self._clock.bucket
        self._clock.switch("eval" if bucket == "eval" else "logging")
        try:
            with self._originals.restored(), self._inspector.undisturbed():
                self._reference = self._reference or self._build_reference()
                if (scale := self._workload.loss_scale) and self._reference.loss_scale:
                    self._reference.loss_scale.restore(scale.state())
                yield self._reference
        finally:
            self._backend.drain()
            self._clock.switch(bucket)

    def _judge(self, distance: float) -> None:
        assert self._reference is not None
        policy = self._reference.precision
        self._check(OTHER_MODEL, distance > _LOGITS_TOLERANCE[policy.half or policy.mode])

    def _holds_trained_weights(self) -> bool:
        """Whether the state has a matrix that is like an initial one, but no rounded copy of it."""
        algorithm = self._algorithm
        codec = self._new_codec()
        matrices = [p for p in self._inspector.leaves(algorithm.held_params) if p.ndim > 1]
        initial = [(p.shape, codec.sample(p)) for p in matrices]
        state = Origins({"state": algorithm.optimizer_state}, codec, codec.known(), ())
        shapes = {shape for shape, _ in initial}
        held = [
            (x.shape, codec.sample(x))
            for x in state.arrays(codec)
            if getattr(x, "shape", 0) in shapes
        ]
        return any(_has_moved_from(a, b) for own, a in held for shape, b in initial if own == shape)

    def _workload_members(self) -> dict[str, Any]:
        parts = {"": self._workload, "model.": self._workload.model, "task.": self._workload.task}
        members = {at + name: v for at, part in parts.items() for name, v in vars(part).items()}
        return {name: value for name, value in members.items() if name not in CHANGING}

    def _check(self, offence: str, is_found: bool) -> None:
        if is_found and offence not in self._found:
            self._found.append(offence)

    def _shared(self) -> list[str]:
        by_rank = self._backend.ranks.gather(self._found)
        return list(dict.fromkeys(offence for found in by_rank for offence in found))


def _differ(value: float, expected: float, tolerance: float) -> bool:
    if not (math.isfinite(value) or math.isfinite(expected)):
        return False
    return not math.isclose(value, expected, rel_tol=tolerance)


def _has_moved_from(values: np.ndarray, initial: np.ndarray) -> bool:
    if values.shape != initial.shape or not (values.size and values.std() > 0 < initial.std()):
        return False
    scale = np.median(values[initial != 0] / initial[initial != 0])
    is_copy = np.allclose(values, scale * initial, rtol=2**-7, atol=1e-7)
    return not is_copy and np.corrcoef(values, initial)[0, 1] > 0.5


class Originals:
    """The code of the workload's modules and of `libraries`, before a plug-in can replace any."""

    def __init__(self, libraries: Sequence[Any]) -> None:
        own = [
            module for name, module in list(sys.modules.items()) if name.startswith(_OWN_MODULES)
        ]
        values = [value for module in own for value in vars(module).values()]
        classes = [
            value
            for value in (*values, *libraries)
            if isinstance(value, type) and (value in libraries or "timetrial" in value.__module__)
        ]
        # PyTorch's compiler adds and removes globals whose names start with two underscores.
        self._homes: dict[Any, dict[str, Any]] = {
            module: {name: v for name, v in vars(module).items() if not name.startswith("__")}
            for module in own
        }
        for home in (*libraries, *(base for cls in classes for base in cls.__mro__[:-1])):
            self._homes[home] = {name: v for name, v in vars(home).items() if _is_code(v)}

    def replaced(self) -> list[tuple[Any, str]]:
        """Each home and name. A class's new method counts, since it may hide its base's."""
        found = []
        for home, before in self._homes.items():
            now = vars(home)
            added = [name for name in now if _is_code(now[name])] if isinstance(home, type) else []
            found += [
                (home, name)
                for name in {*before, *added}.difference(_IGNORED)
                if now.get(name, _ABSENT) is not before.get(name, _ABSENT)
            ]
        return found

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for home, name in self.replaced():
                stack.callback(_put, home, name, vars(home).get(name, _ABSENT))
                _put(home, name, self._homes[home].get(name, _ABSENT))
            yield


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, property | staticmethod | classmethod)


def _put(home: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(home, name)
    else:
        setattr(home, name, value)
