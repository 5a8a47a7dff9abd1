"""The image's entry point: `timetrial run` by default, under torchrun on several GPUs."""

import collections
import importlib.util
import os
import posixpath
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

import psutil

from timetrial.common import interrupts, processes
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
    "-d": "dataset",
    "-o": "overwrite",
    "-c": "save_checkpoints",
    "-a": "keep_container_alive",
    "-r": "rsync_data",
    "-i": "internal_contributor",
}
# AlgoPerf's image has these beside its runner's flags. Those for its own buckets do nothing here.
_OWN_SWITCHES = ("keep_container_alive", "rsync_data", "internal_contributor")
_OWN_OPTIONS = ("additional_requirements_path", "data_bucket", "logs_bucket")
_TIMETRIAL = (sys.executable, "-P", "-m", "timetrial.runners.dispatch")
# torchrun kills its ranks 30 s after a signal, which may be in the middle of their checkpoint.
_SHUTDOWN_TIMEOUT_SEC = 3600
_POLL_SEC = 0.2


def long_flags(arguments: Sequence[str]) -> list[str]:
    """The flags of `timetrial run`. The defaults come first, because the last value counts."""
    return [*_DEFAULTS, *_split(arguments)[0]]


def _split(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The flags that are given for `timetrial run`, and the image's own options."""
    from timetrial.runners.commands import run_flags

    flags, own, remaining = [], {}, collections.deque(arguments)
    while remaining:
        argument = remaining.popleft()
        option, has_value, value = argument.partition("=")
        name = option[2:] if option.startswith("--") else _SHORT_OPTIONS.get(option)
        is_switch = name in (*run_flags.SWITCHES, *_OWN_SWITCHES)
        if not (is_switch or option in _SHORT_OPTIONS or name in ("dataset", *_OWN_OPTIONS)):
            flags.append(argument)
            continue
        if not has_value:
            if remaining and remaining[0] not in _SHORT_OPTIONS and remaining[0][:2] != "--":
                value = remaining.popleft()
            elif is_switch and option not in _SHORT_OPTIONS:
                value = "true"
            else:
                wanted = "true or false" if is_switch else f"the value of --{name}"
                raise UsageError(f"{option} must be followed by {wanted}.")
        if name == "dataset":
            name, value = "data_dir", value if "://" in value else posixpath.join(_DATA_DIR, value)
        if not value:  # Launch scripts pass an empty value for an option that they don't set.
            continue
        if name in _OWN_SWITCHES and value.lower() not in ("true", "false"):
            raise UsageError(f"{option} must be followed by true or false, not {value!r}.")
        if name in (*_OWN_SWITCHES, *_OWN_OPTIONS):
            own[name] = value.lower() if is_switch else value
        else:
            flags.append(f"--{name}={value}")
    return flags, own


def _run_arguments(arguments: Sequence[str]) -> Sequence[str] | None:
    """None if they are for another command or program."""
    if arguments[0] == "run":
        return arguments[1:]
    return arguments if arguments[0].startswith("-") and arguments[0] != "--version" else None


def command_for(arguments: Sequence[str]) -> list[str]:
    from timetrial.runners import dispatch

    first, of_run = arguments[0], _run_arguments(arguments)
    if of_run is not None:
        flags = long_flags(of_run)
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


def _install(requirements: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "install", "-r", requirements]).returncode:
        raise UsageError(
            f"pip couldn't install {requirements}. That needs a network and the image's owner, "
            "or else build an image on this one that has the packages."
        )


def _stay_alive(flags: Sequence[str]) -> int:
    """Runs any trial, and then waits for `docker exec`. A signal ends both."""
    trial, received = None, []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        if trial is not None:
            trial.send_signal(number)

    with interrupts.handled_by(pass_on):
        if any(flag.startswith("--submission_path") for flag in flags):
            trial = subprocess.Popen([sys.executable, __file__, "run", *flags])
            if status := trial.wait():
                print(f"The run {processes.describe(status)}.", file=sys.stderr)
        if not received:
            print("The container stays alive until it is stopped.", flush=True)
        while not received:
            time.sleep(_POLL_SEC)
    status = 0 if trial is None else trial.returncode
    return status if status >= 0 else 128 - status


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_USAGE)
        for option, name in _SHORT_OPTIONS.items():
            note = f", or --data_dir within {_DATA_DIR}" if option == "-d" else ""
            print(f"  {option} VALUE   --{name}{note}")
        print(flush=True)
        _become([*_TIMETRIAL, "--help"])
    try:
        flags, own = _split(_run_arguments(arguments) or ())
        if own.get("internal_contributor") == "true":
            print("warning: nothing is copied from or to AlgoPerf's buckets.", file=sys.stderr)
        if requirements := own.get("additional_requirements_path"):
            _install(requirements)
        if own.get("keep_container_alive") == "true":
            return _stay_alive(flags)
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
