"""The short trials that are checked: each family's small model, and how it is run."""

import dataclasses
from pathlib import Path

from timetrial.common.metrics import Metric
from timetrial.workloads import families, family, registry
from timetrial.workloads.task import Task

STEPS, RESUMED_AT, BATCH_SIZE, EVAL_EXAMPLES = 4, 2, 8, 16


def family_names() -> list[str]:
    """Those with attention come first, since their kernels are the likeliest to fail."""
    found = dict.fromkeys(task.family for task in families.built_in().values())
    return [each.name for each in sorted(found, key=lambda f: not f.has_attention)] + ["user"]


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

    def full_size(self) -> Task:
        if tasks := families.tasks_of(family.named(self.family)):
            return tasks[0]
        return registry.find_task(str(Path(__file__).with_name("user_model.py")))

    def is_random_at_full_size(self) -> bool:
        settings, small = self._small().record()["model"], family.named(self.family).small_case
        return any(settings[key] for key in small.random_settings)

    def _small(self) -> Task:
        return (base := self.full_size()).with_config(**base.family.small_case.config)

    def task(self) -> Task:
        task = self._small()
        settings, keys = task.record()["model"], task.family.small_case.random_settings
        return dataclasses.replace(
            task if self.dropout else task.with_config(**{key: 0 * settings[key] for key in keys}),
            name=f"small_{self.family}",
            metric=Metric("loss", higher_is_better=False),
            target=None,
            budget_steps=STEPS,
            eval_every_steps=RESUMED_AT,
            batch_size=BATCH_SIZE,
            eval_batch_size=BATCH_SIZE,
            num_validation_examples=EVAL_EXAMPLES,
            num_eval_train_examples=BATCH_SIZE,
        )
