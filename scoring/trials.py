"""One trial judged against its target: when it got there, or why it didn't."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from timetrial.common.errors import UsageError, unknown
from timetrial.common.metrics import MIXED_SECONDS, SHARED_SECONDS, Metric
from timetrial.common.trial_folders import EVAL_LOG
from timetrial.scoring import diagnostics, eval_log, files, pooling, trial_facts
from timetrial.scoring.diagnostics import Diagnostics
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
PRUNED, LATE = "pruned", "past the budget"
NO_TARGET = "none"
_CUSTOM = "is a custom workload"
#: Parts of the non-standard reasons that a paper states as its setting.
STATED = (_CUSTOM, "evals every ")
CHOSEN = "its seed chose its point"


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """`facts` holds the target, and the record's problem and conditions."""

    place: TrialFolder
    record: Record | None
    workload: str
    metric: Metric
    target: Target | None
    facts: dict[str, str]
    #: The log as it was written, whose steps are calls of the plug-in.
    raw_log: EvalLog
    #: The experiment whose sweep picked this point, on this seed.
    chosen_in: str | None = None

    @functools.cached_property
    def log(self) -> EvalLog:
        """A step here is a batch. A call may draw several, and one that draws none is a step."""
        log, size = self.raw_log, self.record.tokens_per_batch if self.record else None
        if not size or any(row.tokens % size for row in log.evals):  # No tokens, or no single size.
            return log
        rows = (dataclasses.replace(r, step=max(r.step, r.tokens / size)) for r in log.evals)
        return dataclasses.replace(log, evals=tuple(rows))

    @functools.cached_property
    def diagnostics(self) -> Diagnostics:
        return diagnostics.read(self.place.folder)

    @property
    def batches_per_call(self) -> float:
        calls = self.raw_log.evals[-1].step if self.raw_log.evals else 0
        return self.log.evals[-1].step / calls if calls > 0 else 1.0

    @property
    def evals_in_time(self) -> list[Eval]:
        budget_sec = (self.record and self.record.budget_sec) or math.inf
        return [row for row in self.log.evals if row.time_sec < budget_sec]

    @functools.cached_property
    def hit(self) -> Eval | None:
        """The first eval that met the target in time."""
        return _first_hit(self.evals_in_time, self.target)

    @property
    def last_miss(self) -> Eval | None:
        rows = self.evals_in_time
        misses = rows[: rows.index(self.hit)] if self.hit else rows
        return misses[-1] if misses else None

    @functools.cached_property
    def outcome(self) -> str:
        return "reached" if self.hit else _why_missed(self.record, self.target, self.log)

    @property
    def time_sec(self) -> float:
        return self.hit.time_sec if self.hit else math.inf

    @property
    def seed(self) -> str | None:
        return self.record.seed if self.record else None

    @property
    def best_value(self) -> float:
        values = (row.value for row in self.log.evals if math.isfinite(row.value))
        return (max if self.metric.higher_is_better else min)(values, default=math.nan)

    @property
    def flops(self) -> float:
        """Of the training up to the last eval, without the optimizer's own. NaN if unknown."""
        each = self.record and self.record.flops_per_token
        return each * self.log.evals[-1].tokens if each and self.log.evals else math.nan

    @property
    def diverged(self) -> bool:
        """Also after a hit. Without a record, the sign is a loss that stopped being a number."""
        if self.record:
            return self.record.status == "diverged"
        rows = self.log.evals
        lost = bool(rows) and not math.isfinite(rows[-1].value)
        return lost and any(math.isfinite(row.value) for row in rows)

    @property
    def ran_to_its_end(self) -> bool:
        """Whether the rules or the algorithm ended it, so that its last eval is a final one."""
        if not (record := self.record):
            return bool(self.log.evals) and not self.log.cut_line
        cut_off = record.hit_step_limit or record.stopped_by_caller
        return record.status in trial_facts.FINAL_STATUSES and not cut_off

    @property
    def budget(self) -> tuple[str, str]:
        """In calls of the plug-in and in tokens, each "none" if there is none."""
        return self.facts.get("budget_steps", "none"), self.facts.get("budget_tokens", "none")

    @property
    def has_fixed_length(self) -> bool:
        return set(self.budget) != {"none"}

    @property
    def non_standard(self) -> list[str]:
        if not self.record:
            return []
        replaced = ["scored against the given target, not the run's own"]
        reasons = [*self.record.non_standard, *replaced * (self.target != self.record.target)]
        return reasons + [f"{CHOSEN}, in {self.chosen_in}"] * bool(self.chosen_in)

    @property
    def is_built_in(self) -> bool:
        """Whether it is known to be of an unchanged built-in workload, with its own target."""
        if not self.record or self.target != self.record.target:
            return False
        return not any(reason.endswith(_CUSTOM) for reason in self.record.non_standard)

    @property
    def is_emulated(self) -> bool:
        has_rounded_weights = bool(self.record and self.record.emulates_weights)
        return has_rounded_weights or self.facts.get("realisation", "").startswith("emulated")

    @property
    def shares_seconds(self) -> bool:
        if not (record := self.record):
            return False
        marked = any(reason.startswith(SHARED_SECONDS) for reason in record.non_standard)
        return marked or record.parallel_trials > 1

    @property
    def mixes_seconds(self) -> bool:
        """Whether it was resumed on another number of devices."""
        return any(reason.startswith(MIXED_SECONDS) for reason in self.non_standard)

    @functools.cached_property
    def hyperparameters(self) -> dict[str, Any]:
        if self.record:
            return self.record.hyperparameters
        with contextlib.suppress(UsageError):  # AlgoPerf leaves no file, or a null, if it has none.
            return files.read_json_object(self.place.folder, "hparams.json")
        return {}

    @property
    def point(self) -> str:
        """The hyperparameters, in one spelling."""
        return trial_facts.spelled(self.hyperparameters)


def load_trials(
    places: Sequence[TrialFolder], given: TargetsFile, need_targets: bool = True
) -> tuple[list[Trial], list[str]]:
    """The trials, and a warning for each that is left out.

    With `need_targets`, a log that doesn't say whether it had a target must be given one.
    """
    read = {place: trial_facts.read_record(place.folder, place.file_names) for place in places}
    known = pooling.reconciled({place: record for place, record in read.items() if record})
    found = [(place, known.get(place)) for place in places]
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
        if not (target or model) and need_targets:
            if has_log:
                raise _no_target(place, workload, given)
            warnings.append(f"{place.path} is left out: it holds no log and no record.")
            continue
        facts = {"target": str(target or NO_TARGET), "framework": place.framework}
        metric = target.metric if target else model.metric if model else eval_log.LOSS
        if model:
            facts |= model.problem | model.conditions
        elif started:  # Its entry has no record at all, so it joins the others' column.
            alike = (r for r in records if (r.workload, r.target) == (workload, started))
            facts |= next((record.problem for record in alike), {})
        finished = record is not None and record.status in trial_facts.FINAL_STATUSES
        log = eval_log.read_eval_log(place.folder, metric, finished) if has_log else EvalLog()
        trials.append(Trial(place, record, workload, metric, target, facts, log))
        if record and finished:
            _check_agreement(trials[-1], record)
    if not trials:
        raise UsageError(f"no trial can be scored. {warnings[0]}")
    return trials, warnings


def _no_target(place: TrialFolder, workload: str, given: TargetsFile) -> UsageError:
    if given.targets:
        problem = unknown("workload", workload, given.targets)
        return UsageError(f"--workload_targets has no target for {place.folder}: {problem}")
    return UsageError(
        f"{place.folder} doesn't record its target. For AlgoPerf's own logs, "
        "pass --workload_targets=FILE, or --metric=loss."
    )


def _sibling_record(
    place: TrialFolder, found: Sequence[tuple[TrialFolder, Record | None]]
) -> Record | None:
    """A trial that died before it wrote anything is listed with its nearest neighbour."""
    key = (place.submission, place.workload, place.framework)
    siblings = [(p, r) for p, r in found if r and (p.submission, p.workload, p.framework) == key]
    return min(siblings, key=lambda s: s[0].study != place.study)[1] if siblings else None


def _first_hit(evals: Sequence[Eval], target: Target | None) -> Eval | None:
    return next((row for row in evals if target and target.shortfall(row.value) <= 0), None)


def _why_missed(record: Record | None, target: Target | None, log: EvalLog) -> str:
    if _first_hit(log.evals, target):
        return LATE
    if record is None:
        ended = "missed" if target else "ended"
        return ended if log.evals and not log.cut_line else "unfinished"
    if record.status == "reached":
        trained_on = record.budget_steps or record.budget_tokens
        return "completed" if trained_on else "ended at an easier target"
    if record.conditions.get("skip_evals") == "true" and record.status != "diverged":
        return "not evaluated"
    if record.stopped_by_caller:
        return PRUNED
    if record.hit_step_limit:
        return "ended at the step limit"
    return record.status.replace("_", " ")


def _check_agreement(trial: Trial, record: Record) -> None:
    """A log that was rounded, edited or lost must not quietly change a recorded result."""
    place, evals = trial.place, trial.raw_log.evals
    if record.final_step is not None and all(row.step != record.final_step for row in evals):
        raise UsageError(
            f"{place.folder}: result.json has an eval at step {record.final_step:.0f}, but "
            f"{EVAL_LOG} doesn't.\nThe log was edited or lost. Restore it, or move the trial away."
        )
    own = record.target
    if own is None or own.metric != trial.metric:
        return
    hits = [_first_hit(rows, own) for rows in (trial.evals_in_time, evals)]
    logged = [hit.time_sec if hit else math.inf for hit in hits]
    recorded = math.inf if record.time_to_target_sec is None else record.time_to_target_sec
    if not any(math.isclose(recorded, time_sec, rel_tol=1e-6) for time_sec in logged):
        in_result, in_log = (f"{t} s" if t < math.inf else "a miss" for t in (recorded, logged[0]))
        raise UsageError(
            f"{place.folder}: result.json gives {in_result}, but {EVAL_LOG} gives "
            f"{in_log}.\nThe log was edited, rounded or lost. Restore it, or move the trial away."
        )
