"""Starts one measuring process, waits for it, and tells how it ended."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
from pathlib import Path
from typing import Any

import psutil

from timetrial.benchmarks.bench.task import Task
from timetrial.runners.mishaps import OUT_OF_MEMORY

_WORKER = "timetrial.benchmarks.bench.worker"
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR")
_ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: )?(?:error: (.+)|([\w.]*(?:Error|Failed)\b.*))", re.M)
_LONGEST_REASON = 200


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
    task: Task,
    platform: str,
    folder: Path,
    cache: Path | None,
    limit_sec: float | None,
) -> Ending:
    """`folder` is new scratch space. Without a `cache`, the user's own compile caches are used."""
    folder.mkdir()
    (folder / "task.json").write_text(task.dumps())
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [*_command(python, task), str(folder)],
            env=_environment(task, platform, cache),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        exit_code: int | None = process.wait(limit_sec)
    except subprocess.TimeoutExpired:
        exit_code = None
    finally:
        _end(process)
    sample, trace = (_read(folder / name) for name in ("sample.json", "trace.json.gz"))
    text = (folder / "log").read_bytes()
    status, reason = diagnose(exit_code, text.decode(errors="replace"))
    return Ending(status, reason, json.loads(sample) if sample else None, text, trace)


def diagnose(exit_code: int | None, log: str) -> tuple[str, str | None]:
    """An exit code of None means that the time limit ended the process."""
    if exit_code == 0:
        return "ok", None
    if exit_code is None:
        return "out_of_time", "the time limit came first"
    if exit_code == -signal.SIGKILL:
        return "out_of_memory", "killed, as the system does when it runs out of memory"
    # torchrun adds an error of its own, which names no cause.
    lines = ["".join(parts).strip() for parts in _ERROR_LINE.findall(log)]
    errors = [line for line in lines if "ChildFailedError" not in line]
    if any(OUT_OF_MEMORY.search(line) for line in errors):
        return "out_of_memory", "out of memory: try a smaller --batch_size"
    how = f"signal {-exit_code}" if exit_code < 0 else f"exit status {exit_code}"
    return "failed", errors[-1][:_LONGEST_REASON] if errors else f"ended with {how}"


def _command(python: str, task: Task) -> list[str]:
    if task.flags["framework"] == "jax" or task.devices == 1:
        return [python, "-P", "-m", _WORKER]
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [python, "-P", "-m", *torchrun, f"--nproc-per-node={task.devices}", "-m", _WORKER]


def _environment(task: Task, platform: str, cache: Path | None) -> dict[str, str]:
    variables = {"HF_HUB_OFFLINE": "1", **os.environ}
    if cache is not None:
        variables |= {name: str(cache / name.lower()) for name in _CACHE_VARIABLES}
    if platform == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(task.devices)))
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[: task.devices])
    elif platform == "cpu":
        variables["JAX_NUM_CPU_DEVICES"] = str(task.devices)
    return variables


def _end(process: "subprocess.Popen[bytes]") -> None:
    """With its ranks and its compilers, which would otherwise slow the next process down."""
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        process.kill()
        process.wait()


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None
