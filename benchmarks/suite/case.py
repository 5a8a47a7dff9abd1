"""One case of a suite, and the command line that runs it."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from timetrial.benchmarks.bench import bench_flags
from timetrial.benchmarks.infer import command as infer_command
from timetrial.benchmarks.plan import command as plan_command
from timetrial.common import processes
from timetrial.runners.commands import run_flags
from timetrial.runners.plugins import plugin_source
from timetrial.runners.sweeps import entries, request
from timetrial.workloads import registry

COMMANDS = ("run", "bench", "plan", "infer")
#: The suite places each case's files itself.
RESERVED_FLAGS = (
    *("output_dir", "experiment_dir", "experiment_name", "append_timestamp", "overwrite"),
    *("help", "helpfull", "helpshort", "h"),
)
_DISPATCH = "timetrial.runners.dispatch"


@dataclasses.dataclass(frozen=True)
class Case:
    #: The name in the file, and the values of the matrix. Names the case's files.
    id: str
    name: str
    command: str
    #: Those of the matrix included.
    flags: dict[str, Any]
    #: Where the case is in its matrix, and in that of its trial.
    point: dict[str, Any]
    time_limit_sec: float
    python: str | None = None
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    gpus: int = 0
    tpus: int = 0
    torchrun: int = 0
    #: For `infer`: the id of the `run` case whose trial it serves, or else the trial's folder.
    trial: str | None = None
    trial_dir: str | None = None
    at_least: dict[str, float] = dataclasses.field(default_factory=dict)
    at_most: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def task(self) -> dict[str, Any]:
        """All that decides the result. A longer time limit doesn't change one that was reached."""
        fields = dataclasses.asdict(self)
        return {key: fields[key] for key in fields if key not in ("point", "time_limit_sec")}

    def arguments(self, parent: str, trial_dir: str | None) -> list[str]:
        """Those of `timetrial COMMAND`, with the output in `parent`/`id`."""
        flags = [f"--{name}={as_text(value)}" for name, value in self.flags.items()]
        if self.command == "run":
            return [*flags, f"--experiment_dir={parent}", f"--experiment_name={self.id}"]
        return [*filter(None, [trial_dir]), *flags, f"--output_dir={parent}/{self.id}"]

    def command_line(self, python: str, parent: str, trial_dir: str | None) -> list[str]:
        start = processes.module_command(python, _DISPATCH, self.torchrun)
        return [*start, self.command, *self.arguments(parent, trial_dir)]

    def check_flags(self, folder: Path) -> None:
        """By the command's own parser, so that a typo shows now and not after a night's work."""
        arguments = self.arguments("output", "trial" if self.command == "infer" else None)
        with contextlib.chdir(folder):
            _check_arguments(self.command, arguments)


def as_text(value: Any) -> str:
    """A TOML value as a flag takes it."""
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _check_arguments(command: str, arguments: list[str]) -> None:
    if command == "run":
        # Not whether the framework is installed: the case may have a Python of its own.
        for options in entries.expand(run_flags.parse(arguments)):
            registry.find_task(options.workload)
            plugin_source.locate(options.submission_path, options.framework)
            request.read_search_space(options)
    elif command == "plan":
        registry.find_task(plan_command.parse(arguments)[0].workload)
    elif command == "infer":
        infer_command.parse(arguments)
    elif workload := bench_flags.parse(arguments).workload:
        registry.find_task(workload)
