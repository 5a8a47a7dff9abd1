"""The short trials that are checked: each family's small model, and how it is run."""

import dataclasses
from pathlib import Path
from typing import Any

from timetrial.common.metrics import Metric
from timetrial.workloads import families, registry
from timetrial.workloads.definition import Definition

STEPS, RESUMED_AT, BATCH_SIZE, EVAL_EXAMPLES = 4, 2, 8, 16

_ATTENTION = {"width": 128, "heads": 2, "layers": 1}
_SPEECH = {
    **{"vocab_size": 32, "width": 128, "samples": 10_481, "label_width": 8},
    "batch_norm_decay": 0.5,  # So that a few steps' statistics show in an eval.
}
#: What differs from AlgoPerf's model. The sizes are small, but get the full size's GPU kernels:
#: heads of 64 or 128 numbers, and widths and lengths that tensor cores can take.
MODELS: dict[str, dict[str, Any]] = {
    "lm": _ATTENTION | {"heads": 1, "vocab_size": 1001, "mlp_width": 256, "context": 128},
    "translation": _ATTENTION | {"vocab_size": 128, "mlp_width": 128, "length": 16},
    "conformer": _SPEECH | _ATTENTION,
    "deepspeech": _SPEECH | {"lstm_layers": 1, "ffn_layers": 1},
    "resnet": {"blocks": (1, 1), "classes": 16, "image_size": 48, "width": 16},
    "vit": _ATTENTION | {"image_size": 96, "mlp_width": 256, "classes": 16},
    "unet": {"channels": 16, "levels": 1, "image_size": 32},
    "gnn": {"embed_width": 64, "hidden_widths": (64,), "steps": 1, "outputs": 16},
    "dlrm": {"vocab_size": 1024, "bottom_widths": (64, 32), "top_widths": (128, 64)},
    "user": {},
}
#: The families that draw random numbers at full size.
WITH_DROPOUT = ("translation", "conformer", "deepspeech", "gnn", "user")
_DRAWS = ("dropout_rate", "time_mask_count", "freq_mask_count")


@dataclasses.dataclass(frozen=True)
class Case:
    family: str
    framework: str
    mode: str
    baseline: str = "adamw"
    #: Each kind of device draws its own masks, so such a case has no CPU's values to match.
    dropout: bool = False
    #: On the CPU, with unfused attention and without `torch.compile`.
    is_reference: bool = False

    @property
    def name(self) -> str:
        kind = "reference" if self.is_reference else self.mode
        extras = ["dropout"] * self.dropout + [self.baseline] * (self.baseline != "adamw")
        return "-".join((self.family, self.framework, kind, *extras))

    @property
    def reference(self) -> "Case | None":
        return None if self.dropout else dataclasses.replace(self, mode="fp32", is_reference=True)

    def definition(self) -> Definition:
        task = families.task_class(self.family)
        if task.is_users:
            base = registry.find_definition(str(Path(__file__).with_name("user_model.py")))
            model = {"dropout_rate": 0.1}
        else:
            base = families.built_in()[task.official[0]]
            model = dataclasses.asdict(base.model) | MODELS[self.family]
        if not self.dropout:
            model |= {key: 0 * model[key] for key in _DRAWS if key in model}
        return dataclasses.replace(
            base,
            name=f"small_{self.family}",
            model=task.model_from(model),
            metric=Metric("loss", higher_is_better=False),
            target=None,
            budget_steps=STEPS,
            eval_every_steps=RESUMED_AT,
            batch_size=BATCH_SIZE,
            eval_batch_size=BATCH_SIZE,
            num_validation_examples=EVAL_EXAMPLES,
            num_eval_train_examples=BATCH_SIZE,
        )
