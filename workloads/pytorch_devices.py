"""Where this PyTorch process runs. Calling these changes no setting."""

import os

import torch
import torch.distributed as dist

__all__ = ["device", "is_distributed", "rank", "world_size"]


def is_distributed() -> bool:
    """Whether `torchrun` started this process. In a trial, a process group then exists."""
    return "LOCAL_RANK" in os.environ


def rank() -> int:
    """This process's rank among all nodes."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """The number of processes, each with one device."""
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    """This process's GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")
