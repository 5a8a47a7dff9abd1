"""An image classifier's batch and its peer, in PyTorch."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import nn

from timetrial.workloads.families.vision import data
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


def preprocess(classes: int, device: torch.device) -> Callable[[DeviceBatch], DeviceBatch]:
    """Normalises the pixels, and applies any mixup."""
    mean, std = torch.tensor((data.MEAN, data.STD), device=device)[..., None, None]

    def preprocess(batch: DeviceBatch) -> DeviceBatch:
        if "share" in batch:
            share, labels = batch["share"][:, None], torch.arange(classes, device=device)
            own, other = (x[:, None] == labels for x in batch["targets"])
            targets = share * own + (1 - share) * other
            pixels, before = batch["inputs"]
            rolled = pixels.roll(1, 0)
            rolled[:: len(pixels) // len(before)] = before
            images = _channels_first(rolled).lerp_(_channels_first(pixels), share[..., None, None])
        else:
            images, targets = _channels_first(batch["inputs"]), batch["targets"]
        return {"inputs": images.sub_(mean).div_(std), "targets": targets, "weights": None}

    return preprocess


def _channels_first(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.permute(0, 3, 1, 2).contiguous().float()


def peer(
    ours: PyTorchModel, network: Callable[[], nn.Module], workload: PyTorchWorkload
) -> PyTorchModel:
    """One of transformers' classifiers in place of ours, compiled if ours would be."""

    def forward(module: nn.Module, batch: DeviceBatch, policy: Policy) -> torch.Tensor:
        with torch.autocast(workload.device.type, torch.bfloat16, policy.mode == "bf16"):
            return module(pixel_values=batch["inputs"]).logits

    def wrap(module: nn.Module) -> nn.Module:
        if workload.compiled:
            module.compile()
        return workload.distribute(module)

    trains = functools.partial(forward, policy=workload.precision)
    return dataclasses.replace(
        ours, network=network, has_own_weights=True, forward=trains, forward_in=forward, wrap=wrap
    )
