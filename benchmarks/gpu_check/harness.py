"""Runs each check in processes of its own, within the time left, and records the outcomes."""

import collections
import dataclasses
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from timetrial.benchmarks import result_files
from timetrial.benchmarks.suite import launching
from timetrial.common import processes
from timetrial.common.storage import Folder
from timetrial.runners.trials import provenance

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
#: For a check that runs beside others. JAX would take most of the GPU, and Inductor every core.
SHARING = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
_LABELS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped", "not_run": "NOT RUN"}


class Unfinished(Exception):
    """The time ran out, or a signal came."""


@dataclasses.dataclass(frozen=True)
class Harness:
    #: For what is kept.
    folder: Path
    scratch: Path
    #: `gpu`, or `cpu` in a rehearsal.
    platform: str
    seconds_left: Callable[[], float] = lambda: math.inf
    stop: processes.Stop = dataclasses.field(default_factory=processes.Stop)

    def run(self, log: str, module: str, *arguments: object, **env: str) -> str | None:
        """Runs a module in the folder of its log. Returns why it failed, or None."""
        if self._is_over():
            raise Unfinished("it didn't get its turn")
        path = self.folder / f"{log}.log"
        command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
        path.parent.mkdir(exist_ok=True)
        env |= ON_THE_CPU if self.platform == "cpu" else {}
        failure = launching.run(command, path.parent, env, path, self.seconds_left(), self.stop)
        if failure and self._is_over():
            raise Unfinished(f"it was cut short. See {log}.log")
        return failure and f"{failure.rstrip('.')}. See {log}.log"

    def _is_over(self) -> bool:
        return bool(self.stop.signal) or self.seconds_left() <= 0


@dataclasses.dataclass(frozen=True)
class Outcome:
    #: A check is `skipped` if this environment can't run it, and `not_run` if time ran out.
    status: Literal["passed", "failed", "skipped", "not_run"]
    detail: str
    #: The pieces of a check that were skipped, each with the reason.
    left_out: tuple[str, ...] = ()

    def line(self, name: str) -> str:
        notes = "".join(f"\n{'':<9}skipped in it: {piece}" for piece in self.left_out)
        return f"{_LABELS[self.status]:<9}{name:<36} {self.detail}{notes}"


def is_good(outcomes: Mapping[str, Outcome]) -> bool:
    """Whether all that could run here has, and passed. Seeing a GPU is not enough."""
    statuses = {each.status for name, each in outcomes.items() if name != "GPU"}
    return "passed" in statuses and statuses <= {"passed", "skipped"}


def write_verdict(
    folder: Path, outcomes: Mapping[str, Outcome], unasked: int, is_rehearsal: bool, seconds: float
) -> str:
    """Returns the summary, which ends verdict.txt."""
    counts = collections.Counter[str](each.status for each in outcomes.values())
    failed, not_run = (
        [name for name, each in outcomes.items() if each.status == status]
        for status in ("failed", "not_run")
    )
    word = "passed" if is_good(outcomes) else "FAILED" if failed else "INCOMPLETE"
    title = "Rehearsal" if is_rehearsal else "GPU check"
    tally = [
        f"{counts[status]} {label.lower()}" for status, label in _LABELS.items() if counts[status]
    ]
    tally += [f"{unasked} not asked for"] * bool(unasked)
    lines = [f"{title} {word}: {', '.join(tally)}, in {seconds:.0f} s. Records: {folder}"]
    lines += [f"Failed: {' '.join(failed)}"] * bool(failed)
    lines += [f"To run the rest: make gpu-check ONLY='{' '.join(not_run)}'"] * bool(not_run)
    if is_rehearsal:
        lines.append("This was only a rehearsal on the CPU. It shows nothing about a GPU.")
    record = result_files.make(
        "gpu_check_rehearsal" if is_rehearsal else "gpu_check",
        dimensions={"is_whole": not unasked},
        metrics={"passed": int(is_good(outcomes)), "wall_time_sec": seconds},
        checks=[
            {"check": name, "passed": each.status == "passed", **dataclasses.asdict(each)}
            for name, each in outcomes.items()
        ],
        provenance=provenance.of_machine(),
    )
    result_files.write(Folder.at(folder), "verdict", record)
    each = [outcome.line(name) for name, outcome in outcomes.items()]
    (folder / "verdict.txt").write_text("\n".join([*each, "", *lines, ""]))
    return "\n".join(lines)
