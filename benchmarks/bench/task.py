"""What one measuring process is asked to do. It travels as JSON, between Python environments."""

import dataclasses
import json
from typing import Any

from timetrial.runners.options import Options
from timetrial.workloads.lm.definition import DataChoice, Definition, ModelShape


@dataclasses.dataclass(frozen=True)
class Task:
    contender: str
    definition: Definition
    #: The fields of `Options` that are set.
    flags: dict[str, Any]
    devices: int
    #: None stands for synthetic tokens.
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
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Task":
        fields = json.loads(text)
        table = fields.pop("definition")
        table |= {"model": ModelShape(**table["model"]), "data": DataChoice(**table["data"])}
        return cls(definition=Definition(**table), **fields)
