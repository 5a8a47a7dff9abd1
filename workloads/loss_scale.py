"""fp16's dynamic loss scale. Each framework's `loss_scale` adds how a step is skipped."""

import abc
import contextlib
from collections.abc import Mapping
from typing import Any

from timetrial.common import patching
from timetrial.common.errors import UsageError

FIRST = 65536.0
#: An overflow at this scale isn't the scale's doing, so it goes through and the trial diverges.
LEAST = 1.0
GOOD_STEPS_TO_DOUBLE = 2000

#: The optimizer's state, the parameters and the model state.
Held = tuple[Any, Any, Any]


class SkippedStep(BaseException):
    """Ends a plug-in's step. It is no `Exception`, which the plug-in might catch."""


class LossScale(abc.ABC):
    def __init__(self) -> None:
        #: Whether the caller of `model_fn` is one that scales the loss.
        self.is_applied = False
        self.restore({})

    def state(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("value", "good_steps", "skipped_steps")}

    def restore(self, state: Mapping[str, Any]) -> None:
        """An empty state is that of a new trial."""
        self.value: float = state.get("value", FIRST)
        self.good_steps: int = state.get("good_steps", 0)
        self.skipped_steps: int = state.get("skipped_steps", 0)

    def applying(self) -> contextlib.AbstractContextManager[None]:
        return patching.attributes(self, is_applied=True)

    @abc.abstractmethod
    def begin_step(self, held: Held) -> None: ...

    @abc.abstractmethod
    def end_step(self, held: Held) -> Held:
        """Returns what the trial goes on from."""

    def _halve(self) -> None:
        self.value, self.good_steps = self.value / 2, 0

    def _count_step(self, is_skipped: bool) -> None:
        if is_skipped:
            self.skipped_steps += 1
            self._halve()
            return
        self.good_steps += 1
        if self.good_steps >= GOOD_STEPS_TO_DOUBLE:
            self.value, self.good_steps = self.value * 2, 0


def unscaled_gradients(framework: str) -> UsageError:
    return UsageError(
        "the plug-in computes its own gradients, which would underflow in fp16 without the loss "
        f"scale. Get them from timetrial.submissions.{framework}_gradients.gradients, or choose "
        "--precision=bf16."
    )
