"""What a compiled JAX program does, by the compiler's own account, on any kind of device.

Unlike a timing it repeats exactly, so it shows a change that noise would hide.
"""

import collections
import math
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jax

_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|collective-broadcast"
# Of an asynchronous pair only the second half counts: the first one's type lists its inputs too.
_COLLECTIVE = re.compile(rf" = (?P<result>.+?) (?P<kind>{_KINDS})(?:-done)?\(")
_ARRAY = re.compile(r"\b(?P<dtype>pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<shape>[\d,]*)\]")
_IDS = re.compile(r'\b(?:channel|chain)_id="?\d+')


def of_compiled(compiled: "jax.stages.Compiled") -> dict[str, Any]:
    """`flops`, `bytes_accessed` and `collectives`, for one device. A loop's body counts once.

    The first two are None where the backend has no cost model.
    """
    cost = compiled.cost_analysis() or {}
    return {
        "flops": cost.get("flops"),
        "bytes_accessed": cost.get("bytes accessed"),
        "collectives": collectives(compiled.as_text() or ""),
    }


def collectives(program: str) -> list[dict[str, Any]]:
    """For each `kind` and `dtype`, the `count` of instructions and their results' `bytes`."""
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    sizes: collections.Counter[tuple[str, str]] = collections.Counter()
    chained = set()
    for line in program.splitlines():
        if not (instruction := _COLLECTIVE.search(line.partition(", metadata=")[0])):
            continue
        arrays = list(_ARRAY.finditer(instruction["result"]))
        # A v5e overlaps a collective with a chain of fusions, each of which repeats it.
        if "chain_id=" in line:
            identity = (instruction["kind"], *_IDS.findall(line), *(array[0] for array in arrays))
            if identity in chained:
                continue
            chained.add(identity)
        counts.update({(instruction["kind"], array["dtype"]) for array in arrays})
        for array in arrays:
            elements = math.prod(int(size) for size in array["shape"].split(",") if size)
            sizes[instruction["kind"], array["dtype"]] += elements * int(array["bits"] or 8) // 8
    return [
        {"kind": kind, "dtype": dtype, "count": count, "bytes": sizes[kind, dtype]}
        for (kind, dtype), count in sorted(counts.items())
    ]
