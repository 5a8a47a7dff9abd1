"""Validation targets, and AlgoPerf's `workload_targets.json`."""

import dataclasses
import os
import posixpath
from collections.abc import Collection
from typing import Any

from timetrial.common.errors import UsageError, unknown
from timetrial.common.metrics import Metric
from timetrial.common.storage import Folder
from timetrial.scoring import files

# AlgoPerf's metrics, and whether higher is better. Its own file gives only their names.
_KNOWN = {
    **dict.fromkeys(("loss", "ppl", "wer", "ce_loss", "ctc_loss", "l1_loss", "error_rate"), False),
    **dict.fromkeys(("accuracy", "ssim", "bleu", "mean_average_precision"), True),
}
_KEYS = ("workloads", "base_workloads", "held_out_workloads", "benchmark_version")


@dataclasses.dataclass(frozen=True)
class Target:
    metric: Metric
    value: float

    def __str__(self) -> str:
        sign = ">=" if self.metric.higher_is_better else "<="
        return f"{self.metric.name} {sign} {self.value + 0.0:.15g}"  # The sum turns -0 into 0.

    def shortfall(self, value: float) -> float:
        return self.metric.shortfall(value, self.value)


@dataclasses.dataclass(frozen=True)
class GivenTarget:
    """A target as a file states it, perhaps without a direction. `where` is for messages."""

    where: str
    metric_name: str
    value: float
    higher_is_better: bool | None = None

    def resolve(self, recorded: Collection[Metric]) -> Target:
        """The direction is that of the `recorded` metrics, else AlgoPerf's, else the file's."""
        name, names = self.metric_name, sorted({metric.name for metric in recorded})
        if name not in names and name.lower() in _KNOWN:
            name = name.lower()
        respelled = [other for other in names if other.lower() == name.lower()]
        if respelled and name not in names:
            raise UsageError(f"{self.where}: the records spell {name!r} as {respelled[0]!r}.")
        directions = {metric.higher_is_better for metric in recorded if metric.name == name}
        if len(directions) > 1:
            raise UsageError(
                f"{self.where}: the records disagree on whether a higher {name} is better. "
                "Score those runs apart."
            )
        higher = next(iter(directions), _KNOWN.get(name, self.higher_is_better))
        if higher is None:
            raise UsageError(
                f"{self.where}: {unknown('metric', name, dict.fromkeys([*names, *_KNOWN]))}\n"
                "For a metric of your own, add 'higher_is_better': true or false."
            )
        if self.higher_is_better not in (None, higher):
            raise UsageError(
                f"{self.where}: 'higher_is_better' contradicts "
                f"{'the records' if directions else 'AlgoPerf'}, where a "
                f"{'higher' if higher else 'lower'} {name} is better."
            )
        return Target(Metric(name, higher), self.value)


@dataclasses.dataclass(frozen=True)
class TargetsFile:
    """`base_workloads` are those that a score counts. None stands for all that were run."""

    targets: dict[str, GivenTarget] = dataclasses.field(default_factory=dict)
    base_workloads: tuple[str, ...] | None = None


def read_targets(location: str | os.PathLike[str] | None) -> TargetsFile:
    if location is None:
        return TargetsFile()
    location = os.fspath(location)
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


def _target(where: str, fields: Any) -> GivenTarget:
    if not isinstance(fields, dict) or not isinstance(fields.get("target_metric_name"), str):
        raise UsageError(f"{where} needs a 'target_metric_name' and a 'validation_target_value'.")
    name = fields["target_metric_name"].strip()
    if not name.isidentifier():
        raise UsageError(f"{where}: 'target_metric_name' is a word like 'accuracy', not {name!r}.")
    value = fields.get("validation_target_value")
    if not files.is_number(value):
        raise UsageError(f"{where}: 'validation_target_value' must be a number, not {value!r}.")
    higher = fields.get("higher_is_better")
    if not isinstance(higher, bool | None):
        raise UsageError(f"{where}: 'higher_is_better' must be true or false, not {higher!r}.")
    return GivenTarget(where, name, float(fields["validation_target_value"]), higher)


def _base_workloads(
    location: str, names: Any, targets: dict[str, GivenTarget]
) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not isinstance(names, list) or not names:
        raise UsageError(f"{location}: 'base_workloads' must be a list of names, or be left out.")
    for name in names:
        if not isinstance(name, str) or name not in targets:
            raise UsageError(f"{location}: {unknown('base workload', name, targets)}")
    return tuple(dict.fromkeys(names))
