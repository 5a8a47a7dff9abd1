"""`algoperf.pytorch_utils`."""

import torch

from timetrial.workloads import pytorch_devices

__all__ = ["pytorch_setup"]


def pytorch_setup() -> tuple[bool, int, torch.device, int]:
    """Returns `(use_ddp, rank, device, n_gpus)`. Unlike AlgoPerf's, it doesn't turn TF32 on.

    Plug-ins split their work by `rank` and `n_gpus`, so both count across nodes.
    """
    device = pytorch_devices.device()
    n_gpus = pytorch_devices.world_size() if device.type != "cpu" else 0
    return pytorch_devices.is_distributed(), pytorch_devices.rank(), device, n_gpus
