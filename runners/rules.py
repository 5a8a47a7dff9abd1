"""The rules that a trial runs under, and where they depart from the workload's."""

import dataclasses

from timetrial.runners.options import Options
from timetrial.workloads.lm.definition import BUILT_IN, Definition

_SELF_TUNING_BUDGET_FACTOR = 1.5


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


def in_force(definition: Definition, options: Options) -> Rules:
    factor = _SELF_TUNING_BUDGET_FACTOR if options.tuning_ruleset == "self" else 1
    every_steps = options.eval_every_steps or definition.eval_every_steps
    return Rules(
        tuning_ruleset=options.tuning_ruleset,
        target=definition.target,
        budget_sec=definition.budget_sec * factor,
        eval_period_sec=options.eval_period_time_sec or definition.eval_period_sec,
        eval_every_steps=None if options.eval_period_time_sec else every_steps,
        eval_precision=options.eval_precision or definition.reference_precision,
        skip_evals=options.skip_evals,
        reuse_compile_cache=options.reuse_compile_cache,
    )


def departures(rules: Rules, definition: Definition, traces: bool) -> list[str]:
    """Why a run under `rules` is non-standard."""
    standard_cadence = (definition.eval_period_sec, definition.eval_every_steps)
    cadence = f"{rules.eval_period_sec:g} s"
    if rules.eval_every_steps:
        cadence = f"{rules.eval_every_steps} steps"
    reasons = {
        f"{definition.name} is a custom workload": definition != BUILT_IN.get(definition.name),
        f"evals every {cadence}": (rules.eval_period_sec, rules.eval_every_steps)
        != standard_cadence,
        f"evals in {rules.eval_precision}": rules.eval_precision != definition.reference_precision,
        "no evals": rules.skip_evals,
        "compile caches were reused": rules.reuse_compile_cache,
        "steps were profiled": traces,
    }
    return [reason for reason, applies in reasons.items() if applies]
