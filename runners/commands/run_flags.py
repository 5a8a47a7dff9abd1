"""The flags of `timetrial run`, and the checks that need nothing but the flags."""

import dataclasses
import json
import math
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from absl import flags

from timetrial.common import flags as common_flags
from timetrial.common.errors import UsageError, check_installed
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import compat
from timetrial.runners.slurm import allocation
from timetrial.runners.sweeps import entries, frameworks
from timetrial.workloads.execution import ATTENTIONS, FRAMEWORKS, OPTIMIZER_FORMATS, SHARDINGS
from timetrial.workloads.precision import EVAL_MODES, MODES

_USAGE = """
Usage: timetrial run --workload=NAME --submission_path=FILE [--precision=MODE] ...

Trains the workload with the plug-in, and reports the time to the target.

The framework follows from the plug-in's imports, the workload, or what is installed.
Without --hparams, --grid or a search space, the plug-in uses its own settings (the self ruleset).

--submission_path, --workload, --precision, --state_precision and --weight_precision take lists
with commas, and run every combination with the same seeds. The workload algoperf stands for
AlgoPerf's nine, laptop for their small twins and proxy for their proxies. The precision nudged is
fp32 with the initial weights moved by a rounding error.
"""

_COMMON = (
    *("submission_path", "workload", "framework", "precision", "hparams", "grid", "budget_steps"),
    *("data_dir", "experiment_dir", "resume_last_run"),
)
#: The headings of --help_all, by the flag that each comes before.
_HEADINGS = {
    "submission_path": "What to train",
    "experiment_dir": "Results and checkpoints",
    "tuning_ruleset": "Tuning",
    "budget_steps": "Length and evals",
    "precision": "Precision, memory and speed",
    "sharding": "Several devices and hosts",
    "executor": "On a Slurm cluster",
    compat.IGNORED_FLAG: "For AlgoPerf's launch scripts",
}
_FLAGS = {field.name: field for field in dataclasses.fields(Options) if field.metadata}
_DEFINERS: dict[object, Callable[..., object]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_bool,
}
#: The flags that are true or false.
SWITCHES = tuple(name for name, field in _FLAGS.items() if field.type in (bool, bool | None))
#: For every command that can queue its trials.
OF_SLURM = tuple(name for name in _FLAGS if name == "executor" or name.startswith("slurm_"))
_CHOICES = {
    "framework": FRAMEWORKS,
    "tuning_ruleset": ("external", "self"),
    "precision": MODES,
    **OPTIMIZER_FORMATS,
    "eval_precision": EVAL_MODES,
    "attention": ATTENTIONS,
    "sharding": SHARDINGS,
    "executor": ("local", "slurm"),
}
_POSITIVE = (
    *("num_tuning_trials", "num_studies", "batch_size", "micro_batch_size", "num_processes"),
    *("max_global_steps", "eval_every_steps", "eval_period_time_sec", "grace_sec"),
    *("budget_steps", "budget_tokens", "step_hint", "parallel_trials"),
    *("slurm_nodes", "slurm_gpus", "slurm_cpus", "slurm_ranks", "slurm_max_jobs"),
)
_EXCLUSIVE = (
    ("overwrite", "resume_last_run"),
    ("eval_every_steps", "eval_period_time_sec"),
    ("budget_steps", "budget_tokens"),
)


def define(values: flags.FlagValues, names: Sequence[str]) -> None:
    """Defines some of these flags, for the commands that start trials."""
    for field in (_FLAGS[name] for name in names):
        kind, *_ = typing.get_args(field.type) or [field.type]
        default = None if field.default == "" or field.name == "tuning_ruleset" else field.default
        _DEFINERS[kind](field.name, default, field.metadata["help"], flag_values=values)


def as_argv(values: Mapping[str, Any]) -> list[str]:
    """Python's keywords as flags. A None is left out."""
    lines = values.get("slurm_setup")
    joined = {"slurm_setup": "\n".join(lines)} if isinstance(lines, list | tuple) else {}
    return [f"--{k}={_as_text(v)}" for k, v in {**values, **joined}.items() if v is not None]


def _as_text(value: Any) -> str:
    if isinstance(value, Mapping):
        try:
            return json.dumps(dict(value), default=lambda each: each.tolist())
        except (TypeError, AttributeError):
            raise UsageError(f"{value} must hold numbers, text, None or lists of those.") from None
    if isinstance(value, list | tuple):
        return ",".join(map(_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def given(values: flags.FlagValues) -> dict[str, Any]:
    """The parsed values of those flags. An empty one, as launch scripts pass, counts as unset."""
    parsed = {name: values[name].value for name in _FLAGS if name in values}
    return {
        name: value.lower() if name in _CHOICES else value
        for name, value in parsed.items()
        if value not in (None, "")
    }


def parse(argv: Sequence[str], say: Callable[[str], None] = lambda note: None) -> Options:
    """Lists with commas are left for `entries.expand`. `say` is told of a framework's choice."""
    values = flags.FlagValues()
    define(values, list(_FLAGS))
    flags.DEFINE_string(compat.IGNORED_FLAG, None, "Accepted and ignored.", values)
    common_flags.parse(values, argv, _USAGE, common=_COMMON, headings=_HEADINGS)
    common_flags.require_flags(values, "workload", "submission_path")
    options = options_of(given(values), say=say)
    for each in entries.expand(options):
        check(each)
    return options


def options_of(
    values: Mapping[str, Any],
    default_framework: str | None = None,
    say: Callable[[str], None] = lambda note: None,
) -> Options:
    """The `given` values, with the ruleset and the framework that follow if they aren't given."""
    is_tuned = values.keys() & {"tuning_search_space", "hparams", "grid"}
    options = Options(**{"tuning_ruleset": "external" if is_tuned else "self", **values})
    if options.executor == "slurm" and not options.overwrite:  # The same command attaches again.
        options = dataclasses.replace(options, resume_last_run=True)
    framework = options.framework or frameworks.choose(options, default_framework, say)
    return dataclasses.replace(options, framework=framework)


def check(options: Options) -> Options:
    for name, choices in _CHOICES.items():
        if (value := getattr(options, name)) not in (None, *choices):
            raise UsageError(f"unknown --{name} {value!r}. Choose from: {', '.join(choices)}.")
    for name in _POSITIVE:
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            raise UsageError(f"--{name} must be above 0, not {value}.")
    for first, second in _EXCLUSIVE:
        if getattr(options, first) and getattr(options, second):
            raise UsageError(f"give either --{first} or --{second}, not both.")
    if options.use_wandb:
        check_installed("wandb", extra="wandb")
    _check_cluster(options)
    allocation.check(options)
    return options


def _check_cluster(options: Options) -> None:
    if (options.framework, options.sharding, options.state_precision) == (
        "pytorch",
        "fsdp",
        "8bit",
    ):
        raise UsageError(
            "in PyTorch, --state_precision=8bit scales blocks of numbers that --sharding=fsdp "
            "would cut apart. Use --state_precision=bf16, or JAX."
        )
    if options.framework != "jax" and options.joins_jax_cluster:
        raise UsageError("--distributed and --coordinator_address are for JAX. Use torchrun.")
    explicit = (options.coordinator_address, options.num_processes, options.process_id)
    if len({value is None for value in explicit}) > 1:
        raise UsageError("give --coordinator_address, --num_processes and --process_id together.")
    if options.num_processes and options.process_id not in range(options.num_processes):
        raise UsageError(f"--process_id must be from 0 to {options.num_processes - 1}.")
