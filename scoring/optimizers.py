"""Which entries are one optimizer in several precisions, and which entry is the baseline."""

import dataclasses
import re
from collections import Counter

from timetrial.common.errors import UsageError, unknown
from timetrial.scoring.leaderboard import Entry, Leaderboard
from timetrial.scoring.precisions import MODES, RANKS

_USUAL_BASELINES = ("nadamw", "adamw")
_IDENTITY = ("plug-in", "framework", "device")
_MODE_IN_NAME = re.compile(
    rf"_({'|'.join(MODES)})(_state_(bf16|8bit))?(_weight_bf16(_stochastic|_kahan)?)?$"
    r"| \[precision: [\w +]+\]$"
)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """One plug-in with one set of hyperparameters. It has an entry for each precision, in order."""

    name: str
    entries: tuple[Entry, ...]


def find_optimizers(board: Leaderboard) -> list[Optimizer]:
    """The records decide. Names only break a tie, and label the result."""
    groups: list[list[Entry]] = []
    for entry in sorted(board.entries, key=lambda entry: (_mode_rank(entry), entry.name)):
        if fitting := [group for group in groups if _fits(entry, group)]:
            min(fitting, key=lambda group: _distance(entry, group[0])).append(entry)
        else:
            groups.append([entry])
    stems = Counter(_stem(group[0]) for group in groups)
    names = [_stem(g[0]) if stems[_stem(g[0])] == 1 else g[0].name for g in groups]
    return [Optimizer(name, tuple(group)) for name, group in zip(names, groups, strict=True)]


def _fits(entry: Entry, group: list[Entry]) -> bool:
    modes = [one.fact("precision") for one in (*group, entry)]
    if not set(modes) <= RANKS.keys() or len(set(modes)) < len(modes):
        return False
    own, theirs = _points(entry), _points(group[0])
    # Each study may draw its own points, so an entry with fewer studies has only some of them.
    alike = own <= theirs or theirs <= own
    if any(group[0].facts.get(name, one) != one for name, one in entry.libraries.items()):
        return False
    return alike and all(entry.fact(key) == group[0].fact(key) for key in _IDENTITY)


def _points(entry: Entry) -> set[str]:
    return {point for result in entry.results.values() for point in result.points}


def _distance(entry: Entry, other: Entry) -> tuple[int, int, bool]:
    unlike = sum(other.fact(key) != value for key, value in entry.facts.items())
    return len(_points(entry) ^ _points(other)), unlike, _stem(entry) != _stem(other)


def _stem(entry: Entry) -> str:
    return _MODE_IN_NAME.sub("", entry.name) or entry.name


def _mode_rank(entry: Entry) -> int:
    return RANKS.get(entry.fact("precision"), len(RANKS))


def choose_baseline(board: Leaderboard, name: str | None) -> Entry:
    """`name` is an entry's, an experiment's, or that of a grid's optimizer without its mode."""
    if name is None:
        return min(board.entries, key=_preference)
    found = [entry for entry in board.entries if entry.name == name]
    found = found or [entry for entry in board.entries if entry.submission == name.rstrip("/")]
    found = found or [one.entries[0] for one in find_optimizers(board) if one.name == name]
    if not found:
        raise UsageError(unknown("baseline", name, (entry.name for entry in board.entries)))
    if len(found) > 1:
        names = ", ".join(repr(entry.name) for entry in found)
        raise UsageError(f"--baseline={name} covers unlike runs. Choose from: {names}.")
    return found[0]


def _preference(entry: Entry) -> tuple[object, ...]:
    parts = entry.submission.lower().split("/")
    unusual = [not any(part.startswith(usual) for part in parts) for usual in _USUAL_BASELINES]
    return unusual, _mode_rank(entry), entry.name
