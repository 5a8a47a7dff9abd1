"""The image's entry point: `timetrial run` by default, under torchrun on several GPUs."""

import importlib.util
import os
import posixpath
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import psutil

from timetrial.common.errors import CommandError, UsageError

_USAGE = """\
Usage: IMAGE [run] FLAGS     `timetrial run`, on every GPU that the container sees
       IMAGE COMMAND ...     another timetrial command, such as prepare or score
       IMAGE torchrun ...    torchrun, with the ranks' exit status
       IMAGE PROGRAM ...     any other program, such as bash

The defaults are --data_dir=/data and --experiment_dir=/experiment_runs. AlgoPerf's short options:
"""
_DATA_DIR = "/data"
_DEFAULTS = (f"--data_dir={_DATA_DIR}", "--experiment_dir=/experiment_runs")
_SHORT_OPTIONS = {
    "-f": "framework",
    "-s": "submission_path",
    "-w": "workload",
    "-t": "tuning_search_space",
    "-e": "experiment_name",
    "-m": "max_global_steps",
    "-d": "data_dir",
    "-o": "overwrite",
    "-c": "save_checkpoints",
}
_TIMETRIAL = (sys.executable, "-P", "-m", "timetrial.runners.dispatch")
# torchrun kills its ranks 30 s after a signal, which may be in the middle of their checkpoint.
_SHUTDOWN_TIMEOUT_SEC = 3600


def long_flags(arguments: Sequence[str]) -> list[str]:
    """The flags of `timetrial run`. The defaults come first, because the last value counts."""
    flags, remaining = list(_DEFAULTS), iter(arguments)
    for argument in remaining:
        if argument not in _SHORT_OPTIONS:
            flags.append(argument)
            continue
        name, value = _SHORT_OPTIONS[argument], next(remaining, None)
        if value is None or value in _SHORT_OPTIONS or value.startswith("--"):
            wanted = "true or false" if argument in ("-o", "-c") else f"the value of --{name}"
            raise UsageError(f"{argument} must be followed by {wanted}.")
        if argument == "-d" and "://" not in value:
            value = posixpath.join(_DATA_DIR, value)
        if value:  # Launch scripts pass an empty value for an option that they don't set.
            flags.append(f"--{name}={value}")
    return flags


def command_for(arguments: Sequence[str]) -> list[str]:
    from timetrial.runners import dispatch

    first = arguments[0]
    if first == "run" or (first.startswith("-") and first != "--version"):
        flags = long_flags(arguments[1:] if first == "run" else arguments)
        return [*_launcher(flags), "run", *flags]
    if first == "torchrun" or (first not in dispatch._COMMANDS and shutil.which(first)):
        return list(arguments)
    return [*_TIMETRIAL, *arguments]


def _launcher(flags: Sequence[str]) -> Sequence[str]:
    from timetrial.runners.commands import run_flags

    # A mistake in the flags is reported here once, and not by every rank.
    framework = run_flags.parse(flags).framework
    if framework != "pytorch" or "LOCAL_RANK" in os.environ:
        return _TIMETRIAL
    options = []
    # torchrun reads its options from PET_* variables too, and the command line would win.
    if "PET_NPROC_PER_NODE" not in os.environ:
        gpus = count_gpus()
        if gpus < 2 and "PET_NNODES" not in os.environ:
            return _TIMETRIAL
        options.append(f"--nproc_per_node={max(gpus, 1)}")
    if os.environ.get("PET_NNODES", "1") == "1":
        # Without a network the host's name doesn't resolve.
        options += ["--standalone", "--local_addr=127.0.0.1"]
    return ["torchrun", *options, "--no_python", *_TIMETRIAL]


def count_gpus() -> int:
    if importlib.util.find_spec("torch") is None:
        return 0
    import torch

    # The count alone comes from NVML, and includes GPUs whose driver is too old to use.
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _torchrun(arguments: Sequence[str]) -> int:
    """The `torchrun` program would exit with 1 whatever its ranks' status, or the signal."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SHUTDOWN_TIMEOUT_SEC))
    try:
        run.run(run.parse_args(arguments))
    except SignalException as error:
        _wait_for_ranks()
        return 128 + error.sigval
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    return 0


def _wait_for_ranks() -> None:
    """torchrun abandons them if a signal comes while it starts them, or if it keeps coming, as
    under Slurm, which signals every process while their parents pass it on too."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ranks = psutil.Process().children()
    for rank in ranks:
        rank.terminate()
    psutil.wait_procs(ranks)


def _become(command: Sequence[str]) -> NoReturn:
    # Python ignores this signal, and the next program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise UsageError(f"can't start {command[0]}: {error.strerror}.") from None


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_USAGE)
        for option, name in _SHORT_OPTIONS.items():
            note = f", within {_DATA_DIR}" if option == "-d" else ""
            print(f"  {option} VALUE   --{name}{note}")
        print(flush=True)
        _become([*_TIMETRIAL, "--help"])
    try:
        command = command_for(arguments)
        if command[0] == "torchrun" and importlib.util.find_spec("torch"):
            return _torchrun(command[1:])
        _become(command)
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
