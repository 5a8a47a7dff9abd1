"""A TPU slice that isn't there: devices that libtpu can compile for, and not run on."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from timetrial.common.errors import UsageError, unknown


@dataclasses.dataclass(frozen=True)
class _Chip:
    axes: int
    #: Cloud TPU names a slice by this prefix and its number of cores.
    accelerator: str
    cores: int
    #: Two cores that a TPU VM shows as one device.
    megacore: bool = False


_CHIPS = {
    "v4": _Chip(axes=3, accelerator="v4", cores=2, megacore=True),
    "v5e": _Chip(axes=2, accelerator="v5litepod", cores=1),
    "v5p": _Chip(axes=3, accelerator="v5p", cores=2, megacore=True),
    "v6e": _Chip(axes=2, accelerator="v6e", cores=1),
}
_MAX_CHIPS = 8960  # A v5p pod, the largest of these.


@dataclasses.dataclass(frozen=True)
class Topology:
    chip: str
    sizes: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "Topology":
        parts = re.fullmatch(r"(\w+):([1-9]\d{0,3}(?:x[1-9]\d{0,3})*)", text.strip().lower())
        if not parts:
            raise UsageError(f"--topology is a chip and a shape, such as v6e:2x2, not {text!r}.")
        if parts[1] not in _CHIPS:
            raise UsageError(unknown("chip", parts[1], _CHIPS))
        topology = cls(parts[1], tuple(int(size) for size in parts[2].split("x")))
        if len(topology.sizes) != (axes := _CHIPS[topology.chip].axes):
            example = cls(topology.chip, (2, 2, 1)[:axes])
            raise UsageError(f"a {topology.chip} slice has {axes} axes, as in {example}.")
        if topology.chips > _MAX_CHIPS:
            raise UsageError(f"{topology} has more than {_MAX_CHIPS:,} chips, which no slice has.")
        return topology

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

    @contextlib.contextmanager
    def attached(self) -> Iterator[list[Any]]:
        """Inside, `jax.devices()` is the slice, since plug-ins build their meshes from it."""
        os.environ.update(self.environment())
        import jax

        devices = self._devices()
        local = [device for device in devices if device.process_index == 0]
        with mock.patch.multiple(
            jax,
            devices=lambda backend=None: list(devices),
            device_count=lambda backend=None: len(devices),
            local_devices=lambda *args, **kwargs: list(local),
            local_device_count=lambda backend=None: len(local),
        ):
            yield devices

    def _devices(self) -> list[Any]:
        import jax
        from jax.experimental import topologies

        options: dict[str, Any] = {}
        if _CHIPS[self.chip].megacore:
            options["chip_config_name"] = "megacore"
        if self.chips == 1:
            options["chips_per_host_bounds"] = (1, 1, 1)
        try:
            return topologies.get_topology_desc(str(self), "tpu", **options).devices
        except jax.errors.JaxRuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(f"libtpu has no slice {self}: {cause}") from None
