"""What one measuring process is asked to do. It travels as JSON, between Python environments."""

import dataclasses
import json
from typing import Any

from timetrial.runners.base.options import Options
from timetrial.workloads import families
from timetrial.workloads.definition import Definition

_LONG_ENOUGH = 1000  # A step hint, where the workload leaves it to a budget.


@dataclasses.dataclass(frozen=True)
class Measurement:
    contender: str
    definition: Definition
    #: The fields of `Options` that are set.
    flags: dict[str, Any]
    devices: int
    #: None stands for synthetic data.
    data_location: str | None
    #: None takes as many as fill a few seconds.
    steps: int | None
    evaluates: bool
    fingerprints: bool = False
    traces: bool = False

    def options(self, experiment_dir: str) -> Options:
        flags: dict[str, Any] = self.flags | {"save_checkpoints": False, "tuning_ruleset": "self"}
        return Options(self.contender, self.definition.name, experiment_dir=experiment_dir, **flags)

    def dumps(self) -> str:
        fields = dataclasses.asdict(self)
        fields["definition"]["step_hint"] = self.definition.step_hint or _LONG_ENOUGH
        if self.definition.family == "lm":  # Release 0.1.0 knows none of these keys.
            for key in ("metric", "family", "file", "budget_steps", "budget_tokens"):
                del fields["definition"][key]
        return json.dumps(fields)

    @classmethod
    def loads(cls, text: str) -> "Measurement":
        fields = json.loads(text)
        return cls(**fields | {"definition": families.from_record(fields["definition"])})
