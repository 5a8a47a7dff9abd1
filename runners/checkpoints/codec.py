"""What a checkpoint needs from a framework: its weights, its arrays and its random state."""

import abc
import hashlib
from typing import Any

import numpy as np

from timetrial.workloads.spec import ParameterContainer

#: A JSON value.
Node = Any
SAMPLE_SIZE = 4099


class Unsavable(Exception):
    """Part of a plug-in's state that no later process could rebuild. The message names it."""


class Codec(abc.ABC):
    """Serves one save, from `begin_save` to `end_save`, or one load."""

    def known(self) -> dict[str, Any]:
        """The parts of the model, which a plug-in's state may refer to without owning them."""
        return {}

    @abc.abstractmethod
    def is_array(self, value: Any) -> bool:
        """Whether `put` takes it."""

    def attributes(self, array: Any) -> dict[str, Any]:
        """What hangs on an array, besides its numbers."""
        return {}

    @abc.abstractmethod
    def sample(self, array: Any) -> np.ndarray:
        """About SAMPLE_SIZE of this process's numbers, evenly spaced, in fp32. Or none at all."""

    def whole_digest(self, array: Any, has_device_axis: bool) -> str | None:
        """The same on all ranks that hold one value, however it is split. None if the rows along
        a leading axis of devices differ."""
        return hashlib.sha256(self.sample(array).tobytes()).hexdigest()

    @abc.abstractmethod
    def held_bytes(self, arrays: list[Any], params: ParameterContainer) -> int:
        """What these take on one device, besides any memory that they share with the weights."""

    def data_addresses(self) -> dict[str, int]:
        """Where each parameter's numbers are in memory, which a plug-in may use as a key."""
        return {}

    def copied_by_loading(self, target: Any) -> set[str]:
        """The attributes that the framework's own `load_state_dict` replaces with copies."""
        return set()

    @abc.abstractmethod
    def begin_save(self, params: ParameterContainer) -> Any:
        """Takes the weights, and returns whatever else `end_load` will need."""

    @abc.abstractmethod
    def put(self, array: Any) -> Node:
        """Raises TypeError for a kind of array that it can't store."""

    @abc.abstractmethod
    def put_bytes(self, content: bytes) -> Node: ...

    @abc.abstractmethod
    def end_save(self) -> dict[str, bytes]: ...

    @abc.abstractmethod
    def begin_load(self, files: dict[str, bytes]) -> None: ...

    @abc.abstractmethod
    def get(self, node: Node, fresh: Any) -> Any:
        """`fresh` is this very array as a new process initialises it, or None."""

    @abc.abstractmethod
    def get_bytes(self, node: Node) -> bytes: ...

    @abc.abstractmethod
    def end_load(self, runtime: Any) -> Any:
        """Returns the parameters."""
