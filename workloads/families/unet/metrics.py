"""The U-Net's loss and structural similarity, on the arrays of either framework."""

import numpy as np

from timetrial.datasets.examples import Data
from timetrial.workloads import spec
from timetrial.workloads.families.unet.config import SSIM_WINDOW
from timetrial.workloads.family import EvalOutputs
from timetrial.workloads.losses import Loss
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.spec import Tensor
from timetrial.workloads.task import Task

_UNBIASED = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
LOSS = Loss(
    type=spec.LossType.MEAN_ABSOLUTE_ERROR,
    compute=lambda outputs, targets, smoothing: (abs(outputs - targets).mean((1, 2)), None),
)


def eval_outputs(loss: Loss, outputs: Tensor, batch: DeviceBatch) -> dict[str, Tensor]:
    return {"loss": loss.compute(outputs, batch["targets"], 0.0)[0], "ssim": ssim(outputs, batch)}


def compute_metrics(task: Task, data: Data, outputs: EvalOutputs) -> dict[str, float]:
    return {name: float(outputs[name].mean(dtype=np.float64)) for name in ("loss", "ssim")}


def ssim(outputs: Tensor, batch: DeviceBatch) -> Tensor:
    """Of each slice. It only adds and multiplies elementwise, so no precision mode reaches it."""
    mean, std, most = (batch[key][:, None, None] for key in ("mean", "std", "volume_max"))
    # In units of the volume's range. The variances come from the normalised images, where they
    # are not the differences of nearly equal numbers.
    offset, scale = (each / (most + (most == 0)) for each in (mean, std))
    x, y = outputs, batch["targets"]
    mean_x, mean_y = _window_means(x), _window_means(y)
    variances = _window_means(x * x + y * y) - mean_x * mean_x - mean_y * mean_y
    covariance = _window_means(x * y) - mean_x * mean_y
    a, b, factor = mean_x * scale + offset, mean_y * scale + offset, _UNBIASED * scale * scale
    luminance = (2 * a * b + 0.01**2) / (a * a + b * b + 0.01**2)
    structure = (2 * factor * covariance + 0.03**2) / (factor * variances + 0.03**2)
    return (luminance * structure).mean((1, 2)).clip(-1, 1)


def _window_means(images: Tensor) -> Tensor:
    down, across = (side - SSIM_WINDOW + 1 for side in images.shape[1:])
    rows: Tensor = sum(images[:, n : n + down] for n in range(SSIM_WINDOW))
    return sum(rows[:, :, n : n + across] for n in range(SSIM_WINDOW)) / SSIM_WINDOW**2
