"""What the speed scripts share: a result beside its goal, and running child processes."""

import dataclasses
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NoReturn

from timetrial.common.errors import CommandError


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    value: float
    at_least: float | None = None
    below: float | None = None

    @property
    def missed(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.below is not None and self.value >= self.below)

    def __str__(self) -> str:
        goal = f">= {self.at_least}" if self.at_least else f"< {self.below}" if self.below else ""
        verdict = goal and f"goal {goal}: {'MISSED' if self.missed else 'met'}"
        return f"{self.name:<62}{self.value:>10.3f}  {verdict}".rstrip()


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    """Keeps this process small: a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_prepare(*flags: str) -> tuple[float, int]:
    """The whole command's seconds, and the peak memory of its largest process in bytes."""
    command = [sys.executable, "-m", "timetrial.runners.dispatch", "prepare", *flags]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        elapsed_sec = time.perf_counter() - start
        if status:
            log.seek(0)
            raise CommandError(f"prepare failed:\n{log.read()}")
    return elapsed_sec, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def report(results: Iterable[Result]) -> int:
    """Prints each as it comes. Returns 1 if a goal is missed."""
    missed = False
    for result in results:
        print(result, flush=True)
        missed |= result.missed
    return int(missed)


def run_script(main: Callable[[list[str]], int]) -> NoReturn:
    try:
        sys.exit(main(sys.argv[1:]))
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
