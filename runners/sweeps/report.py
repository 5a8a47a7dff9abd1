"""What a sweep prints: its disk use, its points in order, and a table of its workloads."""

import collections
import contextlib
import dataclasses
import json
import math
import shutil
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from timetrial.common import strict_json, tables
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.base.job import Job
from timetrial.runners.records import documents, ownership
from timetrial.runners.sweeps import entries, search_space
from timetrial.runners.sweeps.request import Request
from timetrial.runners.sweeps.search_space import NOTE, Point, SearchSpace

_MOST_ROWS = 20


@dataclasses.dataclass(frozen=True)
class _Standing:
    """The medians of a point's trials. What is missing counts as the worst."""

    point: Point
    trials: list[Job]
    statuses: list[str]
    seconds: float
    tokens: float
    #: How far the final and the best metric are below perfect: lower is better.
    final: float
    best: float


def rank_points(jobs: Sequence[Job], space: SearchSpace | None, file_name: str) -> None:
    """Prints the points of one plug-in, mode and workload in order, and writes the best one."""
    by_point = collections.defaultdict(list)
    for job in jobs:
        by_point[_point_key(job)].append(job)
    if space is None or len(by_point) < 2:
        return
    first, task = jobs[0], jobs[0].task
    unit, metric = task.family.unit, task.metric
    has_budget = bool(task.budget_steps or task.budget_tokens)
    keys: tuple[str, ...]
    if has_budget or task.target is None:
        keys, criterion = ("final",), f"final validation {metric.name}"
    elif first.options.parallel_trials > 1 or not _seconds_compare(jobs):
        keys, criterion = ("tokens", "best"), f"{unit} to the target"
    else:
        keys, criterion = ("seconds", "best"), "time to the target"
    standings = sorted(
        map(_standing, by_point.values()), key=lambda s: [getattr(s, k) for k in keys]
    )
    points = [each.point for each in standings]
    names = dict.fromkeys(name for point in points for name in point)
    varying = [name for name in names if len({repr(p.get(name, ...)) for p in points}) > 1]
    sign = -1 if metric.higher_is_better else 1
    rows = [
        {
            "rank": str(rank),
            "trial": ", ".join(dict.fromkeys(str(job.trial) for job in each.trials)),
            "study": ", ".join(str(job.study) for job in each.trials if job.options.num_studies),
            **{f"{name} ": _as_text(each.point.get(name, ...)) for name in varying},
            "seconds": _number(each.seconds, ",.2f"),
            unit: _number(each.tokens, ",.0f"),
            f"final {metric.name}": _number(sign * each.final, ".5g"),
            "status": ", ".join(dict.fromkeys(each.statuses)),
        }
        for rank, each in enumerate(standings[:_MOST_ROWS], 1)
    ]
    experiment = entries.experiment_of(first)
    console.say(f"\n{experiment} on {task.name}, by {criterion}:\n{tables.columns(rows, 0)}")
    if len(standings) > _MOST_ROWS:
        console.say(f"and {len(standings) - _MOST_ROWS:,} more.")

    best, options = standings[0], first.options
    if not math.isfinite(getattr(best, keys[-1])):
        console.warn("no point has a result, so none is the best.")
        return
    if options.hparam_start_index is None and options.hparam_end_index is None:
        folder = Folder.at(options.experiment_dir) / experiment
        seeds = [*dict.fromkeys((*space.chosen_by, first.rng_seed))]
        note = {"workload": first.workload_folder.name, "rng_seeds": seeds}
        with ownership.storage_errors(f"can't write to {folder}"):
            folder.write_json(file_name, [best.point | {NOTE: note}])
        console.say(f"To run the best point again: --tuning_search_space={folder / file_name}")
    for problem in _edges(best.point, points, space, varying):
        console.warn(f"the best {problem}, so a better one may lie beyond. Widen the search.")


def _seconds_compare(jobs: Sequence[Job]) -> bool:
    results = [documents.result_or_failure(job.folder) for job in jobs]
    return len(documents.hardware_of(results)) < 2 and not any(
        map(documents.shares_seconds, results)
    )


def _point_key(job: Job) -> str:
    """Trials that have the same are replicates."""
    return strict_json.digest(job.point)


def _standing(jobs: list[Job]) -> _Standing:
    results = [documents.result_or_failure(job.folder) for job in jobs]
    metric = jobs[0].task.metric

    def median(values: Iterator[float | None]) -> float:
        return statistics.median(math.inf if value is None else value for value in values)

    def shortfall(result: dict[str, Any], which: str) -> float | None:
        value = (result.get(which) or {}).get(metric.column)
        is_sound = result["status"] not in ("failed", "interrupted", "diverged")
        return metric.shortfall(value, 0) if is_sound and value is not None else None

    return _Standing(
        jobs[0].point or {},
        jobs,
        [result["status"] for result in results],
        *(
            median(r.get(key) for r in results)
            for key in ("time_to_target_sec", "tokens_to_target")
        ),
        *(median(shortfall(result, which) for result in results) for which in ("final", "best")),
    )


def _edges(best: Point, points: list[Point], space: SearchSpace, names: list[str]) -> Iterator[str]:
    for name in names:
        spec = (space.dimensions or {}).get(name, {})
        tried = spec.get("feasible_points") or [point.get(name) for point in points]
        if end := search_space.edge(best.get(name), spec if "min" in spec else tried):
            numbers = search_space.numbers_among(tried)
            low, high = spec.get("min", numbers[0]), spec.get("max", numbers[-1])
            yield f"{name}, {_as_text(best[name])}, is at the {end} edge of {low:g} to {high:g}"


def _as_text(value: Any) -> str:
    if value is ...:
        return "default"
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value)


def _number(value: float, form: str) -> str:
    return format(value, form) if math.isfinite(value) else ""


def workload_table(
    requests: Sequence[Request],
    jobs: Mapping[tuple[str | None, str], list[Job]],
    failed: Collection[str],
) -> str:
    """`jobs` are by experiment and workload, and `failed` has the paths of their folders."""
    several = len({request.options.experiment_name for request in requests}) > 1
    rows = []
    for request in requests:
        name, task = request.options.experiment_name, request.task
        target = "" if task.target is None else f"{task.target:g}"
        rows.append(
            {"workload": task.name, "experiment": str(name) if several else ""}
            | {"metric": task.metric.name, "status": "no data", "target": target}
            | _outcome(jobs[name, task.name], failed)
        )
    return tables.columns(rows, left=3 + several)


def _outcome(jobs: list[Job], failed: Collection[str]) -> dict[str, str]:
    """The median of each study's best point, itself a median over seeds. A miss is the worst."""
    if not jobs:
        return {}
    metric = jobs[0].task.metric
    # A trial that was refused has left its folder as it was, perhaps with an earlier result.
    results: list[dict[str, Any]] = [
        {"status": "failed"} if j.folder.path in failed else documents.result_or_failure(j.folder)
        for j in jobs
    ]

    def median(values: list[float | None], form: str, sign: int = 1) -> str:
        replicates, bests = collections.defaultdict(list), dict[int, float]()
        for job, value in zip(jobs, values, strict=True):
            own = math.inf if value is None else sign * value
            replicates[job.study, _point_key(job)].append(own)
        for (study, _), found in replicates.items():
            bests[study] = min(bests.get(study, math.inf), statistics.median(found))
        return _number(sign * statistics.median(bests.values()), form)

    statuses = [str(result["status"]) for result in results]
    counted = (f"{statuses.count(each)} {each}" for each in dict.fromkeys(statuses))
    bests = [(result.get("best") or {}).get(metric.column) for result in results]
    return {
        "status": ", ".join(counted) if len(jobs) > 1 else statuses[0],
        "best": median(bests, ".4g", -1 if metric.higher_is_better else 1),
        "steps": median([result.get("steps_to_target") for result in results], ",.0f"),
        "seconds": median([result.get("time_to_target_sec") for result in results], ",.1f"),
    }


def forecast_disk_use(done: Job, left: int) -> None:
    folder, options = done.folder, done.options
    with contextlib.suppress(Exception):  # A forecast must not end the sweep.
        sizes = folder.fs.du(folder.path, total=False)
        each = sum(sizes.values())
        message = (
            f"At this trial's size, the {left + 1:,} trials will take {_size(each * (left + 1))} "
            f"of disk, in {len(sizes) * (left + 1):,} files."
        )
        if options.save_checkpoints and options.save_intermediate_checkpoints:
            message += " --nosave_intermediate_checkpoints keeps only each trial's last checkpoint."
        console.say(message)
        if folder.is_disk and each * left > (free := shutil.disk_usage(folder.path).free):
            console.warn(f"that is more than the {_size(free)} that are free.")


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
