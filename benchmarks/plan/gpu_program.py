"""Compiles one step for a GPU, and reads what the compiler made of it.

A real run times two kinds of kernel for each matmul and keeps the faster. With no device to time
them on, the step is compiled once with each kind winning throughout.
"""

import collections
import re
from typing import Any

import jax

from timetrial.benchmarks.plan import program

_BACKENDS = {"triton": True, "cublas": False}
# With no device, every Triton matmul gets one default tiling, which some shapes don't take.
_UNTILED = "Couldn't find output tile sizes"
_DEFINITION = re.compile(r"^\s*(?:ROOT )?(%\S+) = \(?(\w+)\[", re.MULTILINE)
_MATMUL = re.compile(r' dot\((%[^,]+),| custom-call\((%[^,]+),.*custom_call_target="__cublas')
_CONVOLUTION = re.compile(r' custom-call\((%[^,]+),.*custom_call_target="__cudnn\$conv')
_PRECISION = re.compile(r'operand_precision(?:=\{|":\[")(\w+)')
_ALGORITHM = re.compile(r'algorithm(?:=|":"ALG_)dot_(\w+)', re.IGNORECASE)
_KERNEL = re.compile(r'custom_call_target="([^"]+)"|"kind":"(__triton\w*|__cudnn[^"]*)"')
_RECOMPUTED = re.compile(r"^\s*(?:ROOT )?%\S+\.remat\d*(?:\.\d+)? = ", re.MULTILINE)


def describe(
    lowered: jax.stages.Lowered, limit_bytes: int, resident_bytes: int = 0
) -> dict[str, Any]:
    """The figures with the backend that needs more memory, and under `backends` those of each."""
    backends = {}
    for name, triton in _BACKENDS.items():
        options = {"xla_gpu_enable_triton_gemm": triton}
        try:
            backends[name] = program.compile_and_read(
                lowered, limit_bytes, resident_bytes, details, options
            )
        except jax.errors.JaxRuntimeError as error:
            if not triton or _UNTILED not in str(error):
                raise
    worst = max(backends.values(), key=lambda step: (not step["fits"], step["memory_bytes"] or 0))
    recomputed = max(step.get("recomputed", 0) for step in backends.values())
    return worst | {"recomputed": recomputed, "backends": backends}


def details(text: str) -> dict[str, Any]:
    """`recomputed` counts the operations that XLA repeats only to make the step fit.

    `matmuls` and `convolutions` are counted by what multiplies, and `matmul_results` by the type
    that is written.
    """
    dtypes = dict(_DEFINITION.findall(text))
    matmuls, results, convolutions = (collections.Counter[str]() for _ in range(3))
    for line in text.splitlines():
        if found := _MATMUL.search(line):
            matmuls[_instructions(line, dtypes[found[1] or found[2]], bool(found[2]))] += 1
            results[_DEFINITION.findall(line)[0][1]] += 1
        elif found := _CONVOLUTION.search(line):
            convolutions[_instructions(line, dtypes[found[1]], is_library=True)] += 1
    return {
        "recomputed": len(_RECOMPUTED.findall(text)),
        "matmuls": dict(sorted(matmuls.items())),
        "matmul_results": dict(sorted(results.items())),
        "convolutions": dict(sorted(convolutions.items())),
        "kernels": sorted({"".join(names).strip("_") for names in _KERNEL.findall(text)}),
    }


def _instructions(line: str, operand_dtype: str, is_library: bool) -> str:
    """What multiplies: `fp32`, `tf32`, or a narrower type."""
    if algorithm := _ALGORITHM.search(line):
        name = algorithm[1].lower().partition("_")[0]
        return "fp32" if name == "f32" else name
    if operand_dtype != "f32":
        return operand_dtype
    precision = found[1].lower() if (found := _PRECISION.search(line)) else "default"
    return "tf32" if precision == "default" or (precision == "high" and is_library) else "fp32"
