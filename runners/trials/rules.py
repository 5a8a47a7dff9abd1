"""The rules that a trial runs under, and where they depart from the workload's."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.common.metrics import SHARED_SECONDS
from timetrial.runners.base.options import Options
from timetrial.runners.base.progress import Progress
from timetrial.workloads import families
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.task import Task

_SELF_TUNING_BUDGET_FACTOR = 1.5
_BATCHES_COUNT_FROM_REVISION = 3


@dataclasses.dataclass(frozen=True)
class Rules:
    tuning_ruleset: str
    target: float | None
    budget_sec: float
    eval_period_sec: float
    eval_every_steps: int | None
    eval_precision: str
    skip_evals: bool
    reuse_compile_cache: bool
    budget_steps: int | None = None
    budget_tokens: int | None = None
    #: Whether there are further evals between the period's, as `cadence` sets them.
    evals_close_in: bool = False
    #: False for a trial that began when a budget of steps counted the plug-in's calls.
    steps_are_batches: bool = True

    def record(self) -> dict[str, Any]:
        """Scores pool trials whose records are equal, so it names no rule that changes nothing."""
        unnamed = ("steps_are_batches", *["evals_close_in"] * (not self.evals_close_in))
        return {name: value for name, value in vars(self).items() if name not in unnamed}

    @property
    def has_fixed_length(self) -> bool:
        """Whether a trial trains to a budget of steps or tokens, whatever the time and target."""
        return bool(self.budget_steps or self.budget_tokens)

    @property
    def time_limit_sec(self) -> float:
        return math.inf if self.has_fixed_length else self.budget_sec

    def share_used(self, progress: Progress, tokens_per_batch: int) -> float:
        """Of the budget that ends a trial."""
        if self.budget_tokens:
            return progress.batches_drawn * tokens_per_batch / self.budget_tokens
        if self.budget_steps:
            steps = progress.steps_spent if self.steps_are_batches else progress.step
            return steps / self.budget_steps
        return progress.training_sec / self.budget_sec

    def as_begun(self, provenance: Mapping[str, Any]) -> "Rules":
        """For a stored trial, whatever the defaults are now."""
        return dataclasses.replace(
            self,
            evals_close_in=provenance["rules"].get("evals_close_in", False),
            steps_are_batches=provenance["data"].get("revision", 1) >= _BATCHES_COUNT_FROM_REVISION,
        )


def in_force(task: Task, options: Options, evals_close_in: bool = False) -> Rules:
    factor = _SELF_TUNING_BUDGET_FACTOR if options.tuning_ruleset == "self" else 1
    every_steps = options.eval_every_steps or task.eval_every_steps
    return Rules(
        tuning_ruleset=options.tuning_ruleset,
        target=task.target,
        budget_sec=task.budget_sec * factor,
        eval_period_sec=options.eval_period_time_sec or task.eval_period_sec,
        eval_every_steps=None if options.eval_period_time_sec else every_steps,
        eval_precision=options.eval_precision or task.reference_precision,
        skip_evals=options.skip_evals,
        reuse_compile_cache=options.reuse_compile_cache,
        budget_steps=task.budget_steps,
        budget_tokens=task.budget_tokens,
        evals_close_in=evals_close_in,
    )


def departures(rules: Rules, task: Task, options: Options) -> list[str]:
    """Why a run under `rules` is non-standard."""
    standard_cadence = (task.eval_period_sec, task.eval_every_steps)
    cadence = f"{rules.eval_period_sec:g} s"
    if rules.eval_every_steps:
        cadence = f"{rules.eval_every_steps} steps"
    built_in = families.built_in().get(task.name)
    budget = (options.budget_steps, options.budget_tokens, options.step_hint)
    reasons = {
        f"{task.name} is a custom workload": (
            built_in is None or task != built_in.with_budget(*budget)
        ),
        f"evals every {cadence}": (rules.eval_period_sec, rules.eval_every_steps)
        != standard_cadence,
        f"evals in {rules.eval_precision}": rules.eval_precision != task.reference_precision,
        "no evals": rules.skip_evals,
        "compile caches were reused": rules.reuse_compile_cache,
        "steps were profiled": options.traces,
        "the initial weights were nudged, as a control": options.nudged,
        f"{SHARED_SECONDS}, as {options.parallel_trials} trials ran at once": (
            options.parallel_trials > 1
        ),
    }
    return [reason for reason, applies in reasons.items() if applies]


def without_effect(workload: Adapter) -> dict[str, str]:
    """The usual hyperparameters that this model ignores, and why."""
    model = workload.model
    idle = {
        "dropout_rate": not model.has_dropout and "has no dropout",
        "aux_dropout_rate": "has one dropout rate" if model.has_dropout else "has no dropout",
        "label_smoothing": not model.loss.smooths_labels and "has a loss that doesn't take it",
    }
    return {name: why for name, why in idle.items() if why}


def ignored(workload: Adapter, point: Mapping[str, Any]) -> list[str]:
    idle = without_effect(workload).items()
    return [f"{name} has no effect, since the model {why}" for name, why in idle if point.get(name)]


def of_model(workload: Adapter, point: Mapping[str, Any], batch_size: int) -> list[str]:
    """Why a run is non-standard for what its model is. Refuses what would be wrong."""
    model, rate = workload.model, point.get("dropout_rate")
    if model.has_dropout and not (rate is None or (type(rate) in (int, float) and 0 <= rate <= 1)):
        raise UsageError(f"the hyperparameter dropout_rate must be from 0 to 1, not {rate!r}.")
    # A built-in family ignores just what AlgoPerf's workload does, and one search space serves all.
    reasons = ignored(workload, point) if workload.task.file else []
    rows, micro = batch_size // workload.device_count, workload.execution.micro_batch_size
    if not micro or micro >= rows:
        return reasons
    if not workload.task.family.has_rows:
        raise UsageError(
            f"a batch of {workload.task.name} can't be split. Drop --micro_batch_size."
        )
    if model.couples_examples:
        raise UsageError(
            "the objective couples a batch's examples, so micro-batches would change the loss. "
            "Drop --micro_batch_size."
        )
    if model.has_batch_statistics:
        if rows % micro:
            raise UsageError(
                f"--micro_batch_size={micro} must divide a device's {rows} examples, since the "
                "model takes statistics over each micro-batch."
            )
        reasons.append("micro-batches change the model's batch statistics")
    return reasons
