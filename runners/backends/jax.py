"""The JAX side of the trial loop."""

import collections
import contextlib
import importlib
import os
import pickle
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from timetrial.common import machine
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.backends import interface, jax_gpus, jax_inspector, jax_meter
from timetrial.runners.base import console, ranks
from timetrial.runners.base.options import Options
from timetrial.runners.checkpoints import jax_files, jax_regrouping
from timetrial.runners.checkpoints.codec import Codec
from timetrial.runners.checkpoints.regrouping import Move, Regrouper
from timetrial.runners.records.ownership import storage_errors
from timetrial.workloads import jax_devices
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.jax import internals
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.spec import ParameterContainer, RandomState

T = TypeVar("T")
_CACHE = "~/.cache/jax"
# Each output of a program takes a CPU about 10 ms to compile, and a transfer of its own 20 µs.
_KEYS_PER_CALL = 4


def preload() -> None:
    """What every trial would import. It starts no device, so the process can still be forked."""
    importlib.import_module("timetrial.submissions.jax_recipe")


class Backend(interface.Backend):
    inspector_type = jax_inspector.Inspector
    meter_type = jax_meter.Meter

    def __init__(self, options: Options) -> None:
        jax.config.update("jax_enable_compilation_cache", options.reuse_compile_cache)
        if options.reuse_compile_cache and not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
            jax.config.update("jax_compilation_cache_dir", os.path.expanduser(_CACHE))
        self.ranks = _Hosts(options) if options.joins_jax_cluster else ranks.Ranks()
        if jax.process_count() != self.ranks.size:
            raise UsageError(f"this is one of {jax.process_count()} hosts. Add --distributed.")
        if options.reuse_compile_cache and self.ranks.size > 1:
            self._check_cache_is_shared()
        self._keeps_code = options.reuse_compile_cache
        self._step_ends: collections.deque[jax.Array] = collections.deque()
        self._unstack = jax.jit(list)
        self._copy = jax.jit(jnp.copy)

    def _check_cache_is_shared(self) -> None:
        """Only one host writes to it. The others would compile every time, and all would wait."""
        folder = Folder.at(os.environ.get("JAX_COMPILATION_CACHE_DIR") or _CACHE)

        def leave_note() -> str:
            name = f".host-{secrets.token_hex(4)}"
            with storage_errors(f"can't write in the compile cache {folder}"):
                folder.write_bytes(name, b"")
            return name

        name = self.ranks.from_leader(leave_note)
        is_shared = all(self.ranks.gather(folder.has(name)))
        if self.ranks.is_leader:
            folder.remove(name)
            if not is_shared:
                console.warn(
                    f"not every host sees {folder}, so --reuse_compile_cache saves no time. Set "
                    "JAX_COMPILATION_CACHE_DIR to a folder that all hosts share."
                )

    def attach(self, workload: Adapter) -> None:
        self.workload = workload
        if not self._keeps_code:
            jax.clear_caches()
        self.hold(jax_devices.replicate(np.float32(0)))  # Compiles the copy off the clock.

    def keys(self, seeds: np.ndarray) -> list[RandomState]:
        if len(seeds) == 1:
            return [jax.device_put(seeds[0])]
        parts = np.split(seeds, range(_KEYS_PER_CALL, len(seeds), _KEYS_PER_CALL))
        return [key for part in parts for key in self._unstack(part)]

    def place_state(self, optimizer_state: Any, params: ParameterContainer) -> Any:
        """A step returns its state on the mesh. Given it elsewhere, it would compile twice."""
        met = set(map(id, jax.tree.leaves(params)))

        def place(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array):
                return leaf
            # A step can't donate one array twice, as it would if the state held the parameters.
            own = jnp.copy(leaf) if id(leaf) in met else leaf
            met.add(id(leaf))
            return own if own.committed else jax_devices.replicate(own)

        # One flattening and no tree.map, which would sort the plug-in's dicts for nothing.
        leaves, structure = jax.tree.flatten(optimizer_state)
        placed = [place(leaf) for leaf in leaves]
        unchanged = all(new is old for new, old in zip(placed, leaves, strict=True))
        return optimizer_state if unchanged else jax.tree.unflatten(structure, placed)

    def check_placement(self, params: ParameterContainer) -> None:
        workload = cast(JaxWorkload, self.workload)
        replicated = all(leaf.is_fully_replicated for leaf in jax.tree.leaves(params))
        if workload.fsdp and workload.device_count > 1 and replicated:
            raise UsageError("the plug-in's step replicated the parameters. Drop --sharding=fsdp.")

    def pace(self, params: ParameterContainer) -> None:
        # The next step donates the parameters, so the wait is for a copy of a small one.
        self._step_ends.append(self._copy(min(jax.tree.leaves(params), key=np.size)))
        if len(self._step_ends) >= interface.STEPS_AHEAD:
            self._step_ends.popleft().block_until_ready()

    def is_busy(self) -> bool:
        ends: list[Any] = list(self._step_ends)
        return not all(end.is_ready() for end in ends)

    def drain(self) -> None:
        """Every array, since a plug-in may have queued work that the parameters don't need."""
        for array in jax.live_arrays():
            if not array.is_deleted():
                array.block_until_ready()
        jax.effects_barrier()

    def hold(self, value: Any) -> Any:
        return self._copy(value) if isinstance(value, jax.Array) else value

    def checksum(self, params: ParameterContainer) -> str:
        return jax_inspector.checksum(params)

    def weight_types(self, params: ParameterContainer) -> set[str]:
        return {str(leaf.dtype) for leaf in jax.tree.leaves(params)}

    @contextlib.contextmanager
    def timing_compilation(self) -> Iterator[list[tuple[float, float]]]:
        spans = []

        def note(event: str, start_time: float, end_time: float, **unused: Any) -> None:
            if event.startswith("/jax/core/compile/"):
                spans.append((start_time, end_time))

        jax.monitoring.register_event_time_span_listener(note)
        try:
            yield spans
        finally:
            jax.monitoring.unregister_event_time_span_listener(note)

    def threads(self) -> int:
        """XLA's pool has one for each core, unless one of these variables says otherwise."""
        given = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC", "")
        return int(given) if given.isdigit() else machine.usable_cores()

    def codecs(self, first_params: ParameterContainer) -> Callable[[], Codec]:
        return jax_files.Codec

    def regrouper(self, move: Move, params: ParameterContainer) -> Regrouper:
        return jax_regrouping.Regrouper(move, params, cast(JaxWorkload, self.workload))

    def start_trace(self, scratch: Path) -> None:
        jax.profiler.start_trace(scratch, create_perfetto_trace=True)

    def stop_trace(self, scratch: Path) -> Path:
        jax.profiler.stop_trace()
        return next(scratch.rglob("perfetto_trace.json.gz"))

    def accelerator_kind(self) -> str:
        return jax.local_devices()[0].device_kind

    def accelerator_peak_bytes(self) -> int:
        statistics = (device.memory_stats() or {} for device in jax.local_devices())
        return max(entry.get("peak_bytes_in_use", 0) for entry in statistics)


class _Hosts(ranks.Cluster):
    """Talks through the coordinator's key-value store. Rank 0 collects, then publishes."""

    def __init__(self, options: Options) -> None:
        # That service would take SIGTERM away from the runner.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(
                options.coordinator_address,
                options.num_processes,
                options.process_id,
                jax_gpus.local_device_ids(),
                initialization_timeout=ranks.JOIN_TIMEOUT_SEC,
            )
        except ValueError as error:
            raise UsageError(
                f"JAX found no cluster ({error}) Give --coordinator_address, --num_processes "
                "and --process_id."
            ) from None
        self._store: Any = internals.cluster_state().client
        self._rounds = [0, 0]
        # The coordinator runs in process_id 0, which on a TPU slice needn't have process_index 0.
        is_server = internals.cluster_state().process_id == 0
        super().__init__(jax.process_index(), jax.process_count(), is_server)

    def gather(self, value: T, background: bool = False) -> list[T]:
        self._rounds[background] += 1
        channel, number = f"timetrial/{int(background)}", self._rounds[background]
        if not self.is_leader:
            self._set(f"{channel}/{number}/{self.rank}", value)
            return self._get(f"{channel}/{number}/all")
        values = [value, *(self._get(f"{channel}/{number}/{r}") for r in range(1, self.size))]
        self._set(f"{channel}/{number}/all", values)
        self._store.key_value_delete(f"{channel}/{number - 1}/")
        return values

    def _set(self, key: str, value: Any) -> None:
        self._store.key_value_set_bytes(key, pickle.dumps(value))

    def _get(self, key: str) -> Any:
        return pickle.loads(self._store.blocking_key_value_get_bytes(key, 1000 * ranks.TIMEOUT_SEC))

    def post(self, key: str, message: str) -> None:
        with contextlib.suppress(RuntimeError):  # Another rank was first.
            self._store.key_value_set(f"timetrial/notes/{key}/first", message)

    def read(self, key: str) -> str | None:
        notes = self._store.key_value_dir_get(f"timetrial/notes/{key}/")
        return next((text for _, text in notes), None)

    def close(self) -> None:
        super().close()
        jax.distributed.shutdown()
