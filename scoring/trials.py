"""One trial judged against its target: when it got there, or why it didn't."""

import dataclasses
import math
from collections.abc import Sequence

from timetrial.common.errors import UsageError, unknown
from timetrial.common.trial_folders import EVAL_LOG
from timetrial.scoring import eval_log, trial_facts
from timetrial.scoring.discovery import TrialFolder
from timetrial.scoring.eval_log import Eval, EvalLog
from timetrial.scoring.targets import Target, TargetsFile
from timetrial.scoring.trial_facts import Record

# Outcomes that say nothing about the algorithm: the trial might yet have reached the target.
INCOMPLETE = (
    "unfinished",
    "interrupted",
    "failed",
    "not evaluated",
    "ended at the step limit",
    "ended at an easier target",
)


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """`hit` is the first eval that met the target, and `last_miss` the last one before any hit.

    `facts` holds the target, and the record's problem and conditions.
    """

    place: TrialFolder
    record: Record | None
    workload: str
    target: Target
    facts: dict[str, str]
    log: EvalLog
    outcome: str
    hit: Eval | None
    last_miss: Eval | None

    @property
    def time_sec(self) -> float:
        return self.hit.time_sec if self.hit else math.inf

    @property
    def earliest_sec(self) -> float:
        """The time up to which the target is known not to have been met."""
        if self.outcome == "diverged" and self.record and self.record.budget_sec:
            return self.record.budget_sec
        return self.last_miss.time_sec if self.last_miss else 0.0

    @property
    def best_value(self) -> float:
        values = (row.value for row in self.log.evals if math.isfinite(row.value))
        return min(values, key=self.target.shortfall, default=math.nan)


def load_trials(places: Sequence[TrialFolder], given: TargetsFile) -> tuple[list[Trial], list[str]]:
    """The trials that have a target, and a warning for each that has none."""
    found = [(place, trial_facts.read_record(place.folder, place.file_names)) for place in places]
    records = [record for _, record in found if record]
    trials, warnings = [], []
    for place, record in found:
        has_log = EVAL_LOG in place.file_names
        model = record if record or has_log else _sibling_record(place, found)
        workload = model.workload if model else place.workload
        started = None if model else trial_facts.read_started_target(place.folder, place.file_names)
        target = model.target if model else started
        if stated := given.targets.get(workload):
            metrics = {other.metric for other in records if other.workload == workload}
            target = stated.resolve(metrics | {started.metric} if started else metrics)
        if target:
            facts = {"target": str(target), "framework": place.framework}
            if model:
                facts |= model.problem | model.conditions
            elif started:  # Its entry has no record at all, so it joins the others' column.
                alike = (r for r in records if (r.workload, r.target) == (workload, started))
                facts |= next((record.problem for record in alike), {})
            trials.append(_judge(place, record, workload, target, facts))
        elif record or not has_log:
            reason = "it has no target" if model else "it holds no log and no record"
            warnings.append(f"{place.path} is left out: {reason}.")
        elif given.targets:
            problem = unknown("workload", workload, given.targets)
            raise UsageError(f"--workload_targets has no target for {place.folder}: {problem}")
        else:
            raise UsageError(
                f"{place.folder} doesn't record its target. For AlgoPerf's own logs, "
                "pass --workload_targets=FILE."
            )
    if not trials:
        raise UsageError(
            f"no trial can be scored. {warnings[0]}\nGive targets with --workload_targets=FILE."
        )
    return trials, warnings


def _sibling_record(
    place: TrialFolder, found: Sequence[tuple[TrialFolder, Record | None]]
) -> Record | None:
    """A trial that died before it wrote anything is listed with its nearest neighbour."""
    key = (place.submission, place.workload, place.framework)
    siblings = [(p, r) for p, r in found if r and (p.submission, p.workload, p.framework) == key]
    return min(siblings, key=lambda s: s[0].study != place.study)[1] if siblings else None


def _judge(
    place: TrialFolder, record: Record | None, workload: str, target: Target, facts: dict[str, str]
) -> Trial:
    finished = record is not None and record.status in trial_facts.FINAL_STATUSES
    log = EvalLog()
    if EVAL_LOG in place.file_names:
        log = eval_log.read_eval_log(place.folder, target.metric, finished)
    budget_sec = record.budget_sec if record and record.budget_sec else math.inf
    in_time = [row for row in log.evals if row.time_sec < budget_sec]
    if record and finished:
        _check_agreement(place, record, target, log.evals, in_time)
    hit = _first_hit(in_time, target)
    misses = in_time[: in_time.index(hit)] if hit else in_time
    outcome = "reached" if hit else _why_missed(record, target, log)
    last_miss = misses[-1] if misses else None
    return Trial(place, record, workload, target, facts, log, outcome, hit, last_miss)


def _first_hit(evals: Sequence[Eval], target: Target) -> Eval | None:
    return next((row for row in evals if target.metric.meets(row.value, target.value)), None)


def _why_missed(record: Record | None, target: Target, log: EvalLog) -> str:
    if _first_hit(log.evals, target):
        return "past the budget"
    if record is None:
        return "missed" if log.evals and not log.cut_line else "unfinished"
    if record.status == "reached":
        return "ended at an easier target"
    if record.conditions.get("skip_evals") == "true" and record.status != "diverged":
        return "not evaluated"
    if record.hit_step_limit:
        return "ended at the step limit"
    return record.status.replace("_", " ")


def _check_agreement(
    place: TrialFolder,
    record: Record,
    target: Target,
    evals: Sequence[Eval],
    in_time: Sequence[Eval],
) -> None:
    """A log that was rounded, edited or lost must not quietly change a recorded result."""
    own = record.target
    if own is None or own.metric != target.metric:
        return
    hits = [_first_hit(rows, own) for rows in (in_time, evals)]
    logged = [hit.time_sec if hit else math.inf for hit in hits]
    recorded = math.inf if record.time_to_target_sec is None else record.time_to_target_sec
    if not any(math.isclose(recorded, time_sec, rel_tol=1e-6) for time_sec in logged):
        in_result, in_log = (f"{t} s" if t < math.inf else "a miss" for t in (recorded, logged[0]))
        raise UsageError(
            f"{place.folder}: result.json gives {in_result}, but {EVAL_LOG} gives "
            f"{in_log}.\nThe log was edited, rounded or lost. Restore it, or move the trial away."
        )
