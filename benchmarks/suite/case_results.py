"""What a case's command measured, in one shape for every command, and the export of it."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from timetrial.benchmarks import result_files
from timetrial.benchmarks.suite.case import Case
from timetrial.common import strict_json, trial_folders
from timetrial.common.errors import unknown
from timetrial.common.storage import Folder
from timetrial.runners.records import documents

EXPORT = "metrics.jsonl"
EXPORT_FORMAT_VERSION = 1
Result = dict[str, Any]

_TRIAL_METRICS = (
    *("time_to_target_sec", "steps_to_target", "tokens_to_target", "steps", "tokens_per_sec"),
    *("first_step_sec", "wall_time_sec", "peak_memory_bytes"),
)
_VERSIONS = ("torch", "jax", "libtpu")
_BOUNDS = {"at_least": (operator.ge, "under"), "at_most": (operator.le, "over")}


def collect(case: Case, folder: Folder) -> list[Result]:
    """One for each trial or record in the case's folder."""
    if case.command == "run":
        return [
            _of_trial(trial.folder.path.removeprefix(f"{folder.path}/"), result)
            for trial in trial_folders.under(folder, trial_folders.EXPERIMENT_LEVELS)
            if trial.number is not None and (result := documents.read_result(trial.folder))
        ]
    # bench --other_python writes one folder for each side.
    places = {"": folder} | {f"{name}/": folder / name for name in folder.names()}
    return [
        _of_record(prefix, name, record)
        for prefix, place in places.items()
        for name, record in result_files.read_all(place).items()
    ]


def problem(case: Case, results: list[Result]) -> str | None:
    """What is wrong with the results of a command that exited with 0."""
    measured = [result for result in results if result["metrics"]]
    if not measured:
        return "it left no result"
    platform = "gpu" if case.gpus else "tpu" if case.tpus else None
    for result in measured:
        if platform and result["platform"] != platform:
            return f"it ran on a {result['platform']}, though this machine has a {platform}"
        for key, (holds, side) in _BOUNDS.items():
            for name, bound in getattr(case, key).items():
                if name not in result["metrics"]:
                    return f"`{key}` has an {unknown('metric', name, result['metrics'])}"
                if (value := result["metrics"][name]) is None:
                    return f"{name} has no value in {result['path']}"
                if not holds(value, bound):
                    return f"{name} is {value:g}, {side} {bound:g}, in {result['path']}"
    return None


def export(case_records: Iterable[Mapping[str, Any]]) -> bytes:
    """A line for each result, or one for a case that has none."""
    lines = []
    for record in case_records:
        shared = {"format_version": EXPORT_FORMAT_VERSION, "created": record["created"]}
        for result in record["results"] or [{"metrics": {}, "dimensions": {}}]:
            # What was measured is truer than what the matrix asked for, such as a list.
            dimensions = shared | record["dimensions"] | result["dimensions"]
            line = {"metrics": record["metrics"] | result["metrics"], "dimensions": dimensions}
            lines.append(strict_json.dumps(line, indent=None))
    return "".join(lines).encode()


def _of_trial(path: str, result: dict[str, Any]) -> Result:
    block = result["provenance"]
    dimensions = {
        "workload": block["workload"]["name"],
        "framework": block["framework"],
        "precision": block["precision"]["mode"],
        "batch_size": block["execution"]["batch_size"],
        "devices": block["devices"]["count"],
        "device_kind": block["devices"]["kind"],
        "study": block["seed"]["study"],
        "trial": block["seed"]["trial"],
        "non_standard": bool(result["non_standard"]),
    }
    metrics = {name: result[name] for name in _TRIAL_METRICS}
    metrics["reached_target"] = int(result["status"] == "reached")
    return _result(path, result["status"], dimensions, metrics, block)


def _of_record(prefix: str, name: str, record: dict[str, Any]) -> Result:
    dimensions = record["dimensions"] | ({"side": prefix.rstrip("/")} if prefix else {})
    path, status = f"{prefix}{name}{result_files.SUFFIX}", record.get("status", "ok")
    return _result(path, status, dimensions, record["metrics"], record["provenance"])


def _result(
    path: str,
    status: str,
    dimensions: dict[str, Any],
    metrics: dict[str, Any],
    provenance: dict[str, Any],
) -> Result:
    versions = {f"{name}_version": provenance["packages"].get(name) for name in _VERSIONS}
    commit = provenance["git"]["commit"]
    return {
        "path": path,
        "platform": (provenance.get("devices") or {}).get("platform"),
        "dimensions": dimensions | {"result_status": status, "commit": commit} | versions,
        # The figures of an invalid or cut-off measurement stay off the dashboard.
        "metrics": {} if status in ("failed", "interrupted") else metrics,
    }
