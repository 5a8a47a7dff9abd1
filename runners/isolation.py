"""Runs a function in a fresh process, so that a trial inherits nothing from the one before:
no module state, no compiled code, no warmed-up library and no memory."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from timetrial.common import interrupts
from timetrial.common.errors import CommandError
from timetrial.runners.backends import session

T = TypeVar("T")


class ChildFailed(CommandError):
    """The child has printed its own traceback, if it had one."""

    def __init__(self, exit_code: int) -> None:
        by_signal = exit_code < 0
        how = f"was killed by {signal.Signals(-exit_code).name}" if by_signal else "failed"
        super().__init__(f"the trial's process {how}.")
        self.exit_status = 128 - exit_code if by_signal else exit_code or 1


def call(function: Callable[..., T], *arguments: Any, stop: interrupts.StopRequest) -> T:
    """Returns the value or raises the CommandError. Signals reach both `stop` and the child."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(sender, function, arguments))

    def pass_on(number: int, frame: object) -> None:
        stop.signal = number
        if child.pid is not None and child.is_alive():
            os.kill(child.pid, number)

    with receiver, interrupts.handled_by(pass_on):
        # The child inherits the mask, and holds a Ctrl-C back until it can end without a traceback.
        resource_tracker.ensure_running()  # Starting it would lift the mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            child.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if stop.signal:
            pass_on(stop.signal, None)
        sender.close()
        try:
            replies = [receiver.recv()]
        except EOFError:
            replies = []
        child.join()
    if not replies:
        raise ChildFailed(child.exitcode or 0)
    if isinstance(replies[0], CommandError):
        raise replies[0]
    return replies[0]


def _serve(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            reply = function(*arguments)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        sender.send(reply)
    except CommandError as error:
        sender.send(error)
    except (Exception, KeyboardInterrupt) as error:
        sys.exit(session.report(error))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
