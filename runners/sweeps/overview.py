"""The table that ends a command with several workloads: a row for each, and each experiment."""

import collections
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from timetrial.common import tables
from timetrial.runners.base.job import Job
from timetrial.runners.records import documents
from timetrial.runners.sweeps import ranking
from timetrial.runners.sweeps.request import Request


def table(
    requests: Sequence[Request],
    jobs: Mapping[tuple[str | None, str], list[Job]],
    failed: Collection[str],
) -> str:
    """`jobs` are by experiment and workload, and `failed` has the paths of their folders."""
    several = len({request.options.experiment_name for request in requests}) > 1
    rows = []
    for request in requests:
        name, definition = request.options.experiment_name, request.definition
        target = "" if definition.target is None else f"{definition.target:g}"
        rows.append(
            {"workload": definition.name, "experiment": str(name) if several else ""}
            | {"metric": definition.metric.name, "status": "no data", "target": target}
            | _outcome(jobs[name, definition.name], failed)
        )
    return tables.columns(rows, left=3 + several)


def _outcome(jobs: list[Job], failed: Collection[str]) -> dict[str, str]:
    """The median of each study's best point, itself a median over seeds. A miss is the worst."""
    if not jobs:
        return {}
    metric = jobs[0].definition.metric
    # A trial that was refused has left its folder as it was, perhaps with an earlier result.
    results: list[dict[str, Any]] = [
        {"status": "failed"} if j.folder.path in failed else documents.result_or_failure(j.folder)
        for j in jobs
    ]

    def median(values: list[float | None], form: str, sign: int = 1) -> str:
        replicates, bests = collections.defaultdict(list), dict[int, float]()
        for job, value in zip(jobs, values, strict=True):
            own = math.inf if value is None else sign * value
            replicates[job.study, ranking.point_key(job)].append(own)
        for (study, _), found in replicates.items():
            bests[study] = min(bests.get(study, math.inf), statistics.median(found))
        middle = statistics.median(bests.values())
        return format(sign * middle, form) if math.isfinite(middle) else ""

    statuses = [str(result["status"]) for result in results]
    counted = (f"{statuses.count(each)} {each}" for each in dict.fromkeys(statuses))
    bests = [(result.get("best") or {}).get(metric.column) for result in results]
    return {
        "status": ", ".join(counted) if len(jobs) > 1 else statuses[0],
        "best": median(bests, ".4g", -1 if metric.higher_is_better else 1),
        "steps": median([result.get("steps_to_target") for result in results], ",.0f"),
        "seconds": median([result.get("time_to_target_sec") for result in results], ",.1f"),
    }
