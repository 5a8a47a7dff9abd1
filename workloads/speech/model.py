"""A speech model's scores, which are the same lines in both frameworks.

Its inputs, outputs and targets are each a pair of values and paddings, which are 1 where it ends.
"""

from typing import Any

from timetrial.datasets import references
from timetrial.workloads import laid_out, spec


class Model(laid_out.Model):
    loss_type = spec.LossType.CTC_LOSS
    smooths_labels, ignores_targets = False, True

    def sizes(self, targets: Any) -> Any:
        return (1 - self.in_fp32(targets[1])).sum(-1)

    def scores(self, outputs: Any, batch: Any) -> dict[str, Any]:
        (logits, paddings), targets = outputs, batch["targets"]
        return {
            "loss": self.losses(outputs, targets, 0.0)[0],
            "paths": logits.argmax(-1) * (paddings == 0),
            "ids": targets[0],
            "tokens": self.sizes(targets),
            **references.carried(batch),
        }

    def activation(self, outputs: Any) -> Any:
        return super().activation(outputs[0] if isinstance(outputs, tuple) else outputs)
