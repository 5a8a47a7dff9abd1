"""A trial's pool of processes that decode examples. All its splits share the pool."""

import concurrent.futures
import contextlib
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from timetrial.common import machine, processes, trees
from timetrial.common.errors import UsageError
from timetrial.datasets import shared_memory, worker

COUNT_VARIABLE = "TIMETRIAL_DATA_WORKERS"
_MOST_WORKERS = 64
# Terminals and schedulers send these to every process, and a trial needs data until it has saved.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # Or glibc hands each image's memory back to the system, and faults it in again.
    **{"MALLOC_TRIM_THRESHOLD_": str(2**26), "MALLOC_MMAP_THRESHOLD_": str(2**24)},
    # A user's file may import a framework.
    **{"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"},
}


class WorkerDied(processes.ChildFailed):
    def __init__(self, name: str, exit_code: int) -> None:
        super().__init__(name, exit_code)
        self.exit_status = 1  # The trial itself had no signal.

    def __str__(self) -> str:
        advice = f" If memory ran out, start fewer with {COUNT_VARIABLE}."
        return super().__str__() + advice * (self.exit_code == -signal.SIGKILL)


def wanted_count() -> int:
    """One for each core of this process's share of the host, unless the user says."""
    if not (given := os.environ.get(COUNT_VARIABLE)):
        return min(machine.cores_per_rank(), _MOST_WORKERS)
    if not given.isdecimal():
        raise UsageError(f"{COUNT_VARIABLE} must be a whole number, or 0 for none, not {given!r}.")
    return int(given)


class Workers:
    """No process starts before the first `load`. Several threads may `decode` at once."""

    def __init__(self) -> None:
        #: It is 0 after `close`.
        self.count = wanted_count()
        self._running: list[tuple[subprocess.Popen[bytes], worker.Channel]] = []
        self._blocks, self._keys = shared_memory.Blocks(), itertools.count()
        self._sending = threading.Lock()
        # One thread, so that replies are taken in the order of the requests.
        self._receiver = concurrent.futures.ThreadPoolExecutor(1, "timetrial-workers")
        self._kill = weakref.finalize(self, _kill, self._running)

    def limit(self, most: int) -> bool:
        """Plans for at most so many workers, unless the user has said or they have started.

        Returns False instead if that leaves under half of them, which threads may beat.
        """
        if self._running or os.environ.get(COUNT_VARIABLE):
            return True
        if 2 * most < self.count:
            return False
        self.count = min(self.count, most)
        return True

    def load(self, make: Callable[[], Any]) -> int:
        """Has each worker call `make` for its examples, and returns their key.

        The workers share one copy of the arrays that `make` holds.
        """
        while len(self._running) < self.count:
            self._running.append(_start())
        arrays: list[pickle.PickleBuffer] = []
        content = pickle.dumps(make, protocol=5, buffer_callback=arrays.append)
        key, spans = next(self._keys), []
        with shared_memory.anonymous_file(0) as file:
            for part in (memoryview(content), *(array.raw() for array in arrays)):
                start = file.seek(shared_memory.aligned(file.tell()))
                spans.append((start, start + file.write(part)))
            file.flush()
            self._ask(file.fileno(), [(worker.load, key, spans)] * len(self._running))
        return key

    def decode(
        self, key: int, like: Any, indices: np.ndarray, seeds: np.ndarray
    ) -> tuple[Any, dict[int, Any]]:
        """A batch of examples like `like`, and by row those that have other shapes or types."""
        columns, size = shared_memory.columns_for(like, len(indices))
        rows = list(zip(range(len(indices)), indices.tolist(), seeds.tolist(), strict=True))
        count, block = min(len(self._running), len(rows)), self._blocks.take(size)
        requests = [(worker.decode, key, columns, rows[first::count]) for first in range(count)]
        replies = self._ask(block.file.fileno(), requests)
        memory = self._blocks.lend(block)
        misfits = {row: item for reply in replies for row, item in reply.items()}
        return trees.apply(lambda column: column.view(memory), columns), misfits

    def close(self) -> None:
        self.count = 0
        self._kill()
        self._receiver.shutdown()
        for _, channel in self._running:
            channel.close()
        self._blocks = shared_memory.Blocks()

    def _ask(self, file: int, requests: Sequence[Any]) -> list[Any]:
        """The first request goes to the first worker, and so on."""
        with self._sending:
            for (_, channel), request in zip(self._running, requests, strict=False):
                with contextlib.suppress(ConnectionError):  # `_receive` tells how it ended.
                    channel.send_request(file, request)
            received = self._receiver.submit(self._receive, len(requests))
        for reply in received.result():
            if isinstance(reply, WorkerDied):
                raise reply
            if isinstance(reply, worker.Failure):
                raise reply.error from RuntimeError(f"in a data worker:\n{reply.traceback}")
        return received.result()

    def _receive(self, count: int) -> list[Any]:
        replies = []
        for process, channel in self._running[:count]:
            try:
                replies.append(channel.values.recv())
            except (EOFError, OSError):
                replies.append(WorkerDied("a data worker", process.wait()))
        return replies


def _start() -> tuple["subprocess.Popen[bytes]", worker.Channel]:
    """A new program, since a fork of a process with a framework's threads may deadlock."""
    ours, theirs = socket.socketpair()
    program = f"import {worker.__name__} as worker; worker.main()"
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # The worker keeps them blocked.
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", program, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": search_path},
        )
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process, worker.Channel(ours)


def _kill(running: Sequence[tuple["subprocess.Popen[bytes]", worker.Channel]]) -> None:
    for process, _ in running:
        process.kill()
    for process, _ in running:
        process.wait()
