"""DLRM's loss and scores, which are the same lines in both frameworks."""

from typing import Any

from timetrial.workloads import laid_out, spec


class Model(laid_out.Model):
    loss, loss_type = "binary_cross_entropy", spec.LossType.SIGMOID_CROSS_ENTROPY
    smooths_labels = False

    def losses(self, outputs: Any, targets: Any, label_smoothing: Any) -> tuple[Any, None]:
        return super().losses(outputs.reshape(-1), targets.reshape(-1), 0.0)[0], None

    def weights_for(self, mask: Any, losses: Any) -> Any:
        return super().weights_for(mask.reshape(-1), losses)

    def scores(self, outputs: Any, batch: Any) -> dict[str, Any]:
        return {"loss": self.losses(outputs, batch["targets"], 0.0)[0]}
