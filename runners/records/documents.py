"""A trial's JSON files: what it was started with, and how it ended."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.common.metrics import MIXED_SECONDS, ONLY_SECONDS
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import META_DATA, RESULT, numbered
from timetrial.runners.base.options import Options
from timetrial.runners.base.progress import Progress
from timetrial.runners.records.ownership import Claim
from timetrial.workloads import spec
from timetrial.workloads.task import Task

FORMAT_VERSION = 1

_WORKLOAD_PROPERTIES = (
    *("target_metric_name", "validation_target_value", "test_target_value", "step_hint"),
    *("max_allowed_runtime_sec", "eval_period_time_sec", "eval_batch_size", "num_train_examples"),
    *("num_validation_examples", "num_eval_train_examples", "num_test_examples"),
)


def write_start(claim: Claim, options: Options, provenance: dict[str, Any]) -> None:
    claim.folder.remove(RESULT)
    flags = dataclasses.asdict(options) | {"rng_seed": provenance["seed"]["rng_seed"]}
    claim.folder.write_json(f"flags_{claim.attempt}.json", flags)
    # AlgoPerf's readers take every key of this file for a hyperparameter, so it has no version.
    claim.folder.write_json("hparams.json", provenance["hyperparameters"] or {})


def meta_data(
    workload: spec.Workload, provenance: dict[str, Any], non_standard: list[str]
) -> dict[str, Any]:
    return {f"workload.{name}": getattr(workload, name) for name in _WORKLOAD_PROPERTIES} | {
        "workload.loss_type": workload.loss_type.name,
        "rng_seed": provenance["seed"]["rng_seed"],
        "format_version": FORMAT_VERSION,
        "non_standard": non_standard,
        "provenance": provenance,
    }


def result_or_failure(folder: Folder) -> dict[str, Any]:
    """A process that was killed has left none."""
    return read_result(folder) or {"status": "failed", "error": None}


def calls(result: dict[str, Any]) -> int:
    """Of the plug-in's step, as `--max_global_steps` counts. Earlier results' `steps` are those."""
    return result.get("global_step", result["steps"])


def shares_seconds(result: dict[str, Any]) -> bool:
    return any(reason.startswith(ONLY_SECONDS) for reason in result.get("non_standard", ()))


def hardware_of(results: Iterable[dict[str, Any]]) -> list[str]:
    devices = (result["provenance"]["devices"] for result in results if "provenance" in result)
    return sorted({f"{each['count']} x {each['kind']}" for each in devices})


def check_same_hardware(results: Collection[dict[str, Any]], what: str) -> None:
    for reason in (reason for result in results for reason in result.get("non_standard", ())):
        if reason.startswith(MIXED_SECONDS):
            raise UsageError(
                f"the seconds of {what} don't compare. In one of them, {reason}.\n"
                "Remove that trial, so that it runs again on one number of devices."
            )
    if len(kinds := hardware_of(results)) > 1:
        raise UsageError(
            f"{what} ran on different hardware, so their seconds don't compare: {'; '.join(kinds)}."
            "\nRemove the trials of one kind. On a cluster, choose one with --slurm_partition or "
            "--slurm_options=--constraint=NAME."
        )


def read_provenance(trial: Folder, attempt: int | None = None) -> dict[str, Any] | None:
    """That attempt's provenance, or that of the latest attempt that got as far as writing one."""
    found = reversed(numbered(trial.names(), META_DATA))
    for _, name in sorted(found, key=lambda each: each[0] != attempt):
        if meta_data := _read(trial, name):
            return meta_data["provenance"]
    return None


def read_result(trial: Folder) -> dict[str, Any] | None:
    return _read(trial, RESULT)


def _read(trial: Folder, name: str) -> dict[str, Any] | None:
    try:
        document = trial.read_json(name)
    except (FileNotFoundError, ValueError):  # On a mount, a kill can leave part of a file.
        return None
    if not isinstance(document, dict) or "format_version" not in document:
        raise UsageError(f"{trial}/{name} was not written by timetrial.")
    if document["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{trial}/{name} was written by a newer timetrial. Upgrade it.")
    return document


def result(
    status: str,
    progress: Progress,
    buckets: dict[str, float],
    tokens_per_batch: int,
    task: Task,
) -> dict[str, Any]:
    metric, evals = task.metric, progress.evals
    misses = [
        *itertools.takewhile(lambda r: not metric.meets(r[metric.column], task.target), evals)
    ]
    # An eval that diverged is no hit, whatever its metric says.
    sound = evals[:-1] if progress.diverged else evals
    hit = sound[len(misses)] if len(misses) < len(sound) else {}
    tokens = progress.batches_drawn * tokens_per_batch
    return {
        "format_version": FORMAT_VERSION,
        "kind": "trial",
        "status": status,
        "time_to_target_sec": hit.get("score"),
        "steps_to_target": max(hit["global_step"], hit["tokens"] // tokens_per_batch)
        if hit
        else None,
        "tokens_to_target": hit.get("tokens"),
        "last_miss_sec": misses[-1]["score"] if misses else None,
        "final": evals[-1] if evals else None,
        "best": min(sound, key=lambda row: metric.shortfall(row[metric.column], 0), default=None),
        "steps": progress.steps_spent,
        "global_step": progress.step,
        "skipped_steps": progress.skipped_steps,
        "tokens": tokens,
        "completed_by_plugin": progress.complete,
        "stopped_by_caller": progress.stopped_by_caller,
        "first_step_sec": progress.first_step_sec,
        "tokens_per_sec": tokens / buckets["training"] if buckets["training"] else None,
        "wall_time_sec": sum(buckets.values()),
        "time_buckets_sec": buckets,
        "data_wait_sec": progress.data_wait_sec,
        "data_stall_sec": progress.data_stall_sec,
        "checkpoint_stall_sec": buckets["checkpoint"],
        "non_standard": progress.non_standard,
    }
