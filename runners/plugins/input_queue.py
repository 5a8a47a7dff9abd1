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
_POLL_SEC = 0.001


class InputQueue:
    """Reads ahead on a thread, and keeps the next batch on its way to the device.

    `position` counts the batches drawn. One step may draw any number, so it is the only truth
    about the place in the data and the tokens used. `wait_sec` is all the time spent in drawing,
    and `take_stall_sec` gives the part in which the device had no step left and a batch was late.

    `send` starts a batch's copy a draw ahead, and `receive` makes the batch of its result.
    With `overlaps`, two reads run at once, so that workers go straight from one to the next.
    """

    def __init__(
        self,
        read: Callable[[int], Batch],
        send: Callable[[Batch], Any],
        reads_ahead: bool = True,
        overlaps: bool = False,
        is_device_busy: Callable[[], bool] = lambda: False,
        receive: Callable[[Any], Any] = lambda sent: sent,
    ) -> None:
        self._read, self._reads_ahead = read, reads_ahead
        self._send, self._receive = send, receive
        self._overlaps, self._is_device_busy = overlaps, is_device_busy
        self._reader = concurrent.futures.ThreadPoolExecutor(1 + overlaps, "timetrial-data")
        self._reading = collections.deque["concurrent.futures.Future[list[Batch]]"]()
        self._drawer, self._is_closed = threading.current_thread(), False
        self.wait_sec = self._stall_sec = 0.0
        self.seek(0)

    def seek(self, position: int) -> None:
        while self._reading:
            self._reading.pop().cancel()
        self.position, first = position, self._read(position)
        size = sum(array.nbytes for array in trees.leaves(first))
        half = min(max(MAX_QUEUED_BYTES // (2 * size), 1), _MOST_PER_READ)
        self._per_read, reads = (1, 2 * half) if self._overlaps else (half, 1)
        self._on_host = collections.deque[Batch]()
        #: The batch at `position`, on the host. The plug-in's may share its memory.
        self.upcoming = first
        self._placed, self._unread = self._send(first), position + 1
        for _ in range(reads if self._reads_ahead else 0):
            self._start_reading()

    def __iter__(self) -> "InputQueue":
        return self

    def __next__(self) -> Any:
        if self._is_closed:
            raise SystemExit  # Ends a plug-in's thread in silence.
        start, self._drawer = time.perf_counter(), threading.current_thread()
        batch = self._receive(self._placed)
        self.position += 1
        self.upcoming = self._fetch(self.position)
        self._placed = self._send(self.upcoming)
        self.wait_sec += time.perf_counter() - start
        return batch

    def take_stall_sec(self) -> float:
        """Since the last call."""
        seconds, self._stall_sec = self._stall_sec, 0.0
        return seconds

    def close(self) -> None:
        """Waits for a thread that was drawing, which could crash the interpreter as it exits."""
        self._is_closed = True
        if self._drawer is not threading.current_thread():
            self._drawer.join(_FAREWELL_SEC)
        self._reader.shutdown(cancel_futures=True)

    def _fetch(self, position: int) -> Batch:
        if not self._reads_ahead:
            start, batch = time.perf_counter(), self._read(position)
            self._stall_sec += 0 if self._is_device_busy() else time.perf_counter() - start
            return batch
        if not self._on_host:
            self._wait_for(self._reading[0])
            self._on_host.extend(self._reading[0].result())
            self._reading.popleft()
            self._start_reading()
        return self._on_host.popleft()

    def _wait_for(self, read: "concurrent.futures.Future[list[Batch]]") -> None:
        """The host runs ahead of the device, so its waiting costs nothing until that is idle."""
        while not read.done() and self._is_device_busy():
            concurrent.futures.wait([read], _POLL_SEC)
        if not read.done():
            start = time.perf_counter()
            concurrent.futures.wait([read])
            self._stall_sec += time.perf_counter() - start

    def _start_reading(self) -> None:
        numbers = range(self._unread, self._unread + self._per_read)
        self._unread = numbers.stop
        self._reading.append(
            self._reader.submit(lambda: [self._read(n) for n in numbers if not self._is_closed])
        )
