"""Compiles one step, and reads its memory and what a TPU's compiler made of it."""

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
_PRECISION = re.compile(r"operand_precision=\{(\w+)")
_KERNEL = re.compile(r'%([\w-]+)[.\d]* = .* custom_call_target="tpu_custom_call"')
_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')


def describe(
    lowered: jax.stages.Lowered, limit_bytes: int, resident_bytes: int = 0
) -> dict[str, Any]:
    """One chip's figures. `resident_bytes` are in its memory without being the step's inputs."""
    return compile_and_read(lowered, limit_bytes, resident_bytes, _tpu_details)


def compile_and_read(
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
    return {
        "estimated_cycles": sum(int(cycles) for cycles in _CYCLES.findall(text)),
        "matmuls": _matmuls(text),
        "kernels": sorted(set(_KERNEL.findall(text))),
    }


def _matmuls(text: str) -> dict[str, int]:
    """How many there are at each precision. On a TPU a matmul is a convolution."""
    found = (_PRECISION.search(line) for line in text.splitlines() if " convolution(" in line)
    return dict(sorted(collections.Counter(f[1] if f else "default" for f in found).items()))
