"""The flags of `timetrial bench`, and the checks that need nothing but the flags."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from absl import flags

from timetrial.benchmarks.bench.rows import CONTENDERS
from timetrial.common import flags as common_flags
from timetrial.common import processes
from timetrial.common.errors import UsageError, unknown
from timetrial.runners.base.options import Options
from timetrial.runners.commands import run_flags
from timetrial.workloads.execution import FRAMEWORKS
from timetrial.workloads.precision import EVAL_MODES, MODES

_USAGE = """
Usage: timetrial bench [--framework=pytorch,jax] [--precision=bf16,tf32] [--workload=NAME] ...

Measures the runner's training step beside plain (the model as AlgoPerf runs it) and a peer
(Hugging Face's Llama), in fresh processes that take turns. With no flags it gives the headline
table within ten minutes. docs/performance.md explains the columns.
"""
#: Flags of `run` that apply to our model alone.
OURS_ONLY = ("micro_batch_size", "attention", "remat", "sharding")

_Text, _List, _Int = flags.DEFINE_string, flags.DEFINE_list, flags.DEFINE_integer
_Float, _Bool = flags.DEFINE_float, flags.DEFINE_bool
_FLAGS: dict[str, tuple[Any, str]] = {
    "workload": (_Text, "A name or a file. Default: finewebedu_lm, or on a CPU sotu_lm."),
    "layers": (_Int, "Give the workload's model this many layers."),
    "framework": (_List, "pytorch, jax or both. Default: those installed."),
    "precision": (_List, "Any of `run`'s modes. Default: bf16 and tf32, or without it fp32."),
    "contenders": (_List, "Any of ours, plain and peer (the default), and empty: no training."),
    "devices": (_Int, "How many devices train together. Default: 1, or all of a TPU host's."),
    "batch_size": (_Int, "The global batch size. Default: 16 for each device, or the workload's."),
    "data_dir": (
        _Text,
        "Read data from here, as `run` does. Default: synthetic, but for a .py file.",
    ),
    "output_dir": (_Text, "Where the records go. Default: a new folder in experiments/bench."),
    "repeats": (_Int, "Processes for each row. Default: 3, or 6 with --other_python."),
    "steps": (_Int, "Timed steps in each process. Default: 3 s of them, or 100,000 empty ones."),
    "time_limit_sec": (
        _Float,
        "Stop then. Default: 580, or none with --repeats or --other_python.",
    ),
    "other_python": (_Text, "Take turns with this Python or environment, and compare the two."),
    "eval_precision": (_Text, "The evals' mode. Default: each row's own, if evals can have it."),
    "skip_evals": (_Bool, "Don't measure evals."),
    "torch_compile": (_Bool, "All contenders. Default: as `run`; on for the LM's plain and peer."),
    "reuse_compile_cache": (_Bool, "Start from earlier runs' compiled code: no first-step time."),
    "allow_cpu": (_Bool, "Measure the CPU beside a GPU that can't be used."),
    "profile": (_Bool, "Write a Perfetto trace of five steps beside each record."),
}
_LISTS = {"framework": FRAMEWORKS, "precision": MODES, "contenders": CONTENDERS}


@dataclasses.dataclass(frozen=True)
class Request:
    """A None or an empty list is a default that depends on the machine."""

    workload: str | None
    layers: int | None
    framework: list[str]
    precision: list[str]
    contenders: list[str]
    devices: int | None
    batch_size: int | None
    data_dir: str | None
    output_dir: str | None
    repeats: int | None
    steps: int | None
    time_limit_sec: float | None
    other_python: str | None
    eval_precision: str | None
    skip_evals: bool | None
    torch_compile: bool | None
    reuse_compile_cache: bool | None
    allow_cpu: bool | None
    profile: bool | None
    ours_only: dict[str, Any]

    @property
    def rounds(self) -> int:
        return self.repeats or (6 if self.other_python else 3)


def parse(argv: Sequence[str]) -> Request:
    values, shared = flags.FlagValues(), flags.FlagValues()
    for name, (definer, help_text) in _FLAGS.items():
        definer(name, None, help_text, flag_values=values)
    run_flags.define(shared, OURS_ONLY)
    values.append_flag_values(shared)
    common_flags.parse(values, argv, _USAGE)
    given: dict[str, Any] = {
        name: None if values[name].value == "" else values[name].value for name in _FLAGS
    }
    for name, known in _LISTS.items():
        given[name] = _choices(name, given[name] or [], known)
    if given["eval_precision"]:
        (given["eval_precision"],) = _choices(
            "eval_precision", [given["eval_precision"]], EVAL_MODES
        )
    for name in ("layers", "devices", "batch_size", "repeats", "steps", "time_limit_sec"):
        if given[name] is not None and not 0 < given[name] < math.inf:
            raise UsageError(f"--{name} must be above 0, not {given[name]}.")
    if location := given["other_python"]:
        given["other_python"] = processes.find_python(location)
        if not given["other_python"]:
            raise UsageError(f"--other_python={location} is neither a Python nor an environment.")
    request = Request(**given, ours_only=run_flags.given(shared))
    for framework in request.framework or FRAMEWORKS:
        run_flags.check(Options("", "", framework, **request.ours_only))
    return request


def _choices(flag: str, names: Sequence[str], known: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in names if name))
    for name in names:
        if name not in known:
            raise UsageError(unknown(f"--{flag}", name, known))
    return names
