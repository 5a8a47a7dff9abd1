"""The U-Net's loss and scores, which are the same lines in both frameworks."""

from typing import Any

from timetrial.workloads import laid_out, spec
from timetrial.workloads.unet import ssim


class Model(laid_out.Model):
    loss_type = spec.LossType.MEAN_ABSOLUTE_ERROR
    smooths_labels, recomputes = False, True

    def losses(self, outputs: Any, targets: Any, label_smoothing: Any) -> tuple[Any, None]:
        return abs(outputs - targets).mean((1, 2)), None

    def scores(self, outputs: Any, batch: Any) -> dict[str, Any]:
        return {
            "loss": self.losses(outputs, batch["targets"], 0)[0],
            "ssim": ssim.of(outputs, batch),
        }

    def activation(self, outputs: Any) -> Any:
        return outputs
