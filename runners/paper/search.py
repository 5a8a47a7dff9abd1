"""The searches that tune an optimizer: coordinate descent, a grid, and Halton points.

A search keeps no state. It is replayed from the results so far, and names the points to run next.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from timetrial.runners.sweeps import search_space
from timetrial.runners.sweeps.search_space import Point, SearchSpace, numbers_among
from timetrial.scoring.trial_facts import spelled

METHODS = ("descent", "grid", "halton")
#: Lower is better. A first item that is infinite is a miss, and then the second breaks the tie.
Cost = tuple[float, float]
NO_RESULT: Cost = (math.inf, math.inf)
#: Each hyperparameter's list of values, or its range.
Axes = dict[str, Any]

#: The share of Halton's trials that come before a range may widen.
_FIRST_PART = 0.75
#: Other hyperparameters whose values are all below 1 are taken for shares, which stay below 1.
_UNBOUNDED = ("learning_rate", "lr", "weight_decay", "grad_clip", "epsilon", "eps")


@dataclasses.dataclass
class Search:
    """Make it with `replay`. Its points hold only the tuned hyperparameters."""

    axes: Axes
    budget: int
    #: None for a point that has yet to run.
    cost_of: Callable[[Point], Cost | None]
    tried: list[tuple[Point, Cost]] = dataclasses.field(default_factory=list)
    pending: list[Point] = dataclasses.field(default_factory=list)
    #: The budget ended a round of descent before it had tried every change.
    was_cut_short: bool = False

    @property
    def best(self) -> Point | None:
        """The first among equals. None if no point has a result."""
        point, cost = min(self.tried, key=lambda pair: pair[1], default=({}, NO_RESULT))
        return None if cost == NO_RESULT else point

    def edges(self) -> dict[str, str]:
        """The hyperparameters whose best value is at the `lower` or `upper` end of those tried."""
        found = {}
        for name, axis in self.axes.items() if self.best else ():
            tried = _distinct([point[name] for point, _ in self.tried])
            if end := self._edge(name, axis if isinstance(axis, dict) else tried):
                found[name] = end
        return found

    def _edge(self, name: str, axis: Any) -> str | None:
        return search_space.edge((self.best or {}).get(name), axis)

    def _run(self, points: Sequence[Point]) -> bool:
        """Takes the new ones that the budget allows. Returns whether all have their results."""
        known = {spelled(point) for point, _ in self.tried}
        new = [point for point in _distinct(points) if spelled(point) not in known]
        room = self.budget - len(self.tried)
        self.was_cut_short = len(new) > room
        for point in new[:room]:
            if (cost := self.cost_of(point)) is None:
                self.pending.append(point)
            else:
                self.tried.append((point, cost))
        return not self.pending

    def _descend(self, centre: Point) -> None:
        """Runs a centre and every change of one hyperparameter, and moves to the best."""
        while self._run([centre, *self._changes(centre)]) and not self.was_cut_short:
            if self.best is None or (not self._widen() and self.best == centre):
                return
            centre = self.best

    def _changes(self, centre: Point) -> Iterator[Point]:
        """The nearest first, by turns, so that a round that is cut short slights none."""
        by_axis = []
        for name, values in self.axes.items():
            at = [*map(spelled, values)].index(spelled(centre[name]))
            places = sorted((abs(place - at), place) for place in range(len(values)))
            by_axis.append([centre | {name: values[place]} for _, place in places[1:]])
        turns = itertools.zip_longest(*by_axis)
        return (point for turn in turns for point in turn if point is not None)

    def _widen(self) -> bool:
        """Goes beyond each edge that the best point is at. Returns whether it could."""
        before = self.axes
        for name, axis in before.items():
            if end := self._edge(name, axis):
                self.axes = self.axes | {name: _wider(name, axis, end)}
        return self.axes != before

    def _grid(self) -> None:
        rows = itertools.product(*self.axes.values())
        if self._run([dict(zip(self.axes, row, strict=True)) for row in rows]) and self.best:
            self._descend(self.best)

    def _halton(self, seed: int) -> None:
        def points(count: int) -> list[Point]:
            specs = {
                name: axis if isinstance(axis, dict) else {"feasible_points": axis}
                for name, axis in self.axes.items()
            }
            return SearchSpace(dimensions=specs).points(count, seed)

        first = math.ceil(_FIRST_PART * self.budget)
        if not self._run(points(first)) or first == self.budget:
            return
        if self.best:
            self._widen()
        self._run(points(self.budget)[first:])


def replay(
    method: str, axes: Axes, budget: int, seed: int, cost_of: Callable[[Point], Cost | None]
) -> Search:
    """The search as far as the results go. It is finished if nothing is `pending`."""
    axes = {name: a if isinstance(a, dict) else _in_order(a) for name, a in axes.items()}
    search = Search(axes, budget, cost_of)
    if method == "descent":
        search._descend({name: values[(len(values) - 1) // 2] for name, values in axes.items()})
    elif method == "grid":
        search._grid()
    else:
        search._halton(seed)
    return search


def _wider(name: str, axis: Any, end: str) -> Any:
    """A list gains one value, and a range half of its span."""
    if isinstance(axis, dict):
        low, high, key = axis["min"], axis["max"], "min" if end == "lower" else "max"
        middle = math.sqrt(low * high) if axis["scaling"] == "log" else (low + high) / 2
        value = _beyond(name, middle, float(axis[key]))
        return axis if value is None else axis | {key: value}
    edge, inner = numbers_among(axis)[:2] if end == "lower" else numbers_among(axis)[:-3:-1]
    value = _beyond(name, inner, edge)
    return axis if value is None else _in_order([*axis, value])


def _beyond(name: str, inner: float, edge: float) -> float | None:
    """The next value after those two, or None if there is none."""
    is_share = name not in _UNBOUNDED and min(inner, edge) >= 0 and max(inner, edge) <= 1
    if type(inner) is type(edge) is int and not is_share:
        whole = round(edge * edge / inner) if min(inner, edge) > 0 else 2 * edge - inner
        return None if whole == edge or whole <= 0 < edge else whole
    if min(inner, edge) < 0:
        return _rounded(2 * edge - inner)
    if not is_share:
        return _rounded(edge * (edge / inner if inner else 3))
    if edge == 1:
        return None
    # By the odds, so that 0.9 and 0.99 lead to 0.999, and 0.01 and 0.003 to 0.0009.
    odds = edge / (1 - edge)
    odds *= 3 if inner == 0 else 1 / 3 if inner == 1 else odds / (inner / (1 - inner))
    value = odds / (1 + odds)
    value = _rounded(value) if value < 0.5 else round(1 - _rounded(1 - value), 12)
    return value if value not in (edge, 1) else None


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _in_order(values: Sequence[Any]) -> list[Any]:
    """Numbers are sorted, and other values keep the user's order."""
    values = _distinct(values)
    return [*(value for value in values if not numbers_among([value])), *numbers_among(values)]


def _distinct(values: Sequence[Any]) -> list[Any]:
    return list({spelled(value): value for value in values}.values())
