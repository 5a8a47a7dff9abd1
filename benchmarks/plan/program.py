"""Compiles one JAX step for a TPU or a GPU, and reads its memory and its kernels."""

import collections
import math
import re
from collections.abc import Callable
from typing import Any

import jax

from timetrial.benchmarks.plan import costs

_SIZE = r"(\d+(?:\.\d+)?)([BKMGTP])"
# libtpu words it in one of these ways, by the stage at which memory ran out.
_HBM_NEEDED = re.compile(rf"Used {_SIZE} of \S+ hbm|\({_SIZE}\) exceeds available HBM")
_TPU_PRECISION = re.compile(r"operand_precision=\{(\w+)")
_TPU_KERNEL = re.compile(r'%([\w-]+)[.\d]* = .* custom_call_target="tpu_custom_call"')
_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')
_BACKENDS = {"triton": True, "cublas": False}
# With no device, every Triton matmul gets one default tiling, which some shapes don't take.
_UNTILED = "Couldn't find output tile sizes"
_DEFINITION = re.compile(r"^\s*(?:ROOT )?(%\S+) = \(?(\w+)\[", re.MULTILINE)
_MATMUL = re.compile(r' dot\((%[^,]+),| custom-call\((%[^,]+),.*custom_call_target="__cublas')
_CONVOLUTION = re.compile(r' custom-call\((%[^,]+),.*custom_call_target="__cudnn\$conv')
_GPU_PRECISION = re.compile(r'operand_precision(?:=\{|":\[")(\w+)')
_ALGORITHM = re.compile(r'algorithm(?:=|":"ALG_)dot_(\w+)', re.IGNORECASE)
_GPU_KERNEL = re.compile(r'custom_call_target="([^"]+)"|"kind":"(__triton\w*|__cudnn[^"]*)"')
_RECOMPUTED = re.compile(r"^\s*(?:ROOT )?%\S+\.remat\d*(?:\.\d+)? = ", re.MULTILINE)


def describe_on_tpu(
    lowered: jax.stages.Lowered, limit_bytes: int, resident_bytes: int = 0
) -> dict[str, Any]:
    """One chip's figures. `resident_bytes` are in its memory without being the step's inputs."""
    return _compile_and_read(lowered, limit_bytes, resident_bytes, _tpu_details)


def _compile_and_read(
    lowered: jax.stages.Lowered,
    limit_bytes: int,
    resident_bytes: int,
    details: Callable[[str], dict[str, Any]],
    options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`details` reads what is particular to the device from the program's text."""
    try:
        compiled = lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return refusal(str(error))
    text, memory = compiled.as_text() or "", _memory(compiled) | {"resident": resident_bytes}
    total = sum(memory.values())
    return {
        "fits": total <= limit_bytes,
        "memory_bytes": total,
        "memory": memory,
        **details(text),
        "fingerprint": costs.of_compiled(compiled),
    }


def refusal(message: str) -> dict[str, Any]:
    """The result when the compiler gave up for lack of memory."""
    needed = None
    if found := _HBM_NEEDED.search(message):
        number, unit = filter(None, found.groups())
        needed = round(float(number) * 1024 ** "BKMGTP".index(unit))
    reason = message.partition("RESOURCE_EXHAUSTED: ")[2].partition("\n")[0]
    return {"fits": False, "memory_bytes": needed, "compiler_error": reason}


def bytes_per_device(arrays: list[jax.ShapeDtypeStruct]) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def _memory(compiled: jax.stages.Compiled) -> dict[str, int]:
    sizes: Any = compiled.memory_analysis()
    return {
        "arguments": sizes.argument_size_in_bytes,
        "outputs": sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
        "temporaries": sizes.temp_size_in_bytes,
        "code": sizes.generated_code_size_in_bytes,
    }


def _tpu_details(text: str) -> dict[str, Any]:
    """`matmuls` are counted by precision. On a TPU a matmul is a convolution."""
    found = (_TPU_PRECISION.search(line) for line in text.splitlines() if " convolution(" in line)
    matmuls = collections.Counter(match[1] if match else "default" for match in found)
    return {
        "estimated_cycles": sum(int(cycles) for cycles in _CYCLES.findall(text)),
        "matmuls": dict(sorted(matmuls.items())),
        "kernels": sorted(set(_TPU_KERNEL.findall(text))),
    }


def describe_on_gpu(
    lowered: jax.stages.Lowered, limit_bytes: int, resident_bytes: int = 0
) -> dict[str, Any]:
    """The figures with the backend that needs more memory, and under `backends` those of each.

    A real run times two kinds of kernel for each matmul and keeps the faster. With no device to
    time them on, the step is compiled once with each kind winning throughout.
    """
    backends = {}
    for name, triton in _BACKENDS.items():
        options = {"xla_gpu_enable_triton_gemm": triton}
        try:
            backends[name] = _compile_and_read(
                lowered, limit_bytes, resident_bytes, gpu_details, options
            )
        except jax.errors.JaxRuntimeError as error:
            if not triton or _UNTILED not in str(error):
                raise
    worst = max(backends.values(), key=lambda step: (not step["fits"], step["memory_bytes"] or 0))
    recomputed = max(step.get("recomputed", 0) for step in backends.values())
    return worst | {"recomputed": recomputed, "backends": backends}


def gpu_details(text: str) -> dict[str, Any]:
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
        "kernels": sorted({"".join(names).strip("_") for names in _GPU_KERNEL.findall(text)}),
    }


def _instructions(line: str, operand_dtype: str, is_library: bool) -> str:
    """What multiplies: `fp32`, `tf32`, or a narrower type."""
    if algorithm := _ALGORITHM.search(line):
        name = algorithm[1].lower().partition("_")[0]
        return "fp32" if name == "f32" else name
    if operand_dtype != "f32":
        return operand_dtype
    precision = found[1].lower() if (found := _GPU_PRECISION.search(line)) else "default"
    return "tf32" if precision == "default" or (precision == "high" and is_library) else "fp32"
