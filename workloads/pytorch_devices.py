"""Where this PyTorch process runs. Calling these changes no setting."""

import os

import torch
import torch.distributed as dist

__all__ = ["device", "is_distributed", "rank", "world_size"]


def is_distributed() -> bool:
    """Returns whether `torchrun` started this process. A trial then has a process group."""
    return "LOCAL_RANK" in os.environ


def rank() -> int:
    """Returns this process's rank among all nodes, or 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """Returns the number of processes on all nodes. Each process has one device."""
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    """Returns this process's GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")
