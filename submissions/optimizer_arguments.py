"""Matches hyperparameters with an optimizer's arguments, for both frameworks' `from_optimizer`."""

import dataclasses
import functools
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from timetrial.common.errors import UsageError, unknown
from timetrial.submissions import recipe
from timetrial.submissions.recipe import BaselineSettings, Settings
from timetrial.workloads import execution, spec

_REQUIRED = inspect.Parameter.empty
_RATE_NAMES = ("learning_rate", "lr", "rate", "schedule", "step_size")
#: The baselines' settings that an optimizer's argument of this name takes.
_SETTINGS_OF = {
    "betas": ("one_minus_beta1", "beta2"),
    **dict.fromkeys(("b1", "beta1", "one_minus_beta1"), ("one_minus_beta1",)),
    **dict.fromkeys(("b2", "beta2"), ("beta2",)),
    **dict.fromkeys(("eps", "epsilon"), ("epsilon",)),
    "weight_decay": ("weight_decay",),
}
_BASELINE = dataclasses.asdict(BaselineSettings())
#: Only the optimizer can apply these. The recipe applies the other settings itself.
_OPTIMIZER_SETTINGS = {name for names in _SETTINGS_OF.values() for name in names}
_RECIPE_SETTINGS = [name for name in _BASELINE if name not in _OPTIMIZER_SETTINGS]


class OptimizerArguments:
    """An optimizer's class or function, with the values that the plug-in has fixed.

    Args:
        make: the class or function, which may be a `functools.partial`.
        fixed: its keyword arguments, and the baselines' settings.
        takes_params: whether its first argument is the parameters, as in PyTorch.
    """

    def __init__(self, make: Callable[..., Any], fixed: Mapping[str, Any], takes_params: bool):
        if isinstance(make, functools.partial):
            if make.args:
                raise UsageError("give the arguments of functools.partial by keyword.")
            fixed, make = {**make.keywords, **fixed}, make.func
        self._make, self._fixed = make, fixed
        self.name = getattr(make, "__name__", type(make).__name__)
        parameters = list(_parameters(make, takes_params))
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        self._defaults = {each.name: each.default for each in reversed(list(named))}
        usual_rate = "lr" if takes_params else "learning_rate"
        self._rate = next((name for name in _RATE_NAMES if name in self._defaults), usual_rate)
        if self._rate not in self._defaults and not takes_any:
            raise UsageError(
                f"{self.name} has no argument named {usual_rate}, so it can't take the schedule. "
                f"Give from_optimizer a function of {usual_rate} that makes the optimizer."
            )
        # An argument named `schedule` gets the rates, but that hyperparameter names their shape.
        self._rate_alias = usual_rate if self._rate == "schedule" else self._rate
        if self._rate == "schedule":
            del self._defaults["schedule"]
        # Adafactor's `eps` is a pair, and no Adam's epsilon.
        self._settings_of = {
            name: _SETTINGS_OF[name]
            for name, default in self._defaults.items()
            if name in _SETTINGS_OF and (name == "betas" or not isinstance(default, tuple))
        }
        taken = [name for names in self._settings_of.values() for name in names]
        self._known = list(
            dict.fromkeys((*_RECIPE_SETTINGS, *taken, *self._defaults, self._rate_alias))
        )
        has_decay = self._defaults.get("weight_decay") not in (0, None)
        self._is_like_adamw = has_decay and {"one_minus_beta1", "beta2"} <= set(taken)
        self._settings_of[self._rate_alias] = ("learning_rate",)
        # `**kwargs` takes what the plug-in fixes, but no hyperparameter, since it might drop one.
        for name in [name for name in fixed if name not in self._known]:
            execution.check_is_no_format(name)
            if not takes_any:
                raise self._unknown("argument", name)
            self._defaults[name] = None
            self._known.append(name)

    def get_batch_size(self, workload_name: str) -> int | None:
        return self._fixed.get("batch_size") or recipe.get_batch_size(workload_name)

    def settings(self, hyperparameters: spec.Hyperparameters) -> BaselineSettings:
        """What the recipe applies around the optimizer, such as the schedule and clipping."""
        names = (name for name in _RECIPE_SETTINGS if name not in self._defaults)
        given = self._given(hyperparameters)
        rate = given.get("learning_rate", given.get(self._rate_alias))
        if not isinstance(rate, numbers.Real | None):
            raise UsageError(f"the learning rate is the schedule's peak: a number, not {rate!r}.")
        given["learning_rate"] = rate
        return BaselineSettings(
            **{name: given[name] for name in (*names, "learning_rate") if name in given}
        )

    def call(self, hyperparameters: spec.Hyperparameters, rate: object, *params: object) -> Any:
        """Makes the optimizer, with `rate` as its learning rate."""
        self._check(hyperparameters)
        given = self._given(hyperparameters)
        keywords = {name: value for name, value in given.items() if name in self._defaults}
        values = (_BASELINE if self._is_like_adamw else {}) | given
        for name, settings in self._settings_of.items():
            is_required = self._defaults.get(name) is _REQUIRED
            if name not in keywords and (is_required or values.keys() & settings):
                keywords[name] = self._argument(name, (_BASELINE if is_required else {}) | values)
        keywords.pop(self._rate_alias, None)
        try:
            return self._make(*params, **keywords | {self._rate: rate})
        except (TypeError, ValueError) as error:
            shown = ", ".join(f"{name}={value!r}" for name, value in given.items())
            raise UsageError(
                f"can't make {self.name}({shown}): {error}\n"
                "docs/submissions.md tells what from_optimizer takes."
            ) from error

    def _given(self, hyperparameters: spec.Hyperparameters) -> dict[str, Any]:
        names = (name for name in getattr(hyperparameters, "_fields", ()) if name in self._known)
        tuned = {name: getattr(hyperparameters, name) for name in names}
        # JSON has no tuples.
        return {**self._fixed, **{n: tuple(v) if type(v) is list else v for n, v in tuned.items()}}

    def _argument(self, name: str, values: Mapping[str, Any]) -> Any:
        """An argument's value, from the settings that it takes."""
        if name == "betas":
            default = self._defaults[name]
            beta1, beta2, *rest = default if isinstance(default, tuple | list) else Settings().betas
            beta1 = 1 - values["one_minus_beta1"] if "one_minus_beta1" in values else beta1
            return beta1, values.get("beta2", beta2), *rest
        value = values[self._settings_of[name][0]]
        return 1 - value if name in ("b1", "beta1") else value

    def _check(self, hyperparameters: spec.Hyperparameters) -> None:
        """Refuses a hyperparameter that would be dropped, and two values for one argument."""
        tuned = getattr(hyperparameters, "_fields", ())
        for name in tuned:
            if name not in self._known and not recipe.is_read_by_plugin(hyperparameters, name):
                raise self._unknown("hyperparameter", name)
        given = [(name, f"the plug-in's fixed {name}") for name in self._fixed]
        given += [(name, f"the hyperparameter {name}") for name in tuned]
        for (a, first), (b, second) in itertools.combinations(given, 2):
            if set(self._settings_of.get(a, [a])) & set(self._settings_of.get(b, [b])):
                raise UsageError(f"{first} and {second} set the same value. Drop one.")

    def _unknown(self, what: str, name: str) -> UsageError:
        if name in _OPTIMIZER_SETTINGS:
            own = ", ".join(sorted(self._defaults))
            return UsageError(f"{self.name} has no argument for {name!r}. It takes: {own}.")
        return UsageError(unknown(what, name, self._known))


def _parameters(make: Callable[..., Any], takes_params: bool) -> Iterator[inspect.Parameter]:
    """With those of each base class that a class hands its `**kwargs` to."""
    if not isinstance(make, type):
        yield from list(inspect.signature(make).parameters.values())[takes_params:]
        return
    for init in (vars(cls)["__init__"] for cls in make.__mro__[:-1] if "__init__" in vars(cls)):
        own = list(inspect.signature(init).parameters.values())[1 + takes_params :]
        yield from (each for each in own if each.name != "defaults")
        if not any(each.kind is each.VAR_KEYWORD for each in own):
            return
