"""AlgoPerf's performance profile and score."""

import dataclasses
import math

import numpy as np

from timetrial.scoring.leaderboard import Leaderboard

MAX_TAU = 4.0
_TAUS = np.linspace(1.0, MAX_TAU, 100)


@dataclasses.dataclass(frozen=True)
class Profile:
    """For each scored workload, an entry's time over the best entry's. A miss is infinite."""

    ratios: tuple[float, ...]

    def share_within(self, taus: np.ndarray) -> np.ndarray:
        return (np.array(self.ratios)[:, None] <= taus).mean(axis=0)

    @property
    def score(self) -> float:
        """The area under the profile, on the grid that the published scores used."""
        return float(scores_of(np.array(self.ratios)))


def scores_of(ratios: np.ndarray) -> np.ndarray:
    """`Profile.score` for each column of an array of workloads by resamples."""
    return np.trapezoid((ratios[..., None] <= _TAUS).mean(axis=0), _TAUS) / (MAX_TAU - 1)


def profiles(board: Leaderboard) -> dict[str, Profile]:
    """The profile of each entry that ran with a target, the highest score first.

    An emulated mode has none, and sets no fastest time: its seconds are those of the emulation.
    """
    board = Leaderboard([e for e in board.timed.entries if not e.is_emulated], board.timed.columns)
    ratios: dict[str, list[float]] = {entry.name: [] for entry in board.entries}
    for column in board.columns:
        if column.scored:
            times = {entry.name: result.time_sec for entry, result in board.on(column)}
            best = min(times.values(), default=math.inf)
            for name, own in ratios.items():
                own.append(_ratio(times.get(name, math.inf), best))
    found = {name: Profile(tuple(own)) for name, own in ratios.items()}
    return dict(sorted(found.items(), key=lambda item: -item[1].score))


def _ratio(time_sec: float, best_sec: float) -> float:
    if time_sec == best_sec < math.inf:
        return 1.0
    return time_sec / best_sec if 0 < best_sec < math.inf else math.inf
