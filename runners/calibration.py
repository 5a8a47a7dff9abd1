"""The target, budget and eval period that follow from a baseline's runs."""

import dataclasses
import decimal
import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from timetrial.common.errors import CommandError
from timetrial.runners import console
from timetrial.workloads.lm.definition import Definition

#: The runs are evaluated after each quarter of the step hint, and the third sets the target.
QUARTERS = 4
_TARGET_QUARTER = 3
_UNLIMITED_SEC = 10**8
_MOST_EVALS = 25
# Evals then stay under a fifth of a run, even in a framework that takes twice as long for them.
_TRAINING_SEC_PER_EVAL_SEC = 12


@dataclasses.dataclass(frozen=True)
class Run:
    """One seed's run over the whole step hint."""

    #: Validation perplexity by step.
    ppl: dict[int, float]
    training_sec: float
    eval_sec: float

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, str]]) -> "Run":
        # Differences leave out the first eval, which compiles.
        spent = itertools.pairwise(float(row["accumulated_eval_time"]) for row in rows)
        return cls(
            {int(row["global_step"]): float(row["validation/ppl"]) for row in rows},
            float(rows[-1]["score"]),
            statistics.median(after - before for before, after in spent),
        )


def open_ended(definition: Definition) -> Definition:
    """The workload as the calibration runs it: only the step hint ends a run."""
    return dataclasses.replace(
        definition,
        target=None,
        budget_sec=_UNLIMITED_SEC,
        eval_every_steps=definition.step_hint // QUARTERS,
    )


def derive(
    definition: Definition, runs: Sequence[Run], budget_factor: float
) -> tuple[Definition, dict[str, Any]]:
    """The calibrated definition, and the figures and rules behind it."""
    target_step = definition.step_hint // QUARTERS * _TARGET_QUARTER
    at_target = [run.ppl[target_step] for run in runs]
    at_end = [run.ppl[definition.step_hint] for run in runs]
    target = _round_up(max(at_target), digits=3)
    if target >= min(run.ppl[1] for run in runs):
        raise CommandError(
            f"the baseline's perplexity is {max(at_target):.4g} at step {target_step:,}, no better "
            "than at step 1, so it sets no target. Try more data or another --submission_path."
        )
    if max(at_end) > target:
        console.warn(
            "the baseline ends above the target that it met earlier, so runs may miss it between "
            "evals. It may be overfitting: add data, or lower `step_hint`."
        )
    training_sec = max(run.training_sec for run in runs)
    eval_sec = statistics.median(run.eval_sec for run in runs)
    period_sec = max(training_sec / _MOST_EVALS, eval_sec * _TRAINING_SEC_PER_EVAL_SEC)
    if period_sec > training_sec / QUARTERS:
        period_sec = training_sec / QUARTERS
        console.warn("evals will take much of a run. Lower `num_validation_examples`.")
    calibrated = dataclasses.replace(
        definition,
        target=target,
        budget_sec=_round_up(training_sec * budget_factor, digits=2),
        eval_period_sec=_round_up(period_sec, digits=2),
        eval_every_steps=None,
    )
    return calibrated, {
        "target_rule": "the worst of ppl_at_target_step, rounded up to 3 digits",
        "budget_rule": "budget_factor x the slowest of training_sec, rounded up to 2 digits",
        "eval_period_rule": (
            f"{_TRAINING_SEC_PER_EVAL_SEC} x eval_sec, kept between 1/{_MOST_EVALS} and "
            f"1/{QUARTERS} of the slowest of training_sec, rounded up to 2 digits"
        ),
        "target_step": target_step,
        "budget_factor": budget_factor,
        "ppl_at_target_step": [round(ppl, 4) for ppl in at_target],
        "ppl_at_step_hint": [round(ppl, 4) for ppl in at_end],
        "training_sec": [round(run.training_sec, 3) for run in runs],
        "eval_sec": round(eval_sec, 4),
    }


def _round_up(value: float, digits: int) -> float:
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    return float(context.create_decimal(repr(value)))
