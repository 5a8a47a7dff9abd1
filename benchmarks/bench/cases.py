"""The rows of the table: which there are, in what order they run, and which can't."""

import dataclasses
import itertools
from collections.abc import Sequence

from timetrial.benchmarks.bench.environments import Support
from timetrial.workloads import families

CONTENDERS = ("ours", "plain", "peer", "empty")


@dataclasses.dataclass(frozen=True)
class Case:
    framework: str
    precision: str
    contender: str

    def __str__(self) -> str:
        return f"{self.framework} {self.precision} {self.contender}"

    @property
    def evaluates(self) -> bool:
        """An eval is one more compilation, which the peer and plain bf16 are spared."""
        return self.contender == "ours" or (self.contender == "plain" and self.precision != "bf16")


def all_of(
    frameworks: Sequence[str], precisions: Sequence[str], contenders: Sequence[str]
) -> list[Case]:
    """In the table's order. transformers has no JAX models, so JAX has a peer only on demand."""
    cases = [Case(*parts) for parts in itertools.product(frameworks, precisions, contenders)]
    usual = [case for case in cases if (case.framework, case.contender) != ("jax", "peer")]
    return usual or cases


def urgency(case: Case) -> int:
    """Sorts the headline's rows first, so that a time limit costs the least important ones."""
    if case.precision == "bf16":
        return 0 if case.contender == "ours" else 1
    return {"plain": 0, "ours": 2}.get(case.contender, 3)


def obstacle(case: Case, family: str, support: Support, platform: str) -> str | None:
    """Why the case can't run, in a call that measures on `platform`."""
    if support.problem:
        return support.problem
    if support.platform != platform:
        return f"{case.framework} doesn't see the {platform.upper()}"
    if case.contender == "peer" and case.framework == "jax":
        return "transformers has no JAX models"
    is_ours = case.contender in ("ours", "empty")
    if not (is_ours or families.has_variant(family, case.framework, case.contender)):
        return f"this workload has no {case.contender} model"
    if case.contender == "peer" and not support.has_peer:
        return (
            "transformers is not installed: in timetrial's checkout, run `make peer-env`, "
            "then `.venv-peer/bin/timetrial bench`"
        )
    if case.contender in ("plain", "peer") and case.precision == "tf32" and not support.has_tf32:
        return "this device has no TF32, and only timetrial's model emulates it"
    return None
