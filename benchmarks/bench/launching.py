"""Starts one measuring process, waits for it, and tells how it ended."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from timetrial.benchmarks.bench import endings
from timetrial.benchmarks.bench.measurement import Measurement
from timetrial.common import processes

_WORKER = "timetrial.benchmarks.bench.worker"
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")


@dataclasses.dataclass(frozen=True)
class Ending:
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
) -> Ending:
    """`folder` is new scratch space. Without a `cache`, the user's own compile caches are used."""
    folder.mkdir()
    (folder / "measurement.json").write_text(measurement.dumps())
    command, log = [*_command(python, measurement), str(folder)], folder / "log"
    exit_code = processes.run(command, log, _environment(measurement, platform, cache), limit_sec)
    sample, trace = (_read(folder / name) for name in ("sample.json", "trace.json.gz"))
    status, reason = endings.diagnose(exit_code, folder, log)
    return Ending(status, reason, json.loads(sample) if sample else None, log.read_bytes(), trace)


def _command(python: str, measurement: Measurement) -> list[str]:
    if measurement.flags["framework"] == "jax" or measurement.devices == 1:
        return [python, "-P", "-m", _WORKER]
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [python, "-P", "-m", *torchrun, f"--nproc-per-node={measurement.devices}", "-m", _WORKER]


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
