"""The target, budget and eval period that follow from a baseline's runs."""

import dataclasses
import decimal
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from timetrial.common.errors import CommandError
from timetrial.common.metrics import PERPLEXITY, Metric
from timetrial.runners.base import console
from timetrial.workloads.task import Task

#: The runs are evaluated after each quarter of the step hint, and the third sets the target.
QUARTERS = 4
_TARGET_QUARTER = 3
_UNLIMITED_SEC = 10**8
_MOST_EVALS = 25
_WIDEST_SPREAD = 0.1  # Of the median.
# Evals then stay under a fifth of a run, even in a framework that takes twice as long for them.
_TRAINING_SEC_PER_EVAL_SEC = 12


@dataclasses.dataclass(frozen=True)
class Run:
    """One seed's run over the whole step hint."""

    #: The metric on the validation split, by step.
    values: dict[int, float]
    training_sec: float
    eval_sec: float

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, str]], metric: Metric) -> "Run":
        # Differences leave out the first eval, which compiles.
        spent = itertools.pairwise(float(row["accumulated_eval_time"]) for row in rows)
        return cls(
            {int(row["global_step"]): float(row[metric.column]) for row in rows},
            float(rows[-1]["score"]),
            statistics.median(after - before for before, after in spent),
        )


def open_ended(task: Task, steps: int) -> Task:
    """The workload as the calibration runs it: only the step hint ends a run."""
    return dataclasses.replace(
        task,
        target=None,
        budget_sec=_UNLIMITED_SEC,
        budget_steps=None,
        budget_tokens=None,
        step_hint=steps,
        eval_every_steps=steps // QUARTERS,
    )


def derive(task: Task, runs: Sequence[Run], budget_factor: float) -> tuple[Task, dict[str, Any]]:
    """The calibrated task, and the figures and rules behind it."""
    steps = max(runs[0].values)
    target_step = steps // QUARTERS * _TARGET_QUARTER
    metric = task.metric
    at_target = [run.values[target_step] for run in runs]
    at_end = [run.values[steps] for run in runs]
    worst = max(at_target, key=lambda value: metric.shortfall(value, 0))
    easier = "down" if metric.higher_is_better else "up"
    target = -_round_up(-worst, digits=3) + 0 if metric.higher_is_better else _round_up(worst, 3)
    if not math.isfinite(target) or any(metric.meets(run.values[1], target) for run in runs):
        name = "perplexity" if metric == PERPLEXITY else metric.name
        raise CommandError(
            f"the baseline's {name} is {worst:.4g} at step {target_step:,}, no better than at step "
            "1, so it sets no target. Try more data or another --submission_path."
        )
    if not all(metric.meets(value, target) for value in at_end):
        console.warn(
            "the baseline ends short of the target that it met earlier, so runs may miss it "
            "between evals. It may be overfitting: add data, or lower `step_hint`."
        )
    if max(at_target) - min(at_target) > _WIDEST_SPREAD * abs(statistics.median(at_target)):
        console.warn(
            f"the seeds disagree: their {metric.name} at step {target_step:,} is "
            f"{', '.join(f'{value:.4g}' for value in sorted(at_target))}. The worst sets the "
            "target, which most runs will then meet early. Start from a tuned point, with "
            "--hparams or --tuning_search_space=best.json."
        )
    training_sec = max(run.training_sec for run in runs)
    eval_sec = statistics.median(run.eval_sec for run in runs)
    period_sec = max(training_sec / _MOST_EVALS, eval_sec * _TRAINING_SEC_PER_EVAL_SEC)
    if period_sec > training_sec / QUARTERS:
        period_sec = training_sec / QUARTERS
        console.warn("evals will take much of a run. Lower `num_validation_examples`.")
    calibrated = dataclasses.replace(
        task,
        target=target,
        budget_sec=_round_up(training_sec * budget_factor, digits=2),
        eval_period_sec=_round_up(period_sec, digits=2),
        eval_every_steps=None,
    )
    return calibrated, {
        "target_rule": f"the worst of {metric.name}_at_target_step, rounded {easier} to 3 digits",
        "budget_rule": "budget_factor x the slowest of training_sec, rounded up to 2 digits",
        "eval_period_rule": (
            f"{_TRAINING_SEC_PER_EVAL_SEC} x eval_sec, kept between 1/{_MOST_EVALS} and "
            f"1/{QUARTERS} of the slowest of training_sec, rounded up to 2 digits"
        ),
        "target_step": target_step,
        "budget_factor": budget_factor,
        f"{metric.name}_at_target_step": [float(f"{value:.7g}") for value in at_target],
        f"{metric.name}_at_step_hint": [float(f"{value:.7g}") for value in at_end],
        "training_sec": [round(run.training_sec, 3) for run in runs],
        "eval_sec": round(eval_sec, 4),
    }


def _round_up(value: float, digits: int) -> float:
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    return float(context.create_decimal(repr(value)))
