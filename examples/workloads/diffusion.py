"""A small diffusion model of scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI)."""

import math

import torch
from torch import nn

from timetrial.workloads import task

DEFINITION = task.Definition(
    metric=task.Metric("loss", higher_is_better=False),
    target=0.3,
    budget_sec=120,
    eval_every_steps=50,
    step_hint=1000,
    batch_size=128,
)


def data(data_dir):
    from sklearn import datasets

    images = datasets.load_digits().data / 8 - 1
    train, held = task.Arrays(images=images[:1500]), task.Arrays(images=images[1500:])
    return {"train": train, "validation": held}


def pytorch_model(width=256):
    """Predicts the noise in an image, given the image and the time."""
    hidden = (nn.Linear(65, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
    return nn.Sequential(*hidden, nn.Linear(width, 64))


def pytorch_objective(model, batch):
    """The squared error of the predicted noise, under a cosine schedule."""
    images = batch["images"]
    time, noise = torch.rand(len(images), 1, device=images.device), torch.randn_like(images)
    angle = time * math.pi / 2
    noisy = angle.cos() * images + angle.sin() * noise
    return (model(torch.cat((noisy, time), dim=1)) - noise).square().mean(dim=1)
