"""Each slice's structural similarity, on the arrays of either framework.

It only adds and multiplies elementwise, so no precision mode can reach it.
"""

from typing import Any

from timetrial.workloads.unet.shape import SSIM_WINDOW

_UNBIASED = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)


def of(outputs: Any, batch: Any) -> Any:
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


def _window_means(images: Any) -> Any:
    down, across = (side - SSIM_WINDOW + 1 for side in images.shape[1:])
    rows: Any = sum(images[:, n : n + down] for n in range(SSIM_WINDOW))
    return sum(rows[:, :, n : n + across] for n in range(SSIM_WINDOW)) / SSIM_WINDOW**2
