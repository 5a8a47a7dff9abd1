"""What one worker process is asked to measure, and how it is started and waited for."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from timetrial.benchmarks.bench import exit_status
from timetrial.common import processes
from timetrial.runners.base.options import Options
from timetrial.workloads.task import Task

_LONG_ENOUGH = 1000  # A step hint, where the workload leaves it to a budget.
_WORKER = "timetrial.benchmarks.bench.worker"
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")


@dataclasses.dataclass(frozen=True)
class Measurement:
    """It travels as JSON, since the worker may be in another Python environment."""

    contender: str
    task: Task
    #: The fields of `Options` that are set.
    flags: dict[str, Any]
    devices: int
    #: None stands for synthetic data.
    data_location: str | None
    #: None takes as many as fill a few seconds.
    steps: int | None
    evaluates: bool
    fingerprints: bool = False
    traces: bool = False

    def options(self, experiment_dir: str) -> Options:
        flags: dict[str, Any] = self.flags | {"save_checkpoints": False, "tuning_ruleset": "self"}
        return Options(self.contender, self.task.name, experiment_dir=experiment_dir, **flags)

    def dumps(self) -> str:
        hint = {"step_hint": self.task.step_hint or _LONG_ENOUGH}
        return json.dumps(vars(self) | {"task": self.task.record() | hint})

    @classmethod
    def loads(cls, text: str) -> "Measurement":
        fields = json.loads(text)
        return cls(**fields | {"task": Task.from_record(fields["task"])})


@dataclasses.dataclass(frozen=True)
class Outcome:
    #: ok, failed, out_of_memory or out_of_time.
    status: str
    reason: str | None
    #: What it had measured by then.
    sample: dict[str, Any] | None
    log: bytes
    trace: bytes | None


def run(
    python: str,
    measurement: Measurement,
    platform: str,
    folder: Path,
    cache: Path | None,
    limit_sec: float,
) -> Outcome:
    """`folder` is new scratch space. Without a `cache`, the user's own compile caches are used."""
    folder.mkdir()
    (folder / "measurement.json").write_text(measurement.dumps())
    command, log = [*_command(python, measurement), str(folder)], folder / "log"
    exit_code = processes.run(command, log, _environment(measurement, platform, cache), limit_sec)
    sample, trace = (_read(folder / name) for name in ("sample.json", "trace.json.gz"))
    status, reason = exit_status.diagnose(exit_code, folder, log)
    return Outcome(status, reason, json.loads(sample) if sample else None, log.read_bytes(), trace)


def _command(python: str, measurement: Measurement) -> list[str]:
    uses_torchrun = measurement.flags["framework"] == "pytorch" and measurement.devices > 1
    return processes.module_command(python, _WORKER, measurement.devices if uses_torchrun else 0)


def _environment(measurement: Measurement, platform: str, cache: Path | None) -> dict[str, str]:
    variables = {"HF_HUB_OFFLINE": "1", **os.environ}
    if cache is not None:
        variables |= {name: str(cache / name.lower()) for name in _CACHE_VARIABLES}
    if platform == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(
            map(str, range(measurement.devices))
        )
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[: measurement.devices])
    elif platform == "cpu":
        variables["JAX_NUM_CPU_DEVICES"] = str(measurement.devices)
    return variables


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None
