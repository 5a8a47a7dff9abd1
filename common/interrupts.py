"""Turns SIGTERM and Ctrl-C into a request to stop at the next safe point."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

# Launchers pass a signal on to children that have already had it from the terminal.
_ECHO_SEC = 2.0


@contextlib.contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old or signal.SIG_DFL)


def unwinding() -> contextlib.AbstractContextManager[None]:
    """Either signal raises SystemExit(128 + its number), so that `finally` blocks run."""
    return handled_by(lambda number, frame: sys.exit(128 + number))


class StopRequest:
    """A signal handler. A second Ctrl-C, some seconds after the first, gives up at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._since = 0.0

    def __call__(self, number: int, frame: FrameType | None = None) -> None:
        if not self.signal:
            self.signal, self._since = int(number), time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SEC:
            raise KeyboardInterrupt
