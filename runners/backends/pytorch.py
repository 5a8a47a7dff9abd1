"""The PyTorch side of the trial loop."""

import collections
import contextlib
import datetime
import importlib
import re
import secrets
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from timetrial.common.errors import CommandError, UsageError
from timetrial.runners.backends import gloo_interface, interface, pytorch_inspector, pytorch_meter
from timetrial.runners.base import ranks
from timetrial.runners.base.options import Options
from timetrial.runners.checkpoints import pytorch_files, pytorch_regrouping
from timetrial.runners.checkpoints.codec import Codec
from timetrial.runners.checkpoints.regrouping import Move, Regrouper
from timetrial.workloads import pytorch_devices
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.pytorch import cpu, internals, shards
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.spec import ParameterContainer, RandomState

T = TypeVar("T")
_OF_SHARDS = re.compile("DTensor|FSDP|torch/distributed/tensor/")


def preload() -> None:
    """What every trial would import. It starts no threads, so the process can still be forked."""
    cpu.keep_freed_memory()
    torch.compiler.reset()
    importlib.import_module("timetrial.submissions.pytorch_recipe")


class Backend(interface.Backend):
    inspector_type = pytorch_inspector.Inspector
    meter_type = pytorch_meter.Meter
    _earlier_peak_bytes = 0

    def __init__(self, options: Options) -> None:
        self._device = pytorch_devices.device()
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu:
            if self._device.index >= torch.cuda.device_count():
                raise UsageError(
                    f"this node has {torch.cuda.device_count()} GPUs. Lower --nproc_per_node."
                )
            torch.cuda.set_device(self._device)
        else:
            cpu.keep_freed_memory()
        self.ranks = ranks.Ranks()
        if pytorch_devices.is_distributed():
            self.ranks = _Torchrun(self._device)
        self._step_ends: collections.deque[torch.cuda.Event] = collections.deque()

    def attach(self, workload: Adapter) -> None:
        self.workload = workload
        torch.compiler.reset()
        # With compilation off, a plug-in's own torch.compile is off too.
        torch.compiler.set_stance("default" if workload.compiled else "force_eager")
        torch.use_deterministic_algorithms(workload.execution.deterministic)
        # cuDNN times its kernels for each shape, so another process may choose others.
        torch.backends.cudnn.benchmark = not workload.execution.deterministic

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch.manual_seed(seed)

    def generator_states(self) -> bytes:
        on_gpu = [torch.cuda.get_rng_state()] if self._on_gpu else []
        own = torch.cat([torch.get_rng_state(), *on_gpu])
        return super().generator_states() + own.numpy().tobytes()

    def keys(self, seeds: np.ndarray) -> list[RandomState]:
        return list(seeds)

    @property
    def _is_sharded(self) -> bool:
        return cast(PyTorchWorkload, self.workload).is_sharded

    def check_placement(self, params: ParameterContainer) -> None:
        if self._is_sharded and shards.mesh_of(params) is None:
            raise UsageError("the plug-in's step replicated the parameters. Drop --sharding=fsdp.")

    def explain(self, error: BaseException) -> None:
        is_unexplained = isinstance(error, Exception) and not isinstance(error, CommandError)
        if not (self._is_sharded and is_unexplained):
            return
        frames = traceback.extract_tb(error.__traceback__)
        if _OF_SHARDS.search(f"{error} {frames[-1].filename}"):
            own = [frame for frame in frames if not frame.filename.startswith(torch.__path__[0])]
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
            raise UsageError(
                f"the plug-in can't work on sharded parameters. In {own[-1].filename}, line "
                f"{own[-1].lineno}: {cause}\nUnder --sharding=fsdp they are DTensors: see "
                "docs/sharding.md. Adapt the plug-in, or drop the flag."
            ) from error

    def pace(self, params: ParameterContainer) -> None:
        if self._on_gpu:
            self._step_ends.append(torch.cuda.current_stream().record_event())
            if len(self._step_ends) >= interface.STEPS_AHEAD:
                self._step_ends.popleft().synchronize()

    def is_busy(self) -> bool:
        return not all(end.query() for end in list(self._step_ends))

    def drain(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._device)

    def hold(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if isinstance(value, DTensor):
            value = value.full_tensor()
        # Reading a GPU tensor later would wait for every step queued since.
        return value.detach().to("cpu", non_blocking=True, copy=True)

    def checksum(self, params: torch.nn.Module) -> str:
        return pytorch_inspector.checksum(params)

    def weight_types(self, params: torch.nn.Module) -> set[str]:
        return {str(p.dtype).removeprefix("torch.") for p in params.parameters() if p.requires_grad}

    @contextlib.contextmanager
    def timing_compilation(self) -> Iterator[list[tuple[float, float]]]:
        starts, spans = [], []

        def start(unused: Any) -> None:
            starts.append(time.monotonic())

        def end(unused: Any) -> None:
            spans.append((starts.pop(), time.monotonic()))

        with internals.around_compiling(start, end):
            yield spans

    def threads(self) -> int:
        return torch.get_num_threads()

    def codecs(self, first_params: ParameterContainer) -> Callable[[], Codec]:
        return lambda: pytorch_files.Codec(first_params)

    def regrouper(self, move: Move, params: ParameterContainer) -> Regrouper:
        return pytorch_regrouping.Regrouper(move, params, self._is_sharded)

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
        return max(self._earlier_peak_bytes, torch.cuda.max_memory_allocated(self._device))

    @contextlib.contextmanager
    def uncounted_memory(self) -> Iterator[None]:
        if self._on_gpu:
            self._earlier_peak_bytes = self.accelerator_peak_bytes()
        yield
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)


class _Torchrun(ranks.Cluster):
    """Sets up the default process group for DDP and the plug-in, and gloo groups for the runner."""

    def __init__(self, device: torch.device) -> None:
        try:
            joining = datetime.timedelta(seconds=ranks.JOIN_TIMEOUT_SEC)
            store, rank, size = next(dist.rendezvous("env://", timeout=joining))
            prefix = _agree_on_prefix(store, rank, size)
        except ValueError as error:
            raise UsageError(f"LOCAL_RANK is set, but not by torchrun: {error}") from None
        except (dist.DistError, TimeoutError) as error:
            raise CommandError(f"not every rank has started: {error}") from None
        timeout = datetime.timedelta(seconds=ranks.TIMEOUT_SEC)
        store.set_timeout(timeout)
        self._notes = dist.PrefixStore(prefix, store.clone())
        gloo_interface.choose(dist.PrefixStore(prefix, store), rank, size)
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
        super().__init__(rank, size, is_server=rank == 0)

    def gather(self, value: T, background: bool = False) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._groups[background])
        return values

    def post(self, key: str, message: str) -> None:
        self._notes.compare_set(key, "", message)

    def read(self, key: str) -> str | None:
        return self._notes.get(key).decode() if self._notes.check([key]) else None

    def close(self) -> None:
        super().close()
        dist.destroy_process_group()


def _agree_on_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A part of the store that is new, however often each node has restarted.

    torchrun's store outlives a trial and a restart, and still holds their addresses.
    """
    own = f"timetrial/{secrets.token_hex(8)}"
    if rank > 0:
        store.set(f"timetrial/asking/{rank}", own)
        prefix = store.get(own).decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    deadline = time.monotonic() + ranks.JOIN_TIMEOUT_SEC
    while (joined := 1 + store.add(f"{own}/joined", 0)) < size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{joined} of {size} after {ranks.JOIN_TIMEOUT_SEC} s.")
        for key in (f"timetrial/asking/{other}" for other in range(1, size)):
            if store.check([key]):  # An answer to an earlier process's question does no harm.
                store.set(store.get(key).decode(), own)
        time.sleep(0.05)
    return own
