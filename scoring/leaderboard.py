"""Sorting trials into a table, so that no cell pools unlike runs and no column mixes problems."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from timetrial.scoring import studies, text
from timetrial.scoring.results import Result
from timetrial.scoring.trial_facts import CHECKSUM, PLUGINS, STRUCTURE
from timetrial.scoring.trials import Trial

NOT_RECORDED = "not recorded"
PROBLEM_FACTS = (
    *("target", "metric", "file", "data", CHECKSUM, "model"),
    *("validation windows", "validation examples", STRUCTURE),
)

# These hold for a whole entry. Others, such as the batch size, may differ between its workloads.
_ENTRY_FACTS = ("framework", "precision", "device", "plug-in", "tuning_ruleset")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row: one submission under one set of conditions. `results` is keyed by column name."""

    name: str
    submission: str
    results: dict[str, Result]

    @property
    def is_standard(self) -> bool:
        return all(result.is_standard for result in self.results.values())

    @property
    def is_emulated(self) -> bool:
        return any(result.is_emulated for result in self.results.values())

    @property
    def facts(self) -> dict[str, str]:
        return next(iter(self.results.values())).facts

    @property
    def libraries(self) -> dict[str, str]:
        """The versions of what the plug-in imported."""
        return {key: value for key, value in self.facts.items() if key.startswith(PLUGINS)}

    def fact(self, key: str) -> str:
        return self.facts.get(key, NOT_RECORDED)


@dataclasses.dataclass(frozen=True)
class Column:
    """One workload with one target, model and data set. `scored` ones make up the score."""

    name: str
    workload: str
    scored: bool
    has_target: bool = True


@dataclasses.dataclass(frozen=True)
class Leaderboard:
    entries: list[Entry]
    columns: list[Column]

    def on(self, column: Column) -> list[tuple[Entry, Result]]:
        """The entries that ran a column, fastest first."""
        ran = [(e, e.results[column.name]) for e in self.entries if column.name in e.results]
        return sorted(ran, key=lambda pair: pair[1].time_sec)

    @property
    def timed(self) -> "Leaderboard":
        """The part that AlgoPerf's rules know: what ran with a target."""
        columns = [column for column in self.columns if column.has_target]
        entries = [e for e in self.entries if any(column.name in e.results for column in columns)]
        return Leaderboard(entries, columns)

    @property
    def is_tuned_unequally(self) -> bool:
        scored = (self.on(column) for column in self.columns if column.scored)
        return any(len({one.tuning for e, one in ran if not e.is_emulated}) > 1 for ran in scored)


def build_leaderboard(trials: Sequence[Trial], base_workloads: Sequence[str] | None) -> Leaderboard:
    """Runs without a target are named apart, so that they change no name in AlgoPerf's files."""
    trials = studies.with_choices(trials)
    timed = _board([trial for trial in trials if trial.target], base_workloads)
    rest = _board([trial for trial in trials if not trial.target], None)
    taken = {column.name for column in timed.columns} | {c.workload for c in timed.columns}
    names = {c.name: c.name + " [no target]" * (c.name in taken) for c in rest.columns}
    entries = {entry.name: entry for entry in timed.entries}
    for entry in rest.entries:
        name, results = entry.name, {names[key]: one for key, one in entry.results.items()}
        facts = (*_ENTRY_FACTS, *entry.libraries)
        if name in entries and any(entries[name].fact(f) != entry.fact(f) for f in facts):
            name += " [no target]"
        earlier = entries[name].results if name in entries else {}
        entries[name] = Entry(name, entry.submission, earlier | results)
    others = [Column(names[c.name], c.workload, False, False) for c in rest.columns]
    return Leaderboard(list(entries.values()), timed.columns + others)


def _board(trials: Sequence[Trial], base_workloads: Sequence[str] | None) -> Leaderboard:
    columns, column_of = [], {}
    for name, group in _named_groups(trials, lambda trial: trial.workload, PROBLEM_FACTS):
        workload = group[0].workload
        columns.append(Column(name, workload, base_workloads is None or workload in base_workloads))
        column_of.update(dict.fromkeys(group, name))
    never_run = set(base_workloads or ()) - {trial.workload for trial in trials}
    columns += [Column(text.printable(workload), workload, True) for workload in never_run]

    facts = dict.fromkeys([*_ENTRY_FACTS, *(key for trial in trials for key in trial.facts)])
    entries = []
    for name, group in _named_groups(trials, lambda trial: trial.place.submission, list(facts)):
        cells = _group(group, column_of.__getitem__)
        results = {column: Result(*studies.arrange(cell)) for column, cell in cells.items()}
        entries.append(Entry(name, group[0].place.submission, results))
    return Leaderboard(entries, sorted(columns, key=lambda column: column.name))


def _named_groups(
    trials: Sequence[Trial], name_of: Callable[[Trial], str], facts: Sequence[str]
) -> list[tuple[str, list[Trial]]]:
    """Trials by name. Where one name covers unlike trials, each kind gets a label after it."""
    named: dict[str, list[Trial]] = {}
    for name, same_name in _group(trials, name_of).items():
        groups: list[tuple[list[str], list[Trial]]] = [([], same_name)]
        for fact in facts:
            groups = [
                ([*labels, label] if label else labels, part)
                for labels, group in groups
                for label, part in _split(group, fact).items()
            ]
        for labels, group in groups:
            full_name = text.printable(f"{name} [{', '.join(labels)}]" if labels else name)
            while full_name in named:
                full_name += "'"
            named[full_name] = group
    return list(named.items())


def _split(trials: list[Trial], fact: str) -> dict[str, list[Trial]]:
    """Trials by their label for one fact, which is empty where the fact doesn't vary."""

    def scope(trial: Trial) -> str:
        return "" if fact in _ENTRY_FACTS or fact.startswith(PLUGINS) else trial.workload

    # A record from before a setting existed is like one in which it is unset.
    absent = "none" if any(trial.facts.get(fact) == "none" for trial in trials) else NOT_RECORDED
    values = defaultdict(set)
    for trial in trials:
        values[scope(trial)].add(trial.facts.get(fact, absent))

    def label(trial: Trial) -> str:
        value, among = trial.facts.get(fact, absent), values[scope(trial)]
        return f"{fact}: {text.distinctive(value, among)}" if len(among) > 1 else ""

    return _group(trials, label)


def _group(trials: Iterable[Trial], key: Callable[[Trial], str]) -> dict[str, list[Trial]]:
    return dict(sorted(studies.grouped(trials, key).items()))
