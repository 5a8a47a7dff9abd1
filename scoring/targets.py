"""Validation targets, and AlgoPerf's `workload_targets.json`."""

import dataclasses
import math
import posixpath
from typing import Any

from timetrial.common.errors import UsageError, unknown
from timetrial.common.storage import Folder
from timetrial.scoring import files

_LOWER_IS_BETTER = ("loss", "ppl", "wer", "ce_loss", "ctc_loss", "l1_loss", "error_rate")
_HIGHER_IS_BETTER = ("accuracy", "ssim", "bleu", "mean_average_precision")
_KEYS = ("workloads", "base_workloads", "held_out_workloads", "benchmark_version")


@dataclasses.dataclass(frozen=True)
class Target:
    metric: str
    value: float

    def __str__(self) -> str:
        return f"{self.metric} {'<=' if self.lower_is_better else '>='} {self.value:.15g}"

    @property
    def lower_is_better(self) -> bool:
        return self.metric in _LOWER_IS_BETTER

    def shortfall(self, value: float) -> float:
        """How far `value` is from meeting the target: zero or less once it does."""
        if not math.isfinite(value):
            return math.inf
        return value - self.value if self.lower_is_better else self.value - value


@dataclasses.dataclass(frozen=True)
class TargetsFile:
    """`base_workloads` are those that a score counts. None stands for all that were run."""

    targets: dict[str, Target] = dataclasses.field(default_factory=dict)
    base_workloads: tuple[str, ...] | None = None


def read_targets(location: str) -> TargetsFile:
    parent, name = posixpath.split(location)
    content = files.read_json_object(Folder.at(parent or "."), name)
    for key in content:
        if key not in _KEYS and not key.startswith(("_", "$")):
            raise UsageError(f"{location}: {unknown('key', key, _KEYS)}")
    workloads = content.get("workloads")
    if not isinstance(workloads, dict) or not workloads:
        raise UsageError(f"{location}: 'workloads' must map each workload's name to its target.")
    if content.get("held_out_workloads"):
        raise UsageError(
            f"{location} has held-out workloads. Only AlgoPerf 1.0's rules, which have none, "
            "are supported."
        )
    targets = {key: _target(f"{location}: {key!r}", value) for key, value in workloads.items()}
    return TargetsFile(targets, _base_workloads(location, content.get("base_workloads"), targets))


def _target(where: str, fields: Any) -> Target:
    if not isinstance(fields, dict) or not isinstance(fields.get("target_metric_name"), str):
        raise UsageError(f"{where} needs a 'target_metric_name' and a 'validation_target_value'.")
    metric = fields["target_metric_name"].strip().lower()
    if metric not in (known := _LOWER_IS_BETTER + _HIGHER_IS_BETTER):
        raise UsageError(f"{where}: {unknown('metric', metric, known)}")
    value = fields.get("validation_target_value")
    if not files.is_number(value):
        raise UsageError(f"{where}: 'validation_target_value' must be a number, not {value!r}.")
    return Target(metric, float(fields["validation_target_value"]))


def _base_workloads(
    location: str, names: Any, targets: dict[str, Target]
) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not isinstance(names, list) or not names:
        raise UsageError(f"{location}: 'base_workloads' must be a list of names, or be left out.")
    for name in names:
        if not isinstance(name, str) or name not in targets:
            raise UsageError(f"{location}: {unknown('base workload', name, targets)}")
    return tuple(dict.fromkeys(names))
