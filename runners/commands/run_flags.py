"""The flags of `timetrial run`, and the checks that need nothing but the flags."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from absl import flags

from timetrial.common import flags as common_flags
from timetrial.common.errors import UsageError, check_installed
from timetrial.runners.base.options import Options
from timetrial.runners.plugins.compat import ignored_flags
from timetrial.runners.sweeps import entries
from timetrial.workloads.execution import ATTENTIONS, FRAMEWORKS, SHARDINGS
from timetrial.workloads.precision import MODES

_USAGE = """
Usage: timetrial run --framework=pytorch|jax --workload=NAME --submission_path=FILE
                     --tuning_ruleset=self [--precision=fp32|tf32|bf16] ...

Trains the workload with the plug-in, and reports the time to the target. Lists of plug-ins,
modes and workloads, with commas, run every combination with the same seeds.
"""

_Text, _Int = flags.DEFINE_string, flags.DEFINE_integer
_Float, _Bool = flags.DEFINE_float, flags.DEFINE_bool
_FLAGS: dict[str, tuple[Any, str]] = {
    "submission_path": (
        _Text,
        "The plug-in's file, or a shipped baseline's name. `run` takes a list.",
    ),
    "workload": (
        _Text,
        "A built-in name, such as sotu_lm, or a .py or .toml file. `run` takes a list, and also "
        "algoperf, for its nine workloads, or laptop, for their twins.",
    ),
    "framework": (_Text, "pytorch or jax."),
    "data_dir": (_Text, "The data, or the folder above it. A path, or for text a URL."),
    "imagenet_v2_data_dir": (_Text, "ImageNet's test split. Default: with the other splits."),
    "librispeech_tokenizer_vocab_path": (_Text, "Default: spm_model.vocab, with the data."),
    "experiment_dir": (_Text, "Where experiments go. A path or a URL."),
    "experiment_name": (_Text, "The experiment's folder. Default: <plug-in>_<precision>."),
    "append_timestamp": (_Bool, "Add the time to the experiment's name."),
    "overwrite": (_Bool, "Replace the experiment's earlier trials on this workload."),
    "resume_last_run": (_Bool, "Skip finished trials, and continue the others from checkpoints."),
    "tuning_ruleset": (_Text, "external: needs a search space. self: one trial, 1.5 x the budget."),
    "tuning_search_space": (_Text, "A JSON file: a list of points, a grid, or ranges to sample."),
    "hparams": (_Text, "Fixed hyperparameters, as in learning_rate=0.01,weight_decay=0.1."),
    "grid": (_Text, "Try every combination, as in learning_rate=[0.003,0.01],beta2=[0.9,0.99]."),
    "num_tuning_trials": (_Int, "Trials in each study. Default: 1, or all of a grid."),
    "hparam_start_index": (_Int, "Run only the trials from this index on. The first is 0."),
    "hparam_end_index": (_Int, "Run only the trials before this index."),
    "num_studies": (_Int, "Repeat the tuning in this many study_<k> folders, with new seeds."),
    "rng_seed": (_Int, "Any integer. Default: a drawn one, which is printed and recorded."),
    "same_seed": (_Bool, "Give all of a study's points the same initial weights and batches."),
    "parallel_trials": (_Int, "Share the cores or GPUs among so many. Their seconds are marked."),
    "precision": (
        _Text,
        "fp32, tf32 or bf16. Default: the workload's reference precision. `run` takes a list, and "
        "also nudged: fp32 with the initial weights moved by a rounding error.",
    ),
    "eval_precision": (_Text, "Evaluate in another mode than the reference one. Non-standard."),
    "batch_size": (_Int, "The global batch size. Default: the plug-in's, else the workload's."),
    "micro_batch_size": (_Int, "Examples per device and pass. Needs the gradient helper."),
    "attention": (_Text, "fused, or reference: unfused, with second derivatives."),
    "torch_compile": (_Bool, "Default: on for a GPU, fused attention and a budget from 900 s."),
    "reuse_compile_cache": (_Bool, "Keep compiled code from earlier runs. Non-standard."),
    "remat": (_Bool, "Recompute each block in the backward pass, to save memory."),
    "sharding": (_Text, "JAX: data (replicated parameters) or fsdp (split parameters)."),
    "deterministic": (_Bool, "Use only kernels that repeat bit for bit on a GPU."),
    "set_pytorch_max_split_size": (_Bool, "Cap the CUDA allocator's split blocks at 256 MB."),
    "allow_cpu": (_Bool, "Train on the CPU beside a GPU that can't be used. Non-standard."),
    "distributed": (_Bool, "JAX: join the other hosts, as a TPU slice or Slurm describes them."),
    "coordinator_address": (_Text, "JAX: HOST:PORT of process 0, to join hosts explicitly."),
    "num_processes": (_Int, "JAX: the number of processes, with --coordinator_address."),
    "process_id": (_Int, "JAX: this process's index, with --coordinator_address."),
    "budget_steps": (_Int, "Train for just so many steps, whatever the time and the target."),
    "budget_tokens": (_Int, "The same, in tokens. Outside text they are examples."),
    "step_hint": (_Int, "The steps to plan for. Default: the budget's, else the workload's."),
    "max_global_steps": (_Int, "Stop after this many steps, with a last eval."),
    "eval_every_steps": (_Int, "Evaluate by steps instead of time. Non-standard."),
    "eval_period_time_sec": (_Float, "Seconds of training between evals. Non-standard."),
    "skip_evals": (_Bool, "Never evaluate. Non-standard."),
    "grace_sec": (
        _Float,
        "How long a step may outlast the budget or a signal. Default: 30 or more.",
    ),
    "save_checkpoints": (_Bool, "Save at each eval, at the end, and on SIGTERM or Ctrl-C."),
    "save_intermediate_checkpoints": (_Bool, "Keep every checkpoint, not only the newest."),
    "use_wandb": (_Bool, "Log to Weights & Biases."),
    "profile": (_Bool, "Write a Perfetto trace of steps 2 to 6. Non-standard."),
    "capture_jax_trace": (_Bool, "The same as --profile, for JAX only."),
}
#: The flags that are true or false.
SWITCHES = tuple(name for name, (definer, _) in _FLAGS.items() if definer is _Bool)
_CHOICES = {
    "framework": FRAMEWORKS,
    "tuning_ruleset": ("external", "self"),
    "precision": MODES,
    "eval_precision": MODES,
    "attention": ATTENTIONS,
    "sharding": SHARDINGS,
}
_POSITIVE = (
    *("num_tuning_trials", "num_studies", "batch_size", "micro_batch_size", "num_processes"),
    *("max_global_steps", "eval_every_steps", "eval_period_time_sec", "grace_sec"),
    *("budget_steps", "budget_tokens", "step_hint", "parallel_trials"),
)
_EXCLUSIVE = (
    ("overwrite", "resume_last_run"),
    ("eval_every_steps", "eval_period_time_sec"),
    ("budget_steps", "budget_tokens"),
)


def define(values: flags.FlagValues, names: Sequence[str]) -> None:
    """Defines some of these flags, for the commands that start trials."""
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    for name in names:
        definer, help_text = _FLAGS[name]
        default = None if defaults[name] is dataclasses.MISSING else defaults[name]
        definer(name, default, help_text, flag_values=values)


def given(values: flags.FlagValues) -> dict[str, Any]:
    """The parsed values of those flags. An empty one, as launch scripts pass, counts as unset."""
    parsed = {name: values[name].value for name in _FLAGS if name in values}
    return {
        name: value.lower() if name in _CHOICES else value
        for name, value in parsed.items()
        if value not in (None, "")
    }


def parse(argv: Sequence[str]) -> Options:
    """Its lists are left for `entries.expand`."""
    values = flags.FlagValues()
    define(values, list(_FLAGS))
    ignored_flags.define(values)
    common_flags.parse(values, argv, _USAGE)
    common_flags.require_flags(values, "framework", "workload", "submission_path")
    options = Options(**given(values))
    for each in entries.expand(options):
        check(each)
    return options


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
    return options


def _check_cluster(options: Options) -> None:
    if options.framework != "jax" and options.sharding == "fsdp":
        raise UsageError("--sharding=fsdp is for JAX. PyTorch runs data parallel, with DDP.")
    if options.framework != "jax" and options.joins_jax_cluster:
        raise UsageError("--distributed and --coordinator_address are for JAX. Use torchrun.")
    explicit = (options.coordinator_address, options.num_processes, options.process_id)
    if len({value is None for value in explicit}) > 1:
        raise UsageError("give --coordinator_address, --num_processes and --process_id together.")
    if options.num_processes and options.process_id not in range(options.num_processes):
        raise UsageError(f"--process_id must be from 0 to {options.num_processes - 1}.")
