"""The iterator of batches that plug-ins draw from."""

import collections
import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import Any

from timetrial.common import trees
from timetrial.datasets.examples import Batch

#: What it holds on the host, unless two batches are more.
MAX_QUEUED_BYTES = 2**28
# Handing work to a thread costs more than reading a small batch, so it reads several at a time.
_MOST_PER_READ = 16
_FAREWELL_SEC = 2


class InputQueue:
    """Reads ahead on a thread, and keeps the next batch on its way to the device.

    `position` counts the batches drawn. One step may draw any number, so it is the only truth
    about the place in the data and the tokens used.
    """

    def __init__(
        self,
        read: Callable[[int], Batch],
        to_device: Callable[[Batch], Any],
        reads_ahead: bool = True,
    ) -> None:
        self._read, self._to_device, self._reads_ahead = read, to_device, reads_ahead
        self._reader = concurrent.futures.ThreadPoolExecutor(1, "timetrial-data")
        self._drawer, self._is_closed = threading.current_thread(), False
        self.wait_sec = 0.0
        self.seek(0)

    def seek(self, position: int) -> None:
        self.position, first = position, self._read(position)
        size = sum(array.nbytes for array in trees.leaves(first))
        self._per_read = min(max(MAX_QUEUED_BYTES // (2 * size), 1), _MOST_PER_READ)
        self._on_host = collections.deque[Batch]()
        self._placed = self._to_device(first)
        if self._reads_ahead:
            self._reading = self._start_reading(position + 1)

    def __iter__(self) -> "InputQueue":
        return self

    def __next__(self) -> Any:
        if self._is_closed:
            raise SystemExit  # Ends a plug-in's thread in silence.
        start, self._drawer = time.perf_counter(), threading.current_thread()
        batch = self._placed
        self.position += 1
        self._placed = self._place(self.position)
        self.wait_sec += time.perf_counter() - start
        return batch

    def close(self) -> None:
        """Waits for a thread that was drawing, which could crash the interpreter as it exits."""
        self._is_closed = True
        if self._drawer is not threading.current_thread():
            self._drawer.join(_FAREWELL_SEC)
        self._reader.shutdown(cancel_futures=True)

    def _place(self, position: int) -> Any:
        if not self._reads_ahead:
            return self._to_device(self._read(position))
        if not self._on_host:
            self._on_host.extend(self._reading.result())
            self._reading = self._start_reading(position + self._per_read)
        return self._to_device(self._on_host.popleft())

    def _start_reading(self, first: int) -> "concurrent.futures.Future[list[Batch]]":
        numbers = range(first, first + self._per_read)
        return self._reader.submit(lambda: [self._read(n) for n in numbers if not self._is_closed])
