"""Whether a command may continue the trial that a folder holds."""

import json
from collections.abc import Iterator
from typing import Any

from timetrial.common import strict_json
from timetrial.common.errors import UsageError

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
    "number of devices": "devices.count",
    "number of processes": "devices.processes",
    "platform": "devices.platform",
}
# Moving the data doesn't change it, and the fingerprint is compared.
_MAY_CHANGE = ("workload (data.dir)",)
# These don't stop a trial from continuing, but its time then mixes two conditions.
_CONDITIONS = {
    "plug-in": "submission.sha256",
    "kind of device": "devices.kind",
    "package versions": "packages",
}


def check_same_trial(before: dict[str, Any], now: dict[str, Any], folder: str) -> list[str]:
    """Refuses another experiment. Returns the changed conditions, which are only noted."""
    now = json.loads(strict_json.dumps(now))
    for what, path in _IDENTITY.items():
        for key, old, new in _differences(_at(before, path), _at(now, path)):
            if (label := f"{what} ({key})" if key else what) not in _MAY_CHANGE:
                raise UsageError(
                    f"can't resume {folder}: its {label} was {old!r} and is now {new!r}. "
                    "Use the same settings, or another --experiment_name."
                )
    return [what for what, path in _CONDITIONS.items() if _at(before, path) != _at(now, path)]


def is_finished(result: dict[str, Any], max_steps: int | None) -> bool:
    """A trial that only a lower --max_global_steps stopped can go on."""
    if result["status"] == "stopped":
        return result["completed_by_plugin"] or result["steps"] >= (max_steps or float("inf"))
    return result["status"] in ("reached", "out_of_time", "diverged")


def _at(provenance: Any, path: str) -> Any:
    for key in path.split("."):
        provenance = provenance[key]
    return provenance


def _differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in dict.fromkeys([*old, *new]):
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, old, new
