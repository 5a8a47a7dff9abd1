"""The `timetrial` command. A sub-command's module is imported only when it is asked for."""

import importlib
import importlib.metadata
import signal
import sys
from collections.abc import Sequence

from timetrial.common.errors import CommandError, UsageError, drop_output, unknown

_COMMANDS = {
    "run": ("runners.commands.run", "Timed trials of plug-ins on workloads"),
    "paper": ("runners.commands.paper", "Tune, confirm and report a whole comparison from a file"),
    "status": ("runners.commands.status", "Which trials are queued, running, finished or failed"),
    "cancel": ("runners.commands.cancel", "Stop a sweep's jobs, and no others"),
    "prepare": ("runners.commands.prepare", "Turn text into token shards, or convert other data"),
    "calibrate": ("runners.commands.calibrate", "Set a workload's target and budget from runs"),
    "score": ("scoring.command", "Times to target, scores and the HTML report"),
    "correlate": (
        "runners.commands.correlate",
        "Does a small workload rank optimizers as the real one does?",
    ),
    "bench": ("benchmarks.bench.command", "Training throughput and memory"),
    "plan": (
        "benchmarks.plan.command",
        "Will it fit? Size a run for GPUs or a TPU slice without them",
    ),
    "compare": ("benchmarks.compare.command", "Is B slower than A, and what changed?"),
    "suite": ("benchmarks.suite.command", "Run a file of cases and keep one record each"),
    "infer": ("benchmarks.infer.command", "MLPerf LoadGen on a trained checkpoint"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    try:
        try:
            return _run(*(sys.argv[1:] if argv is None else argv) or ["--help"])
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`.
        drop_output(sys.stdout)
        return 128 + signal.SIGPIPE


def _run(command: str, *arguments: str) -> int:
    if command in ("-h", "--help", "help"):
        print("Usage: timetrial COMMAND [--flag=value ...]\n")
        for name, (_, summary) in _COMMANDS.items():
            print(f"  {name:<10} {summary}")
        print(
            "\n`timetrial COMMAND --help` lists a command's main flags, and --help_all all of them."
        )
        return 0
    if command == "--version":
        print(importlib.metadata.version("timetrial"))
        return 0
    try:
        if command not in _COMMANDS:
            raise UsageError(unknown("command", command, _COMMANDS))
        return importlib.import_module(f"timetrial.{_COMMANDS[command][0]}").main(list(arguments))
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except MemoryError:
        print("error: out of memory.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
