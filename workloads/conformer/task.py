"""Speech, under this model's targets."""

from typing import Any

from timetrial.workloads.conformer.built_in import OFFICIAL, TWIN
from timetrial.workloads.speech import task


class Task(task.Task):
    built_in = (OFFICIAL, TWIN)
    official_data = task.librispeech(test_target=0.052981)

    def properties(self) -> dict[str, Any]:
        return super().properties() | {
            "use_post_layer_norm": True,
            "use_gelu": False,
            "attention_temperature": 1.0,
        }
