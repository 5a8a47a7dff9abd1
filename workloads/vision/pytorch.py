"""An image classifier's batch, in PyTorch."""

from typing import Any

import torch

from timetrial.workloads.pytorch import laid_out
from timetrial.workloads.pytorch.adapter import Workload
from timetrial.workloads.vision import task


class Model(laid_out.Model):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._colours = torch.tensor((task.MEAN, task.STD), device=workload.device)[..., None, None]

    def finish(self, batch: Any) -> Any:
        def channels_first(pixels: torch.Tensor) -> torch.Tensor:
            return pixels.permute(0, 3, 1, 2).contiguous().float()

        if "share" in batch:
            share, classes = batch["share"][:, None], self.shape.classes
            own, other = (
                x[:, None] == torch.arange(classes, device=x.device) for x in batch["targets"]
            )
            targets = share * own + (1 - share) * other
            pixels, before = batch["inputs"]
            rolled = pixels.roll(1, 0)
            rolled[:: len(pixels) // len(before)] = before
            own, other = channels_first(pixels), channels_first(rolled)
            images = other.lerp_(own, share[..., None, None])
        else:
            images, targets = channels_first(batch["inputs"]), batch["targets"]
        mean, std = self._colours
        return {"inputs": images.sub_(mean).div_(std), "targets": targets, "weights": None}
