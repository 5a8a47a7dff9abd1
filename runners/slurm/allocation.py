"""What a trial asks of the cluster: the --slurm flags, checked and in sbatch's terms."""

import os
import re
import shlex
from pathlib import Path

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import PLANS
from timetrial.datasets import host
from timetrial.runners.base.options import Options

_TIME = re.compile(r"(\d+)|(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_DEFAULT_MINUTES, _CPUS_PER_GPU, _LONGEST_SAVE_SEC = 60, 4, 600
_USERS_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint")
#: The options of sbatch that timetrial sets, with the flag that stands for each.
_TAKEN = {
    **dict.fromkeys(("array", "job-name", "output", "error", "open-mode", "signal", "wrap"), None),
    **dict.fromkeys(("ntasks", "ntasks-per-node", "requeue", "no-requeue", "chdir", "wait"), None),
    **{name: f"--slurm_{name}" for name in ("time", "nodes")},
    **dict.fromkeys(("gpus", "gpus-per-task"), "--slurm_gpus"),
}


def check(options: Options) -> None:
    """Refuses what can be told from the flags alone."""
    if options.executor != "slurm":
        for name in options.slurm:
            raise UsageError(f"--{name} needs --executor=slurm.")
        return
    refused = {
        "--parallel_trials": options.parallel_trials > 1,
        "--append_timestamp": options.append_timestamp,
        "--distributed or --coordinator_address": options.joins_jax_cluster,
        "torchrun": int(os.environ.get("WORLD_SIZE", 1)) > 1,
        "--slurm_ranks in JAX": options.slurm_ranks and options.framework == "jax",
    }
    for what in (what for what, is_given in refused.items() if is_given):
        raise UsageError(f"--executor=slurm takes no {what}. See docs/cluster.md.")
    if options.slurm_gpus and options.slurm_ranks not in (None, options.slurm_gpus):
        raise UsageError("each rank has one GPU. Drop --slurm_ranks.")
    if options.slurm_image and not image(options).exists():
        raise UsageError(f"there is no image at {image(options)}.")
    sbatch_options(options)
    log_home(options)


def image(options: Options) -> Path:
    return Path(str(options.slurm_image)).expanduser().absolute()


def ranks_per_node(options: Options) -> int:
    return 1 if options.framework == "jax" else options.slurm_ranks or options.slurm_gpus or 1


def devices(options: Options) -> int:
    return (options.slurm_nodes or 1) * (options.slurm_gpus or ranks_per_node(options))


def minutes(options: Options) -> int:
    if options.slurm_time is None:
        return _DEFAULT_MINUTES
    match = _TIME.fullmatch(options.slurm_time.strip())
    alone, days, hours, within, seconds = map(int, match.groups("0") if match else "00000")
    if not (total := alone + 60 * (24 * days + hours) + within + bool(seconds)):
        raise UsageError(f"--slurm_time={options.slurm_time} must be minutes, or as in 4:00:00.")
    return total


def save_sec(options: Options) -> int:
    """How long before its time limit a job is told to save."""
    return min(minutes(options) * 60 // 4, _LONGEST_SAVE_SEC)


def sbatch_options(options: Options) -> dict[str, str | bool]:
    """A True is an option without a value."""
    cpus = _CPUS_PER_GPU * (options.slurm_gpus or 0) or ranks_per_node(options)
    own = {
        "partition": options.slurm_partition,
        "account": options.slurm_account,
        "time": minutes(options),
        "nodes": options.slurm_nodes or 1,
        "ntasks-per-node": 1,  # It starts the node's ranks.
        "gpus-per-node": options.slurm_gpus,
        "cpus-per-task": options.slurm_cpus or cpus,
        "exclusive": options.slurm_exclusive,
        "requeue": True,
        # In place of submitit's USR2, which would kill the ranks: they save on SIGTERM.
        "signal": f"TERM@{save_sec(options)}",
    }
    given: dict[str, str | bool] = {
        name: value is True or str(value) for name, value in own.items() if value
    }
    given |= _other_options(options.slurm_options or "")
    if any(name.startswith("gres") for name in given) and options.slurm_gpus:
        given.pop("gpus-per-node")  # Slurm refuses both. The flag still says how many there are.
    for name, value in given.items():
        if not _is_plain(str(value), but="\"'\\"):
            raise UsageError(f"sbatch would misread the quote, backslash or break in --{name}.")
    return given


def kept_variables(options: Options) -> dict[str, str]:
    """Of Slurm's own in this environment. Others may be an outer job's, or override a flag."""
    unset = (name for name in _USERS_DEFAULTS if name not in sbatch_options(options))
    names = ("SLURM_CONF", "SLURM_CONF_SERVER", *(f"SBATCH_{name.upper()}" for name in unset))
    return {name: os.environ[name] for name in names if name in os.environ}


def log_home(options: Options) -> Path:
    """Slurm can't write to a bucket, and takes % and backslashes in a path for patterns."""
    usual = (Folder.at(options.experiment_dir) / PLANS, Folder.at(host.cache_dir() / "slurm"))
    for home in [Folder.at(options.slurm_log_dir)] if options.slurm_log_dir else usual:
        if home.is_local and _is_plain(home.path, but="%\\"):
            return Path(home.path)
    raise UsageError(
        f"Slurm can't write its logs to {str(home)!r}. Give a --slurm_log_dir on a disk that all "
        "nodes see, without % or backslashes."
    )


def _is_plain(text: str, but: str) -> bool:
    return text.isprintable() and set(but).isdisjoint(text)


def _other_options(text: str) -> dict[str, str | bool]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--slurm_options can't be read: {error}.") from None
    found: dict[str, str | bool] = {}
    for word in words:
        if not (match := re.fullmatch(r"--([a-z][a-z-]*)(?:=(.+))?", word, re.DOTALL)):
            raise UsageError(f"in --slurm_options, write {word!r} as --name or --name=value.")
        if match[1] in _TAKEN:
            advice = f"Use {flag}." if (flag := _TAKEN[match[1]]) else "Drop it."
            raise UsageError(f"timetrial sets sbatch's --{match[1]} itself. {advice}")
        found[match[1]] = match[2] or True
    return found
