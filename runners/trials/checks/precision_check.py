"""Measures the precision that a run really gets, and keeps a plug-in from changing it."""

import functools
import os
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.runners.base import console
from timetrial.workloads import audit, probe
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.formats import Recipe
from timetrial.workloads.precision import Policy

_LEAST_SHARE = 0.5
_OVERRIDES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "XLA_FLAGS")


def measure(workload: Adapter) -> dict[str, Any]:
    """The `precision` block of a record. Refuses a mode that the device doesn't deliver."""
    error, in_band = _probe(workload, workload.precision)
    with workload.evaluating():
        eval_error, eval_in_band = _probe(workload, workload.eval_precision)
    return {
        "mode": workload.precision.mode,
        "realisation": workload.precision.realisation,
        "matmul_error": error,
        "eval_realisation": workload.eval_precision.realisation,
        "eval_matmul_error": eval_error,
        "in_band": in_band and eval_in_band,
        "bands_confirmed": workload.platform in probe.CONFIRMED_PLATFORMS,
        "attention_kernel": workload.attention_kernel,
        "bf16_reduced_precision_reduction": False,
        "environment": {name: os.environ.get(name) for name in _OVERRIDES},
    }


def audit_model(workload: Adapter) -> dict[str, Any]:
    """The share of the real model's multiplications that obeys the mode, and what they are."""
    mode, task = workload.precision.mode, workload.task
    with task.explaining(f"a training pass in {mode}"):
        found = audit.summarise(workload.operators(), mode, workload.audited_rows)
    if workload.model.warning:
        console.warn(workload.model.warning)
    share, kept_out = found["share_in_mode"], workload.kept_out_of_mode
    if share is None and mode != "fp32":
        raise UsageError(f"the model has no matmul or convolution, so {mode} would change nothing.")
    obeying = (mode, workload.precision.half)
    if recipe := workload.precision.recipe:
        found["layers"] = _layers(workload, recipe)
        share = sum(each["share"] for each in found["operators"] if each["operands"] in obeying)
        mode = f"{mode} or bf16"
    if share is None or share >= _LEAST_SHARE:
        return found
    others = [each for each in found["operators"] if each["operands"] not in obeying][:3]
    problem = f"only {console.percent(share)} of the model's multiplications run in {mode}: " + (
        ", ".join(f"{o['operator']} in {o['operands']} has {o['share']:.0%}" for o in others)
    )
    if others[0]["operator"].startswith(audit.COMPLEX):
        kept_out = f"Complex numbers have no {mode} product here."
        if not share:
            raise UsageError(f"{problem}. {kept_out} Choose --precision=fp32.")
    if task.file and not kept_out:
        raise UsageError(
            f"{problem}.\nTake out the model's own casts and precision settings, or choose the "
            "--precision that it has."
        )
    console.warn(f"{problem}. {kept_out or ''}".rstrip())
    return found


def _layers(workload: Adapter, recipe: Recipe) -> dict[str, Any]:
    if not workload.covered:
        raise UsageError(
            f"{workload.precision.mode} covers no layer of this model, so the run would be one in "
            "bf16. It covers a dense layer or a convolution whose inputs and outputs both come in "
            f"multiples of {recipe.multiple}, but not the output layer or a recurrent one."
        )
    spec = workload.model.parameters
    weights = spec.leaves if workload.framework == "jax" else spec.tensors
    matrices = (name for name in weights if len(weights[name].shape) > 1)
    return audit.layers(recipe, workload.covered, matrices)


def undo_change(workload: Adapter) -> bool:
    """Whether the process-wide matmul setting had been changed. If so, it is put back."""
    if workload.matmul_precision_is_set():
        return False
    workload.set_matmul_precision(workload.precision)
    if not workload.matmul_precision_is_set():
        raise UsageError(
            "the plug-in changed the matmul precision in a way that can't be undone. "
            "Remove that line, and choose the mode with --precision."
        )
    return True


def _probe(workload: Adapter, policy: Policy) -> tuple[float, bool]:
    error = probe.relative_error(functools.partial(workload.matmul, policy=policy))
    if probe.in_band(policy.realisation, error):
        return error, True
    low, high = probe.BANDS[policy.realisation]
    problem = (
        f"a {policy.mode} matmul ({policy.realisation}) has a relative error of {error:.1e}, "
        f"outside {low:.1e} to {high:.1e}. Look for an environment variable that overrides the "
        "precision, such as NVIDIA_TF32_OVERRIDE or ONEDNN_DEFAULT_FPMATH_MODE."
    )
    if workload.platform in probe.CONFIRMED_PLATFORMS:
        raise UsageError(problem)
    console.warn(problem)
    return error, False
