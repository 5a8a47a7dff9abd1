"""Whether a command may continue the trial that a folder holds."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from timetrial.common import strict_json
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.checkpoints import store
from timetrial.runners.records import documents, ownership
from timetrial.workloads.execution import OPTIMIZER_FORMATS
from timetrial.workloads.task import IMPLIED_BY_OLD_RECORDS

# What makes two attempts one experiment, by its path in the provenance.
_IDENTITY = {
    "framework": "framework",
    "precision": "precision.mode",
    "batch size": "execution.batch_size",
    "workload": "workload",
    "data": "data.fingerprint",
    "rules": "rules",
    "seed": "seed",
    "hyperparameters": "hyperparameters",
    "execution": "execution",
    "platform": "devices.platform",
}
# The same, but compared only if both have them. Earlier releases had neither.
_IDENTITY_IF_KNOWN = {"data's checksum": "data.checksum", "model's structure": "model_structure"}
# Moving them doesn't change them, and their digests are compared.
_MAY_CHANGE = ("workload (data.dir)", "workload (file.path)", "execution (parallel_trials)")
# What a record that lacks the key means.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "rules": {"budget_steps": None, "budget_tokens": None},
    "execution": {"nudged": False, **dict.fromkeys(OPTIMIZER_FORMATS, "fp32")},
}
# A setting that only one of two releases records is no difference, but these must match in full.
_WHOLE = ("workload", "hyperparameters")
# These don't stop a trial from continuing, but its time then mixes two conditions.
_CONDITIONS = {
    "plug-in": "submission.sha256",
    "plug-in's helper files": "submission.helpers",
    "number of threads": "devices.threads",
    "kind of device": "devices.kind",
    "package versions": "packages",
    "versions of the plug-in's libraries": "submission.packages",
    "versions of the workload's libraries": "workload_packages",
}
# These grow as a trial imports more, so only what two attempts have both met is compared.
_GROWING = ("submission.helpers", "submission.packages", "workload_packages")


def finished_result(
    trial: Folder, provenance: dict[str, Any], max_steps: int | None, same_plugin: bool = False
) -> dict[str, Any] | None:
    """The result, if the trial needs no more work. Refuses to continue another experiment."""
    with ownership.storage_errors(f"can't read {trial}"):
        before, result = documents.read_provenance(trial), documents.read_result(trial)
        has_checkpoint = bool(store.committed(trial))
    if before is None:
        if has_checkpoint:
            raise UsageError(
                f"can't resume {trial}: it has no readable meta_data_<n>.json to say how it was "
                "started. Restore that file, or start again with --overwrite."
            )
        return None
    _check_same_trial(before, provenance, trial)
    changed = changes(conditions(before), conditions(provenance))
    if same_plugin and is_edited(changed):
        raise UsageError(
            f"{trial} is a run of another baseline, or of another version of it: "
            f"{before['submission']['path']}.\n"
            "Choose another --experiment_name, or add --overwrite."
        )
    for what in changed:
        console.warn(f"the {what} changed since {trial} was started.")
    # A run can write its result just as another takes over, whose log then replaces its own.
    if result is None or trial.has(f"meta_data_{result['preemption_count'] + 1}.json"):
        return None
    if is_finished(result, max_steps):
        return result
    if result["status"] == "stopped" and not has_checkpoint:
        raise UsageError(f"{trial} has no checkpoint to go on from. --overwrite starts again.")
    return None


def check_batch_divides(before: dict[str, Any], devices: int, trial: Folder) -> None:
    """A resumed trial keeps its batches, so the advice can't be another batch size."""
    size = before["execution"]["batch_size"]
    if size % devices:
        fewer = max(count for count in range(1, devices) if size % count == 0)
        raise UsageError(
            f"can't resume {trial} on {devices} devices: its batch of {size} doesn't divide among "
            f"them. Resume on a number that divides {size}, such as {fewer}."
        )


def conditions(provenance: dict[str, Any]) -> dict[str, Any]:
    """Without those that an earlier release didn't record."""
    found = {}
    for path in _CONDITIONS.values():
        with contextlib.suppress(KeyError):
            found[path] = _at(provenance, path)
    return found


def changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        what
        for what, path in _CONDITIONS.items()
        if path in before and any(_differences(before[path], now[path], path not in _GROWING))
    ]


def is_edited(changed: list[str]) -> bool:
    return any(what.startswith("plug-in") for what in changed)


def _check_same_trial(before: dict[str, Any], now: dict[str, Any], trial: Folder) -> None:
    now = json.loads(strict_json.dumps(now))
    before = before | {"workload": IMPLIED_BY_OLD_RECORDS | before["workload"]}
    before, now = (side | {k: _DEFAULTS[k] | side[k] for k in _DEFAULTS} for side in (before, now))
    identity = dict(_IDENTITY)
    for what, path in _IDENTITY_IF_KNOWN.items():
        with contextlib.suppress(KeyError):
            identity |= {what: path} if _at(before, path) and _at(now, path) else {}
    for what, path in identity.items():
        for key, old, new in _differences(_at(before, path), _at(now, path), what in _WHOLE):
            if (what, key) == ("workload", "file.sha256"):
                raise UsageError(
                    f"can't resume {trial}: its workload's file has been edited since. Go back to "
                    "the one in its source_<n> folder, or choose another --experiment_name."
                )
            if (label := f"{what} ({key})" if key else what) not in _MAY_CHANGE:
                raise UsageError(
                    f"can't resume {trial}: its {label} was {old!r} and is now {new!r}. "
                    "Use the same settings, or another --experiment_name."
                )


def is_finished(result: dict[str, Any], max_steps: int | None) -> bool:
    """A trial that only a lower --max_global_steps stopped can go on."""
    if result["status"] == "stopped":
        is_over = result["completed_by_plugin"] or result.get("stopped_by_caller", False)
        return is_over or documents.calls(result) >= (max_steps or float("inf"))
    return result["status"] in ("reached", "completed", "out_of_time", "diverged")


def _at(provenance: Any, path: str) -> Any:
    for key in path.split("."):
        provenance = provenance[key]
    return provenance


def _differences(
    old: Any, new: Any, every_key: bool, key: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in dict.fromkeys([*old, *new]):
            if every_key or (name in old and name in new):
                inner = f"{key}.{name}".lstrip(".")
                yield from _differences(old.get(name), new.get(name), every_key, inner)
    elif old != new:
        yield key, old, new
