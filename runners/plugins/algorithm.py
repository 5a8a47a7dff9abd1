"""A plug-in bound to one trial: the state that its calls thread through, and their arguments."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.runners.backends.interface import Backend
from timetrial.runners.base import seeds
from timetrial.runners.plugins.hyperparameters import Point
from timetrial.runners.plugins.input_queue import InputQueue
from timetrial.runners.plugins.loading import Plugin
from timetrial.runners.plugins.plugin_files import Sources
from timetrial.workloads import spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.loss_scale import SkippedStep

# Keys are made for many steps at once: one transfer to the device instead of two a step.
_STEPS_PER_KEY_BLOCK = 32


class Algorithm:
    def __init__(
        self,
        plugin: Plugin,
        workload: Adapter,
        backend: Backend,
        queue: InputQueue,
        point: Mapping[str, Any] | None,
        seed: int,
        on_initial_weights: Callable[["Algorithm"], None] = lambda algorithm: None,
    ) -> None:
        self.plugin = plugin
        self.workload = workload
        self.queue = queue
        self.point = Point(point or {}, lambda: Sources(plugin.files[0]).contents.values())
        self.hyperparameters = None if point is None else self.point.as_namedtuple
        self.eval_results: list[tuple[int, dict[str, Any]]] = []
        self._backend = backend
        self._seed = seed
        self._takes_train_state = plugin.takes_train_state
        self._key_block, self._keys = 0, self._make_key_block(0)

        if workload.loss_scale:
            workload.loss_scale.restore({})
        # As in AlgoPerf before 1.0, whose plug-ins leave it to the runner.
        workload.dropout_rate = (point or {}).get("dropout_rate")
        params, model_state = workload.init_model_fn(seeds.keys(seed, "model", count=1)[0])
        self.restore_params(params)
        self.model_state = self._hold_state(model_state)
        del params
        on_initial_weights(self)
        model = (self.held_params, self.model_state)
        state = plugin.module.init_optimizer_state(
            workload, *model, self.hyperparameters, self._key("optimizer")
        )
        self.optimizer_state = self._place(state)

    @property
    def params(self) -> spec.ParameterContainer:
        """As the workload has them. `held_params` are as the plug-in has them."""
        return self.held_params

    @property
    def model(self) -> spec.ModelInitState:
        """The parameters and the model state, as the workload has them."""
        return self.params, self.model_state

    def _hold_state(self, model_state: spec.ModelAuxiliaryState) -> spec.ModelAuxiliaryState:
        return model_state

    def unshared_params(self) -> Any:
        """What a checkpoint needs besides `params` to make `held_params` again, or None."""
        return None

    def restore_params(self, params: spec.ParameterContainer, unshared: Any = None) -> None:
        self.held_params = params

    def _place(self, state: spec.OptimizerState) -> spec.OptimizerState:
        return self._backend.place_state(state, self.held_params)

    def update(self, step: int, read_state: Callable[[], dict[str, Any]]) -> bool:
        """Takes a step. Returns False if the plug-in declared training complete instead."""
        block, offset = divmod(step, _STEPS_PER_KEY_BLOCK)
        if block != self._key_block:
            self._key_block, self._keys = block, self._make_key_block(block)
        data_key, update_key = self._keys[2 * offset : 2 * offset + 2]
        self.workload.begin_call(f"{self._seed} step {step}")
        module = self.plugin.module
        state = (self.optimizer_state, self.held_params, self.model_state)
        extra = {}
        try:
            extra["batch"] = module.data_selection(
                self.workload, self.queue, *state, self.hyperparameters, step, data_key
            )
            if self._takes_train_state:
                extra["train_state"] = types.MappingProxyType(read_state())
            with self._skipping_overflows():
                self._call("update_params", step, update_key, **extra)
        except spec.TrainingCompleteError:
            return False
        return True

    @property
    def skipped_steps(self) -> int:
        """Those whose gradients overflowed in fp16."""
        return self.workload.loss_scale.skipped_steps if self.workload.loss_scale else 0

    @contextlib.contextmanager
    def _skipping_overflows(self) -> Iterator[None]:
        if (scale := self.workload.loss_scale) is None:
            yield
            return
        scale.begin_step((self.optimizer_state, self.held_params, self.model_state))
        try:
            with contextlib.suppress(SkippedStep):
                yield
        finally:
            held = scale.end_step((self.optimizer_state, self.held_params, self.model_state))
            self.optimizer_state, self.held_params, self.model_state = held

    def prepare_for_eval(self, step: int) -> None:
        self.workload.begin_call(f"{self._seed} prepare {step}")
        self._call("prepare_for_eval", step, self._key("prepare", step))

    def _call(self, function: str, step: int, rng: spec.RandomState, **extra: Any) -> None:
        returned = getattr(self.plugin.module, function)(
            workload=self.workload,
            current_param_container=self.held_params,
            current_params_types=self.workload.model_params_types,
            model_state=self.model_state,
            hyperparameters=self.hyperparameters,
            loss_type=self.workload.loss_type,
            optimizer_state=self.optimizer_state,
            eval_results=self.eval_results,
            global_step=step,
            rng=rng,
            **extra,
        )
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise UsageError(f"{function} must return (optimizer_state, params, model_state).")
        self.optimizer_state, self.held_params, self.model_state = returned

    def _key(self, *labels: object) -> spec.RandomState:
        return self._backend.keys(seeds.keys(self._seed, *labels, count=1))[0]

    def _make_key_block(self, block: int) -> list[spec.RandomState]:
        keys = seeds.keys(self._seed, "steps", block, count=2 * _STEPS_PER_KEY_BLOCK)
        return self._backend.keys(keys)


def as_namedtuple(point: Mapping[str, Any]) -> spec.Hyperparameters:
    return Point(point).as_namedtuple


def train_state(**seconds: float) -> dict[str, Any]:
    """AlgoPerf's `train_state` in the middle of a trial. The times that aren't given are 0."""
    return {
        "validation_goal_reached": False,
        "test_goal_reached": False,
        "is_time_remaining": True,
        "training_complete": False,
        "last_eval_time": 0.0,
        "accumulated_submission_time": 0.0,
        "accumulated_eval_time": 0.0,
        "accumulated_logging_time": 0.0,
        "last_step_end_time": 0.0,
    } | seconds
