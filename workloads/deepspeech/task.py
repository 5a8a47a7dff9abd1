"""Speech, under this model's targets."""

from typing import Any

from timetrial.workloads.deepspeech.built_in import OFFICIAL, TWIN
from timetrial.workloads.speech import task


class Task(task.Task):
    built_in = (OFFICIAL, TWIN)
    official_data = task.librispeech(test_target=0.074143)

    def properties(self) -> dict[str, Any]:
        return super().properties() | {
            "use_tanh": False,
            "layernorm_everywhere": False,
            "enable_residual_connections": True,
            "enable_decoder_layer_norm": True,
        }
