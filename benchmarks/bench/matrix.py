"""Turns the flags into rows, with the defaults that suit this machine."""

import itertools
import sys
from typing import Any

from timetrial.benchmarks import result_files
from timetrial.benchmarks.bench import environments
from timetrial.benchmarks.bench.bench_flags import Request
from timetrial.benchmarks.bench.environments import Support
from timetrial.benchmarks.bench.launching import Measurement
from timetrial.benchmarks.bench.rows import Case, Row
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.base.options import Options
from timetrial.runners.trials.checks import idle_gpu
from timetrial.workloads import families, registry
from timetrial.workloads.execution import FRAMEWORKS
from timetrial.workloads.precision import EVAL_MODES
from timetrial.workloads.task import Task


def build(request: Request) -> list[Row]:
    """Each case's rows are neighbours: this Python's, then the other's."""
    named = registry.find_task(request.workload) if request.workload else None
    frameworks = _frameworks(request, named)
    pythons = [sys.executable, *filter(None, [request.other_python])]
    supports = [{name: environments.inspect(p, name) for name in frameworks} for p in pythons]
    # One table has one device: a framework that misses the accelerator isn't run on the CPU.
    best = max(supports[0].values(), key=lambda each: (not each.problem, each.platform != "cpu"))
    platform = best.platform
    task = named or environments.default_task(platform)
    _check_idle_gpus(request, task, platform, supports)
    if request.layers:
        if "layers" not in task.record()["model"]:
            raise UsageError(f"{task.name} has no setting `layers`. Drop --layers.")
        task = task.with_config(layers=request.layers)
    devices = _devices(request.devices, best)
    batch_size = _batch_size(request.batch_size, task, devices)
    location = _data_location(request.data_dir, task, batch_size)

    call = result_files.new_call_id()
    output = Folder.at(request.output_dir or f"experiments/bench/{call}")
    folders = [output / "a", output / "b"] if request.other_python else [output]
    rows = []
    for case in _cases(request, task, frameworks, best):
        flags = _run_flags(request, case) | {"batch_size": batch_size}
        evaluates = case.evaluates and not request.skip_evals
        measurement = Measurement(
            case.contender, task, flags, devices, location, request.steps, evaluates
        )
        for python, folder, support in zip(pythons, folders, supports, strict=True):
            rows.append(Row(case, measurement, python, platform, folder, call))
            if reason := _obstacle(case, task, support[case.framework], platform):
                rows[-1].status, rows[-1].reason = "skipped", reason
    for python, folder in zip(pythons, folders, strict=True):
        own = [row for row in rows if row.folder == folder]
        if not any(row.can_run for row in own):
            raise UsageError(f"{python} can measure nothing: {own[0].reason}.")
    return rows


def _frameworks(request: Request, named: Task | None) -> list[str]:
    asked = request.framework or (named.frameworks() if named else FRAMEWORKS)
    installed, problems = [], []
    for framework in asked:
        try:
            registry.check_framework(framework)
            installed.append(framework)
        except UsageError as error:
            problems.append(error)
    if not installed:
        raise problems[0]
    return request.framework or installed


def _check_idle_gpus(
    request: Request, task: Task, platform: str, supports: list[dict[str, Support]]
) -> None:
    for problem in dict.fromkeys(s.idle_gpu for each in supports for s in each.values()):
        if problem and platform == "cpu":
            idle_gpu.refuse_if_needed(problem, task, bool(request.allow_cpu))
        if problem:
            console.warn(problem)


def _devices(asked: int | None, support: Support) -> int:
    if support.platform == "tpu" and asked not in (None, support.devices):
        raise UsageError(f"JAX uses all {support.devices} of this host's TPUs. Drop --devices.")
    if support.platform == "gpu" and (asked or 1) > support.devices:
        raise UsageError(f"--devices={asked}, and the number of GPUs here is {support.devices}.")
    return asked or (support.devices if support.platform == "tpu" else 1)


def _batch_size(asked: int | None, task: Task, devices: int) -> int:
    size = task.batch_size
    for official in (t for t in families.tasks_of(task.family) if t.group == "algoperf"):
        size = devices * min(size, official.batch_size // 4)  # AlgoPerf runs on four GPUs.
    size = asked or size
    if size % devices:
        raise UsageError(f"--batch_size={size} doesn't divide among {devices} devices.")
    return size


def _data_location(data_dir: str | None, task: Task, batch_size: int) -> str | None:
    if data_dir is None and task.family.synthetic:
        return None
    location = task.locate(data_dir or Options.data_dir)
    # A user's data may load a framework, so it is left to the measuring processes.
    if not task.file and (examples := len(task.open(location).train)) < batch_size:
        raise UsageError(f"the data has {examples:,} training examples. Lower --batch_size.")
    return location


def _cases(request: Request, task: Task, frameworks: list[str], support: Support) -> list[Case]:
    others = [name for name in ("plain", "peer") if _has_model(task, "pytorch", name)]
    contenders = request.contenders or (["ours"] if request.other_python else ["ours", *others])
    precisions = ["bf16", "tf32" if support.has_tf32 else "fp32"]
    if contenders == ["empty"]:  # It multiplies nothing, so one mode tells all.
        precisions = ["fp32"]
    in_table_order = itertools.product(frameworks, request.precision or precisions, contenders)
    cases = [Case(*parts) for parts in in_table_order]
    # transformers has no JAX models, so JAX has a peer only on demand.
    return [case for case in cases if (case.framework, case.contender) != ("jax", "peer")] or cases


def _run_flags(request: Request, case: Case) -> dict[str, Any]:
    flags = request.ours_only if case.contender == "ours" else {}
    own_evals = case.precision if case.precision in EVAL_MODES else None
    return flags | {
        "allow_cpu": bool(request.allow_cpu),
        "framework": case.framework,
        "precision": case.precision,
        "eval_precision": request.eval_precision or own_evals,
        "torch_compile": request.torch_compile,
        # The launcher decides which caches those are.
        "reuse_compile_cache": True,
    }


def _has_model(task: Task, framework: str, contender: str) -> bool:
    """Without a module of its own, a built-in's plain model is ours under `Execution.plain`."""
    if contender == "plain":
        return not task.file
    return task.family.has_module(f"{framework}_{contender}")


def _obstacle(case: Case, task: Task, support: Support, platform: str) -> str | None:
    """Why the case can't run, in a call that measures on `platform`."""
    if support.problem:
        return support.problem
    if support.platform != platform:
        return f"{case.framework} doesn't see the {platform.upper()}"
    if case.contender == "peer" and case.framework == "jax":
        return "transformers has no JAX models"
    is_ours = case.contender in ("ours", "empty")
    if not (is_ours or _has_model(task, case.framework, case.contender)):
        return f"this workload has no {case.contender} model"
    if not is_ours and case.precision not in EVAL_MODES:
        return f"only timetrial's model has {case.precision}"
    if case.contender == "peer" and not support.has_peer:
        return (
            "transformers is not installed: in timetrial's checkout, run `make peer-env`, "
            "then `.venv-peer/bin/timetrial bench`"
        )
    if case.contender in ("plain", "peer") and case.precision == "tf32" and not support.has_tf32:
        return "this device has no TF32, and only timetrial's model emulates it"
    return None
