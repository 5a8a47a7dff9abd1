"""The program of a data worker: it decodes examples into the memory that its trial sends."""

import mmap
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from timetrial.common import trees

# The thread that feeds the device must never queue for a core behind a worker.
_NICENESS = 5
_POLL_SEC = 0.2
_MOST_MAPPINGS = 16
#: Each loaded split's `decode`, by its key.
_decoders: dict[int, Callable[[int, int], Any]] = {}
#: By inode, with the one that was used last at the end.
_mappings: dict[int, mmap.mmap] = {}


class Channel:
    """One end of the line between a trial and a worker. A request comes with an open file."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self._socket, self.values = end, Connection(os.dup(end.fileno()))

    def send_request(self, file: int, request: Any) -> None:
        socket.send_fds(self._socket, [b"."], [file])
        self.values.send(request)

    def receive_request(self) -> tuple[int, Any]:
        files = socket.recv_fds(self._socket, 1, 1)[1]
        request = self.values.recv()
        return files[0], request

    def close(self) -> None:
        self._socket.close()
        self.values.close()


class Failure(NamedTuple):
    error: BaseException
    traceback: str


def load(memory: mmap.mmap, key: int, spans: Sequence[tuple[int, int]]) -> None:
    """`spans` has a pickled function that makes the examples, and then its arrays' bytes."""
    content, *arrays = (memoryview(memory).toreadonly()[start:end] for start, end in spans)
    _decoders[key] = pickle.loads(content, buffers=arrays)().decode


def decode(
    memory: mmap.mmap, key: int, columns: Any, rows: Sequence[tuple[int, int, int]]
) -> dict[int, Any]:
    """Fills the rows, each given with an index and a seed. Returns the items that don't fit."""
    arrays = {name: column.view(memory) for name, column in trees.named_leaves(columns)}
    expected = [(name, array.shape[1:], array.dtype) for name, array in arrays.items()]
    misfits = {}
    for row, index, seed in rows:
        leaves = trees.named_leaves(item := _decoders[key](index, seed))
        if [(name, leaf.shape, leaf.dtype) for name, leaf in leaves] != expected:
            misfits[row] = item
            continue
        for name, leaf in leaves:
            arrays[name][row] = leaf
    return misfits


def main() -> None:
    descriptor, trial = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_die_with, args=(trial,), daemon=True).start()
    os.nice(_NICENESS)
    channel = Channel(socket.socket(fileno=descriptor))
    try:
        while True:
            channel.values.send(_reply(*channel.receive_request()))
    except (EOFError, OSError):  # The trial has gone.
        os._exit(0)


def _reply(file: int, request: tuple[Any, ...]) -> Any:
    function, *arguments = request
    try:
        return function(_mapped(file), *arguments)
    except Exception as error:
        return Failure(_portable(error), traceback.format_exc())
    finally:
        os.close(file)


def _mapped(file: int) -> mmap.mmap:
    """The trial sends the same few files in turn, and a new mapping faults on every page."""
    inode = os.fstat(file).st_ino
    _mappings[inode] = _mappings.pop(inode) if inode in _mappings else mmap.mmap(file, 0)
    if len(_mappings) > _MOST_MAPPINGS:
        del _mappings[next(iter(_mappings))]
    return _mappings[inode]


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError("".join(traceback.format_exception_only(error)).strip())


def _die_with(trial: int) -> None:
    """The line's end isn't enough: a decoder may hang, and a fork of the trial keeps it open."""
    while os.getppid() == trial:
        time.sleep(_POLL_SEC)
    os._exit(0)
