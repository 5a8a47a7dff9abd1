"""Ends a trial whose step hangs past the budget, or past a signal to stop."""

import contextlib
import faulthandler
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from timetrial.common.errors import CommandError
from timetrial.runners.base.clock import Clock
from timetrial.runners.base.progress import Progress

_POLL_SEC = 0.5
_GRACE_SEC, _GRACE_STEPS = 30.0, 10
_LONGEST_TIMER_SEC = 1e9
_STDERR = 2


class Hung(CommandError):
    """`signal` is the one that the step outlasted, or 0 if it was the budget."""

    def __init__(self, signal_number: int, step: int, grace_sec: float, where: str) -> None:
        past = signal.Signals(signal_number).name if signal_number else "the budget"
        super().__init__(
            f"step {step + 1:,} was still running {grace_sec:g} s past {past}, in {where}. If it "
            "is only slow, raise --grace_sec."
        )
        self.signal = signal_number
        self.exit_status = 128 + signal_number if signal_number else 1


@contextlib.contextmanager
def watching(
    clock: Clock,
    progress: Progress,
    budget_sec: float,
    grace_sec: float | None,
    give_up: Callable[[Hung], NoReturn],
) -> Iterator[None]:
    """`give_up` is called on another thread, once the stuck one's stack has been printed."""
    watched, leaving = threading.get_ident(), threading.Event()
    # Python's handlers wait for the main thread, which may never come back from a library.
    signals, wakeup = socket.socketpair()
    signals.settimeout(_POLL_SEC)
    wakeup.setblocking(False)

    def watch() -> None:
        step, number, since = progress.step, 0, 0.0
        # A resumed trial compiles again, on a clock that is put back afterwards.
        resumed_step, compiling_sec = progress.step, 3 * (progress.first_step_sec or 0)
        while not leaving.is_set():
            grace = grace_sec or max(_GRACE_SEC, round(_GRACE_STEPS * progress.usual_step_sec))
            left = budget_sec + grace - clock.seconds("training")
            left += compiling_sec * (progress.step == resumed_step)
            # For code that holds the interpreter's lock, and so keeps this thread from running.
            last_resort_sec = min(max(left, 0) + _GRACE_SEC, _LONGEST_TIMER_SEC)
            faulthandler.dump_traceback_later(last_resort_sec, exit=True, file=_STDERR)
            if clock.bucket != "training":
                since = time.monotonic()
            elif left < 0 or (number and time.monotonic() - since > grace):
                faulthandler.cancel_dump_traceback_later()
                where = _print_stack(watched)
                give_up(Hung(0 if left < 0 else number, progress.step, grace, where))
            with contextlib.suppress(TimeoutError):
                received = {signal.SIGINT, signal.SIGTERM}.intersection(signals.recv(64))
                if received and not number:
                    step, number, since = progress.step, int(max(received)), time.monotonic()
            if progress.step != step:  # The loop has seen it, or it was for a plug-in's child.
                number = 0

    thread = threading.Thread(target=watch, name="timetrial-watchdog", daemon=True)
    with signals, wakeup, contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup.fileno()))
        thread.start()
        try:
            yield
        finally:
            leaving.set()
            wakeup.send(b"\0")
            thread.join()
            faulthandler.cancel_dump_traceback_later()


def _print_stack(thread: int) -> str:
    """Returns its innermost place."""
    stack = traceback.extract_stack(sys._current_frames()[thread])
    print("The step is here:\n", *stack.format(), sep="", end="", file=sys.stderr)
    return f"{stack[-1].filename}, line {stack[-1].lineno}"
