"""The multiplying operators of one training pass, and the share of them that obeys the mode."""

import collections
import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from timetrial.workloads.formats import Recipe

#: Starts the name of a product of complex numbers, which takes four times the FLOPs.
COMPLEX = "complex_"


@dataclasses.dataclass(frozen=True)
class Operator:
    name: str
    #: What is multiplied: a mode's name, or another type's, such as `fp16`.
    operands: str
    flops: int


def layers(recipe: Recipe, covered: Collection[str], matrices: Iterable[str]) -> dict[str, Any]:
    """For a record: the weights whose products have the recipe's formats, and the other ones."""
    return {
        "formats": {operand: cast.elements.name for operand, cast in recipe.casts.items()},
        "covered": sorted(covered),
        "uncovered": sorted(set(matrices).difference(covered)),
    }


def summarise(operators: Iterable[Operator], mode: str, examples: int) -> dict[str, Any]:
    """For a record. The share is None if the model multiplies nothing."""
    flops = collections.Counter[tuple[str, str]]()
    for operator in operators:
        flops[operator.name, operator.operands] += operator.flops
    total = flops.total()
    in_mode = sum(count for (_, operands), count in flops.items() if operands == mode)
    return {
        "share_in_mode": in_mode / total if total else None,
        "flops_per_example": total / examples,
        "operators": [
            {"operator": name, "operands": operands, "share": count / total}
            for (name, operands), count in (+flops).most_common()
        ],
    }
