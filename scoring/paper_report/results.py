"""Reads the confirming runs. Each setting is scored on its own, against its own baseline."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from timetrial.common.metrics import ONLY_SECONDS
from timetrial.scoring import caveats, discovery, findings, studies, targets, text, trials
from timetrial.scoring.findings import Workload
from timetrial.scoring.leaderboard import build_leaderboard
from timetrial.scoring.paper_report.inputs import BUDGETS, ReportInput, Setting, Tuned, described
from timetrial.scoring.trials import Trial
from timetrial.scoring.verdicts import comparisons, scaling_law
from timetrial.scoring.verdicts.comparisons import Comparison
from timetrial.scoring.verdicts.measures import Sample

#: The marks for what the paper's file states itself.
_STATED = (*trials.STATED, "compile caches were reused")


@dataclasses.dataclass(eq=False)
class Row:
    """One optimizer in one setting. Without confirming runs it has no `sample`."""

    setting: Setting
    tuned: Tuned
    sample: Sample | None = None
    comparison: Comparison | None = None
    steps: Sample | None = None
    #: The baseline's curve over the settings that differ only in their budget, or why it has none.
    fit: scaling_law.Fit | str | None = None
    fitted: scaling_law.Speedup | None = None

    @property
    def is_baseline(self) -> bool:
        return self.tuned is self.setting.optimizers[0]

    @property
    def trials(self) -> list[Trial]:
        return self.sample.result.trials if self.sample else []

    @property
    def parameters(self) -> float:
        return self.sample.result.recorded("parameters") if self.sample else math.nan

    @property
    def tokens(self) -> float:
        return _most(trial.log.evals[-1].tokens for trial in self.trials if trial.log.evals)

    @property
    def flops(self) -> float:
        return _most(trial.flops for trial in self.trials)


@dataclasses.dataclass(frozen=True)
class Results:
    given: ReportInput
    rows: list[Row]
    #: As `score` sees each setting that has confirming runs, unless it is only for the fit.
    scored: dict[Setting, Workload]
    warnings: list[str]

    def groups(
        self, leave_out: Callable[[str], bool], for_fit: bool = False
    ) -> dict[str, list[Row]]:
        """The rows of the settings that differ only in some keys of [vary], by what they share."""

        def name(row: Row) -> str:
            shared = {k: v for k, v in row.setting.varied.items() if not leave_out(k)}
            return described(row.setting.workload, shared)

        return studies.grouped((r for r in self.rows if for_fit or not r.setting.is_for_fit), name)


def is_budget(key: str) -> bool:
    return key in BUDGETS


def is_model(key: str) -> bool:
    return key.startswith("model.")


def read(given: ReportInput) -> Results:
    results = Results(given, [], {}, given.unequal_tuning())
    for setting in given.settings:
        rows = [Row(setting, tuned) for tuned in setting.optimizers]
        results.rows.extend(rows)
        notes = [*_score(results, setting, rows), *(n for row in rows for n in _about_tuning(row))]
        results.warnings.extend(text.printable(f"{setting.name}: {note}") for note in notes)
    for rows in results.groups(is_budget, for_fit=True).values() if given.metric == "loss" else ():
        _fit(rows)
    return results


def _score(results: Results, setting: Setting, rows: Sequence[Row]) -> list[str]:
    """Fills in the rows. Returns `score`'s warnings."""
    given = results.given
    places = [
        dataclasses.replace(place, submission=tuned.name, path=_inside(given, place))
        for tuned in setting.optimizers
        for folder in tuned.confirming
        if folder.names()
        for place in discovery.find_trials(folder)[0]
    ]
    if not places:
        return []
    judged, notes = trials.load_trials(places, targets.read_targets(None), need_targets=False)
    board = build_leaderboard([_as_stated(trial, given.metric) for trial in judged], None)
    entries = studies.grouped(board.entries, lambda entry: entry.submission)
    notes += caveats.find_caveats(board)
    if len(board.columns) > 1 or len(entries) < len(board.entries):
        return [*notes, "its runs aren't alike, so it has no result. Remove the older ones."]
    baseline = entries.get(rows[0].tuned.name, board.entries)[0]
    (scored,) = findings.find(board, baseline, None).workloads
    if not setting.is_for_fit:
        results.scored[setting] = dataclasses.replace(scored, key=given.metric)
    for row in (row for row in rows if row.tuned.name in entries):
        name = entries[row.tuned.name][0].name
        row.sample, row.steps = (scored.samples[key].get(name) for key in (given.metric, "steps"))
        if rows[0].sample and (found := scored.compared[given.metric].get(name)):
            row.comparison = _fair(found, bool(row.tuned.space) - bool(rows[0].tuned.space))
    return notes


def _fair(found: Comparison, lead_in_tuning: int) -> Comparison:
    """As in `score`, only a verdict against the side with more tuning stands."""
    stands = comparisons.WORSE if lead_in_tuning > 0 else comparisons.BETTER
    if not lead_in_tuning or found.doubt or found.verdict == stands:
        return found
    changes: dict[str, Any] = {"doubt": comparisons.UNEQUAL_TUNING, "advice": ""}
    return dataclasses.replace(found, verdict=comparisons.OPEN, **changes)


def _inside(given: ReportInput, place: discovery.TrialFolder) -> str:
    return place.folder.path.removeprefix(f"{given.root.path}/")


def _as_stated(trial: Trial, metric: str) -> Trial:
    if not (record := trial.record):
        return trial
    harmless = (*_STATED, *ONLY_SECONDS * (metric != "seconds"))
    reasons = (r for r in record.non_standard if not any(each in r for each in harmless))
    record = dataclasses.replace(record, non_standard=tuple(reasons))
    facts = trial.facts
    if facts.get("reuse_compile_cache") == "true":  # No seconds count, on any kind of node.
        record = dataclasses.replace(record, budget_sec=None)
        facts = facts | {"device": f"{facts['device'].partition(' x ')[0]} x {facts['platform']}"}
    return dataclasses.replace(trial, record=record, facts=facts)


def _about_tuning(row: Row) -> Iterator[str]:
    tuned = row.tuned
    for trial in (trial for trial in tuned.tried if trial.status == "failed"):
        point = described("", trial.point)
        yield f"{tuned.label} failed with {point}, which counts as its worst point."
    if tuned.best is None:
        yield f"no tuning trial of {tuned.label} has a result."
    elif missing := sum(not folder.names() for folder in tuned.confirming):
        yield f"{tuned.label} lacks {text.count(missing, 'confirming run')}."
    for name, end in tuned.edges.items():
        yield f"the best {name} of {tuned.label} is at the {end} edge of the values tried."


def _fit(rows: Sequence[Row]) -> None:
    """The rows are of the settings that differ only in their budget."""
    baselines = [row for row in rows if row.is_baseline]
    if len(baselines) < 2:
        return
    ended = (row for row in baselines if row.sample and math.isfinite(row.tokens))
    fit = scaling_law.fit({row.tokens: row.sample.studies[:, 0] for row in ended if row.sample})
    for row in rows:
        row.fit = fit
        if row.sample and not row.is_baseline and not isinstance(fit, str):
            row.fitted = fit.speedup(row.tokens, row.sample.studies[:, 0])


def _most(values: Iterable[float]) -> float:
    """A run that diverged has less than the budget."""
    return max(filter(math.isfinite, values), default=math.nan)
