"""What a Python environment can measure. A child process finds out, so this one stays small."""

import dataclasses
import importlib.util
import json
import subprocess
import sys

from timetrial.common.errors import CommandError, UsageError
from timetrial.workloads import families
from timetrial.workloads.task import Task

#: The version of the files that `bench` and its workers exchange. Both sides must have the same.
PROTOCOL = 2
_MARK = "timetrial-support "
_TIMEOUT_SEC = 300


@dataclasses.dataclass(frozen=True)
class Support:
    platform: str = "cpu"
    devices: int = 1
    has_tf32: bool = False
    has_peer: bool = False
    #: Why the framework can't be used at all.
    problem: str | None = None
    #: Why it is on the CPU, if the machine has a GPU.
    idle_gpu: str | None = None


def inspect(python: str, framework: str) -> Support:
    try:
        child = subprocess.run(
            [python, "-P", "-m", __name__, framework],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SEC,
        )
    except OSError as error:
        raise UsageError(f"can't run {python}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        return Support(problem=f"{framework} didn't start within {_TIMEOUT_SEC} s")
    lines = (line for line in child.stdout.splitlines() if line.startswith(_MARK))
    replies = [json.loads(line.removeprefix(_MARK)) for line in lines]
    if replies[:1] != [PROTOCOL]:
        raise UsageError(
            f"{python} has no timetrial that this one can drive. Install this release in its "
            "environment."
        )
    if len(replies) == 1:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        return Support(problem=f"{framework} failed to start: {cause}")
    return Support(**replies[1])


def _own_support(framework: str) -> Support:
    from timetrial.runners.trials.checks import idle_gpu
    from timetrial.workloads import registry
    from timetrial.workloads.execution import Execution

    try:
        smallest = default_task("cpu")
        workload = registry.build(smallest, framework, Execution("tf32", torch_compile=False))
    except CommandError as error:
        return Support(problem=str(error).rstrip("."))
    devices = workload.device_count
    if framework == "pytorch" and workload.platform == "gpu":
        devices = importlib.import_module("torch").cuda.device_count()
    return Support(
        workload.platform,
        devices,
        has_tf32=workload.precision.realisation != "emulated_tf32",
        has_peer=importlib.util.find_spec("transformers") is not None,
        idle_gpu=idle_gpu.explain(framework) if workload.platform == "cpu" else None,
    )


def default_task(platform: str) -> Task:
    return families.built_in()["sotu_lm" if platform == "cpu" else "finewebedu_lm"]


if __name__ == "__main__":
    print(f"{_MARK}{PROTOCOL}", flush=True)
    print(f"{_MARK}{json.dumps(dataclasses.asdict(_own_support(sys.argv[1])))}")
