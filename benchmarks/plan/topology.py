"""The accelerators that a plan is for: devices that JAX can compile for, and not run on."""

import abc
import contextlib
import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from timetrial.common import patching
from timetrial.common.errors import UsageError, unknown
from timetrial.runners.backends import jax_gpus

# With no device to ask for its pool, XLA takes this share of the memory that it is told of.
_SHARE_WITHOUT_DEVICE = 0.8
_KIB, _MIB = 2**10, 2**20


@dataclasses.dataclass(frozen=True)
class Card:
    """A GPU, as its driver describes it."""

    kind: str
    memory_bytes: int
    bytes_per_sec: int
    #: The major part of the compute capability.
    generation: int = 8
    cores: int = 108
    fpus_per_core: int = 64
    clock_ghz: float = 1.41
    shared_bytes_per_core: int = 164 * _KIB
    l2_bytes: int = 40 * _MIB

    def target_config(self, pool_bytes: int) -> str:
        """XLA's GpuTargetConfigProto, as text."""
        device = {
            "cuda_compute_capability": f"{{ major: {self.generation} }}",
            "device_memory_size": int(pool_bytes / _SHARE_WITHOUT_DEVICE),
            "memory_bandwidth": self.bytes_per_sec,
            "l2_cache_size": self.l2_bytes,
            "core_count": self.cores,
            "fpus_per_core": self.fpus_per_core,
            "clock_rate_ghz": self.clock_ghz,
            "shared_memory_per_core": self.shared_bytes_per_core,
            "shared_memory_per_block": 48 * _KIB,
            "shared_memory_per_block_optin": self.shared_bytes_per_core - _KIB,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": 2048,
            "registers_per_block_limit": 2**16,
            "registers_per_core_limit": 2**16,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
        }
        fields = " ".join(f"{name}: {value}" for name, value in device.items())
        return (
            f'platform_name: "CUDA" device_description_str: "{self.kind}" '
            f"dnn_version_info {{ major: 9 minor: 12 }} gpu_device_info {{ {fields} }}"
        )


CARDS = {
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 42_298_834_944, 1_555 * 10**9),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", int(79.1 * 2**30), 2_039 * 10**9),
    "h100": Card(
        "NVIDIA H100 80GB HBM3",
        int(79.1 * 2**30),
        3_352 * 10**9,
        generation=9,
        cores=132,
        fpus_per_core=128,
        clock_ghz=1.98,
        shared_bytes_per_core=228 * _KIB,
        l2_bytes=50 * _MIB,
    ),
}


@dataclasses.dataclass(frozen=True)
class _Chip:
    axes: int
    #: Cloud TPU names a slice by this prefix and its number of cores.
    accelerator: str
    cores: int


_CHIPS = {
    "v4": _Chip(axes=3, accelerator="v4", cores=2),
    "v5e": _Chip(axes=2, accelerator="v5litepod", cores=1),
    "v5p": _Chip(axes=3, accelerator="v5p", cores=2),
    "v6e": _Chip(axes=2, accelerator="v6e", cores=1),
}
_MAX_CHIPS = 8960  # A v5p pod, the largest of these.
_MAX_GPUS = 9999


class Topology(abc.ABC):
    platform: ClassVar[str]
    #: The module that holds JAX's compiler for it.
    _compiler: ClassVar[str]

    @staticmethod
    def parse(text: str) -> "Topology":
        parts = re.fullmatch(r"([\w-]+):([1-9]\d*(?:x[1-9]\d*)*)", text.strip().lower())
        if not parts or len(text) > 100:
            raise UsageError(
                "--topology is a TPU chip and a shape, such as v6e:2x2, or a GPU and a count, such "
                f"as a100-40gb:4, not {text!r}."
            )
        name, sizes = parts[1], tuple(int(size) for size in parts[2].split("x"))
        if name in CARDS:
            if len(sizes) > 1 or sizes[0] > _MAX_GPUS:
                raise UsageError(f"give one count of GPUs, up to {_MAX_GPUS:,}, as in {name}:4.")
            return Gpus(name, sizes[0])
        if name not in _CHIPS:
            sizes_of_it = [card for card in CARDS if card.startswith(name)]
            raise UsageError(unknown("chip", name, sizes_of_it or [*CARDS, *_CHIPS]))
        topology = Slice(name, sizes)
        if len(sizes) != (axes := _CHIPS[name].axes):
            raise UsageError(
                f"a {name} slice has {axes} axes, as in {Slice(name, (2, 2, 1)[:axes])}."
            )
        if topology.chips > _MAX_CHIPS:
            raise UsageError(f"{topology} has more than {_MAX_CHIPS:,} chips, which no slice has.")
        return topology

    def check_compiler(self) -> None:
        package = self._compiler.partition(".")[0]
        if not (importlib.util.find_spec(package) and importlib.util.find_spec(self._compiler)):
            kind = self.platform
            raise UsageError(
                f"JAX's {kind.upper()} compiler is not installed. Run `make {kind}-env` and use "
                f".venv-{kind}/bin/timetrial,\nor install the {kind!r} extra in an environment of "
                "its own."
            )

    @contextlib.contextmanager
    def attached(self) -> Iterator[list[Any]]:
        """Inside, `jax.devices()` is these, since plug-ins build their meshes from it."""
        os.environ.update(self.environment())
        import jax

        devices = self._devices()
        local = [device for device in devices if device.process_index == 0]
        with patching.attributes(
            jax,
            devices=lambda backend=None: list(devices),
            device_count=lambda backend=None: len(devices),
            local_devices=lambda *args, **kwargs: list(local),
            local_device_count=lambda backend=None: len(local),
        ):
            yield devices

    @abc.abstractmethod
    def environment(self) -> dict[str, str]:
        """What must be set before JAX starts."""

    @abc.abstractmethod
    def _devices(self) -> list[Any]: ...


@dataclasses.dataclass(frozen=True)
class Gpus(Topology):
    name: str
    count: int

    platform = "gpu"
    _compiler = "jax_plugins.xla_cuda13"

    def __str__(self) -> str:
        return f"{self.name}:{self.count}"

    @property
    def card(self) -> Card:
        return CARDS[self.name]

    @property
    def pool_bytes(self) -> int:
        """What JAX takes of each card in a run."""
        return int(self.card.memory_bytes * jax_gpus.pool_share())

    def environment(self) -> dict[str, str]:
        return {"JAX_PLATFORMS": "cpu"}

    def _devices(self) -> list[Any]:
        from jax.experimental import topologies

        config = self.card.target_config(self.pool_bytes)
        return topologies.get_topology_desc(
            self.name, "cuda", topology=f"1x1x{self.count}", target_config=config
        ).devices


@dataclasses.dataclass(frozen=True)
class Slice(Topology):
    chip: str
    sizes: tuple[int, ...]

    platform = "tpu"
    _compiler = "libtpu"

    def __str__(self) -> str:
        return f"{self.chip}:{'x'.join(map(str, self.sizes))}"

    @property
    def chips(self) -> int:
        return math.prod(self.sizes)

    def environment(self) -> dict[str, str]:
        """Keeps JAX off any real TPU, and libtpu from asking the cloud's metadata server."""
        chip = _CHIPS[self.chip]
        return {
            "JAX_PLATFORMS": "cpu",
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_ACCELERATOR_TYPE": f"{chip.accelerator}-{self.chips * chip.cores}",
            # Otherwise libtpu takes a machine-wide lock, and leaves its logs in /tmp.
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "TPU_LOG_DIR": os.environ.get("TPU_LOG_DIR", "disabled"),
        }

    def _devices(self) -> list[Any]:
        import jax
        from jax.experimental import topologies

        options: dict[str, Any] = {}
        if _CHIPS[self.chip].cores == 2:  # A TPU VM shows the two as one device.
            options["chip_config_name"] = "megacore"
        if self.chips == 1:
            options["chips_per_host_bounds"] = (1, 1, 1)
        try:
            return topologies.get_topology_desc(str(self), "tpu", **options).devices
        except jax.errors.JaxRuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(f"libtpu has no slice {self}: {cause}") from None
