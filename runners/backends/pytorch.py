"""The PyTorch side of the trial loop."""

import collections
import datetime
import os
import zlib
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch._dynamo
import torch.distributed as dist

from timetrial.common.errors import UsageError
from timetrial.runners.backends import interface, peers
from timetrial.runners.checkpoints import pytorch_files
from timetrial.runners.options import Options
from timetrial.workloads import pytorch_devices
from timetrial.workloads.lm.workload import LmWorkload

T = TypeVar("T")


class Backend(interface.Backend):
    def __init__(self, options: Options, session: int) -> None:
        self._device = pytorch_devices.device()
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu:
            if self._device.index >= torch.cuda.device_count():
                raise UsageError(
                    f"this node has {torch.cuda.device_count()} GPUs. Lower --nproc_per_node."
                )
            torch.cuda.set_device(self._device)
        self.peers = peers.Peers()
        if pytorch_devices.is_distributed():
            self.peers = _Ranks(self._device, session)
        self._step_ends: collections.deque[torch.cuda.Event] = collections.deque()

    def attach(self, workload: LmWorkload) -> None:
        self.workload = workload
        torch.compiler.reset()
        # With compilation off, a plug-in's own torch.compile is off too.
        torch.compiler.set_stance("default" if workload.compiled else "force_eager")
        # Blocks are compiled one by one, so DDP overlaps with them without splitting a graph.
        torch._dynamo.config.optimize_ddp = False
        # Each shape and precision is a graph of its own, and past the limit a block runs eagerly.
        torch._dynamo.config.recompile_limit = 64
        torch.use_deterministic_algorithms(workload.execution.deterministic)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.manual_seed(seed)

    def keys(self, words: np.ndarray) -> list[Any]:
        return list(words)

    def pace(self, params: Any) -> None:
        if self._on_gpu:
            self._step_ends.append(torch.cuda.current_stream().record_event())
            if len(self._step_ends) >= interface.STEPS_AHEAD:
                self._step_ends.popleft().synchronize()

    def drain(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._device)

    def hold(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        # Reading a GPU tensor later would wait for every step queued since.
        return value.detach().to("cpu", non_blocking=True, copy=True)

    def checksum(self, params: torch.nn.Module) -> str:
        arrays = (p.detach().float().cpu().contiguous().numpy() for p in params.parameters())
        return " ".join(f"{zlib.crc32(array.data):x}" for array in arrays)

    def is_fp32(self, params: torch.nn.Module) -> bool:
        return all(p.dtype == torch.float32 for p in params.parameters())

    def dump(self, params: Any, state: Any, known: dict[str, Any]) -> dict[str, bytes]:
        return pytorch_files.dump(params, state, known)

    def load(
        self, files: dict[str, bytes], params: Any, state: Any, known: dict[str, Any]
    ) -> tuple[Any, Any]:
        return pytorch_files.load(files, params, state, known)

    def start_trace(self, scratch: Path) -> None:
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    def stop_trace(self, scratch: Path) -> Path:
        self._profiler.stop()
        self._profiler.export_chrome_trace(str(scratch / "trace.json.gz"))
        return scratch / "trace.json.gz"

    def accelerator_kind(self) -> str:
        return torch.cuda.get_device_name(self._device)

    def accelerator_peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._device)


class _Ranks(peers.Cluster):
    """Sets up the default process group for DDP and the plug-in, and gloo groups for the runner."""

    def __init__(self, device: torch.device, session: int) -> None:
        timeout = datetime.timedelta(seconds=peers.TIMEOUT_SEC)
        try:
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        except ValueError as error:
            raise UsageError(f"LOCAL_RANK is set, but not by torchrun: {error}") from None
        # torchrun's store outlives a trial and a restart, and still holds their addresses.
        prefix = f"timetrial/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{session}"
        self._failures = dist.PrefixStore(prefix, store.clone())
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.PrefixStore(prefix, store),
            rank=rank,
            world_size=size,
            timeout=timeout,
            device_id=device if on_gpu else None,
        )
        self._groups = [dist.new_group(backend="gloo", timeout=timeout) for _ in range(2)]
        super().__init__(rank, size)

    def gather(self, value: T, background: bool = False) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._groups[background])
        return values

    def post_failure(self, message: str) -> None:
        self._failures.compare_set("failure", "", message)

    def read_failure(self) -> str | None:
        return self._failures.get("failure").decode() if self._failures.check(["failure"]) else None

    def close(self) -> None:
        super().close()
        dist.destroy_process_group()
