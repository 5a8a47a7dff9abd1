"""Search spaces: reading one, and the points that it gives a study."""

import dataclasses
import itertools
import json
import keyword
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from timetrial.common import strict_json
from timetrial.common.errors import UsageError, unknown
from timetrial.runners.base import console
from timetrial.workloads import execution

Point = dict[str, Any]

MAX_FILE_MIB = 64
MAX_DEPTH = 8
MAX_GRID_POINTS = 100_000

#: The key under which a sweep's best point says what chose it. No hyperparameter has its form.
NOTE = "_chosen_by"

#: The share of a range, at each end and on its own scale, that counts as its edge.
_EDGE = 0.1
_RANGE_KEYS = ("min", "max", "scaling")
_LIST_KEYS = ("feasible_points", "grid")
_SCALINGS = ("log", "linear")
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """Either `listed` points, or `dimensions` to sample and the `constants` beside them."""

    listed: list[Point] | None = None
    dimensions: dict[str, dict[str, Any]] | None = None
    constants: Point = dataclasses.field(default_factory=dict)
    is_grid: bool = False
    #: The `--rng_seed` of each sweep that led to its points.
    chosen_by: tuple[int, ...] = ()

    def points(self, count: int, seed: int) -> list[Point]:
        """The first `count` points. Point k doesn't depend on `count` or on the file's order."""
        if self.listed is not None:
            return self.listed[:count]
        from scipy.stats import qmc  # Slow to import.

        dimensions = sorted((self.dimensions or {}).items())
        rows = (
            qmc.Halton(len(dimensions), rng=seed).random(count).tolist()
            if dimensions
            else [[]] * count
        )
        return [
            {name: _sample(spec, u) for (name, spec), u in zip(dimensions, row, strict=True)}
            | self.constants
            for row in rows
        ]


def edge(value: Any, axis: dict[str, Any] | list[Any]) -> str | None:
    """`lower` or `upper`, if `value` is at that end of a range or of a list's numbers."""
    if isinstance(axis, dict):
        scale = math.log if axis["scaling"] == "log" else float
        low, high = scale(axis["min"]), scale(axis["max"])
        place = (scale(value) - low) / (high - low) if high > low else 0.5
        is_low, is_high = place <= _EDGE and axis["min"] != 0, place >= 1 - _EDGE
    elif len(set(numbers := numbers_among(axis))) > 1 and numbers_among([value]):
        # Few settings have a meaning below zero.
        is_low, is_high = value == numbers[0] != 0, value == numbers[-1]
    else:
        return None
    return "lower" if is_low else "upper" if is_high else None


def numbers_among(values: Iterable[Any]) -> list[Any]:
    """In ascending order."""
    return sorted(value for value in values if type(value) in (int, float))


def read(
    location: str | None, fixed: Point | None = None, grid: Point | None = None
) -> SearchSpace:
    """`fixed` values and the axes of a `grid` take the place of what the file has for them."""
    fixed = dict(fixed or {})
    chosen_by = _take_seeds(fixed)
    for name, values in (grid or {}).items():
        if name in fixed:
            raise UsageError(f"{name!r} is in both --hparams and --grid. Keep one.")
        if not isinstance(values, list):
            raise UsageError(f"--grid needs a list for each name, as in {name}=[0.1,0.2].")
    for name, value in fixed.items():
        _check_value(repr(_name(name)), value)
    axes = {name: {"grid": values} for name, values in (grid or {}).items()}
    if location is None:
        space = checked(axes | fixed) if axes else SearchSpace(listed=[fixed])
        return dataclasses.replace(space, chosen_by=chosen_by)
    path = Path(location).expanduser()
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_MIB * 2**20 + 1)
        if len(content) > MAX_FILE_MIB * 2**20:
            raise UsageError(f"it is over the limit of {MAX_FILE_MIB} MiB.")
        given = json.loads(content, object_pairs_hook=strict_json.without_repeats)
        for point in given if isinstance(given, list) else [given]:
            chosen_by += _take_seeds(point)
        if isinstance(given, list) and axes:
            if len(given) != 1 or not isinstance(given[0], dict):
                raise UsageError("--grid goes around one point, and this lists several.")
            (given,) = given
        if isinstance(given, dict) and given:
            given |= axes | fixed
        space = checked(given)
    except strict_json.RepeatedKey as error:
        raise UsageError(f"{path}: {error}.") from None
    except OSError as error:
        raise UsageError(f"can't read the search space {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    listed = space.listed and [point | fixed for point in space.listed]
    return dataclasses.replace(space, listed=listed, chosen_by=chosen_by)


def _take_seeds(point: Any) -> tuple[int, ...]:
    """Takes the note out of a point."""
    match isinstance(point, dict) and point.get(NOTE):
        case {"rng_seeds": [*found]} if all(type(each) is int for each in found):
            del point[NOTE]
            return tuple(found)
    return ()


def _sample(spec: dict[str, Any], u: float) -> Any:
    if "feasible_points" in spec:
        return spec["feasible_points"][int(u * len(spec["feasible_points"]))]
    low, high = spec["min"], spec["max"]
    if spec["scaling"] == "log":
        value = math.exp(math.log(low) + u * (math.log(high) - math.log(low)))
    else:
        value = low + u * (high - low)
    return float(min(max(value, low), high))


def checked(space: Any) -> SearchSpace:
    """The search space that a file's content describes."""
    if not space or not isinstance(space, list | dict):
        raise UsageError("a search space is a list of points or an object of ranges, not empty.")
    if isinstance(space, dict):
        constants = {_name(k): v for k, v in space.items() if not isinstance(v, dict)}
        for name, value in constants.items():
            _check_value(repr(name), value)
        dimensions = {_name(k): _dimension(k, v) for k, v in space.items() if k not in constants}
        if any("grid" in spec for spec in dimensions.values()):
            return _grid(dimensions, constants)
        return SearchSpace(dimensions=dimensions, constants=constants)
    for number, point in enumerate(space, 1):
        if not isinstance(point, dict):
            raise UsageError(f"point {number} must be an object of names and values.")
        for name, value in point.items():
            _check_value(f"{_name(name)!r} of point {number}", value)
    return SearchSpace(listed=space)


def _grid(dimensions: dict[str, dict[str, Any]], constants: Point) -> SearchSpace:
    """Every combination. The last name changes fastest."""
    axes: dict[str, Any] = {
        name: spec.get("grid", spec.get("feasible_points")) for name, spec in dimensions.items()
    }
    for name in (name for name, values in axes.items() if values is None):
        raise UsageError(f"{name!r} is a range, which can't be in a grid. Fix it or list it.")
    if (count := math.prod(map(len, axes.values()))) > MAX_GRID_POINTS:
        raise UsageError(f"the grid has {count:,} points, over the limit of {MAX_GRID_POINTS:,}.")
    points = (dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values()))
    return SearchSpace(listed=[point | constants for point in points], is_grid=True)


def _name(name: str) -> str:
    execution.check_is_no_format(name)
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise UsageError(
            f"{name!r} can't name a hyperparameter. Use a Python identifier that is not a "
            "keyword and doesn't start with an underscore."
        )
    return name


def _check_value(what: str, value: Any, depth: int = 0) -> None:
    if isinstance(value, list):
        if depth == MAX_DEPTH:
            raise UsageError(f"{what} has lists more than {MAX_DEPTH} deep.")
        for item in value:
            _check_value(what, item, depth + 1)
    elif not isinstance(value, str | bool | None) and not _is_number(value):
        raise UsageError(
            f"{what} must be a finite number, a boolean, a string, null or a list of those, "
            f"not {value!r}."
        )
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        console.warn(f"{what} is in quotes, so the plug-in gets {value!r} as text, not a number.")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e308


def _dimension(name: str, given: dict[str, Any]) -> dict[str, Any]:
    spec = strict_json.without_repeats([(key.lower(), value) for key, value in given.items()])
    for key in spec.keys() - {*_RANGE_KEYS, *_LIST_KEYS}:
        raise UsageError(f"{name!r}: {unknown('key', key, (*_RANGE_KEYS, *_LIST_KEYS))}")
    if (key := next((key for key in _LIST_KEYS if key in spec), "")) == "":
        return _range(name, spec)
    if len(spec) > 1:
        other = "a grid" if spec.keys() == set(_LIST_KEYS) else "a range"
        raise UsageError(f"{name!r} has both {key} and {other}. Keep one.")
    if not isinstance(spec[key], list) or not spec[key]:
        raise UsageError(f"{key} of {name!r} must be a list with at least one value.")
    for value in spec[key]:
        _check_value(f"each of {key} of {name!r}", value)
    return spec


def _range(name: str, spec: dict[str, Any]) -> dict[str, Any]:
    for key in _RANGE_KEYS:
        if key not in spec:
            raise UsageError(f"{name!r} has no {key!r}. A range needs min, max and scaling.")
    low, high, scaling = spec["min"], spec["max"], str(spec["scaling"]).lower()
    if scaling not in _SCALINGS:
        raise UsageError(f"{name!r}: {unknown('scaling', spec['scaling'], _SCALINGS)}")
    if not (_is_number(low) and _is_number(high)):
        raise UsageError(f"min and max of {name!r} must be finite numbers: {low!r}, {high!r}.")
    if low > high:
        raise UsageError(f"min of {name!r} ({low}) is above its max ({high}).")
    if scaling == "log" and low <= 0:
        raise UsageError(f"{name!r} has log scaling, so its min must be above 0, not {low}.")
    return spec | {"scaling": scaling}
