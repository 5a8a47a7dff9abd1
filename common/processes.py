"""Child processes: `run` starts a program, and `call` a function. Neither leaves it running."""

import atexit
import contextlib
import dataclasses
import gc
import hashlib
import io
import math
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

from timetrial.common import interrupts
from timetrial.common.errors import CommandError

T = TypeVar("T")
#: Between SIGTERM and SIGKILL, for a trial to save a checkpoint and `bench` its records.
GRACE_SEC = 30.0
_POLL_SEC = 0.1
_CLOCK_SLACK_SEC = 2
_TAIL_BYTES = 2**16
_ERROR_LINE = re.compile(
    r"^(?:\[rank\d+\]: )?(?:error: (.+)|([\w.]*(?:Error|Exception|Failed)\b.*))", re.M
)
_starting = threading.Lock()
_children: set[Any] = set()
_to_parent: list[Connection] = []


class Stop:
    """The signal that asked for the programs to be stopped, or 0."""

    signal = 0

    def __call__(self, number: int, frame: object = None) -> None:
        self.signal = self.signal or number

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """For a hang-up too, which doesn't reach a program in a session of its own."""
        hangs_up = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL  # Not under nohup.
        with interrupts.handled_by(self), contextlib.ExitStack() as stack:
            if hangs_up and signal.getsignal(signal.SIGTERM) is self:
                stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, self))
            yield


class ChildFailed(CommandError):
    """The child has printed its own traceback, if it had one."""

    def __init__(self, name: str, exit_code: int) -> None:
        super().__init__(name, exit_code)  # From which pickle builds it again, in a grandparent.
        self.exit_code = exit_code
        self.exit_status = 128 - exit_code if exit_code < 0 else exit_code or 1

    def __str__(self) -> str:
        return f"{self.args[0]} {describe(self.exit_code)}."


def describe(exit_code: int) -> str:
    """How a process ended, to follow its name in a sentence."""
    if exit_code >= 0:
        return f"ended with exit status {exit_code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"


def identity() -> dict[str, Any]:
    """Of this process, for `find`. It doesn't give the machine's name away."""
    return {"host": _host(), "pid": os.getpid(), "started": psutil.Process().create_time()}


def is_elsewhere(process: Mapping[str, Any]) -> bool:
    return process.get("host") != _host()


def find(process: Mapping[str, Any]) -> psutil.Process | None:
    """The process of that `identity`, if it still runs on this machine."""
    with contextlib.suppress(psutil.Error):
        found = None if is_elsewhere(process) else psutil.Process(process["pid"])
        if found and abs(found.create_time() - process["started"]) < _CLOCK_SLACK_SEC:
            return None if found.status() == psutil.STATUS_ZOMBIE else found
    return None


def _host() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:6]


def find_python(location: str) -> str | None:
    """The Python at a path, on PATH or in an environment's folder, or None.

    Links stay unresolved, since a virtual environment's Python is a link to the system's.
    """
    path = os.path.expanduser(location)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    return found and os.path.abspath(found)


def module_command(
    python: str, module: str, ranks: int = 0, rendezvous: Sequence[str] = ()
) -> list[str]:
    """The command that runs a module, under torchrun if `ranks` is given.

    Without torchrun's flags for a `rendezvous`, all ranks are on this host.
    """
    meeting = rendezvous or ("--standalone", "--local-addr=127.0.0.1")
    torchrun = ["-m", "torch.distributed.run", *meeting]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks else []
    # -P: a file in the working folder must not shadow a module.
    return [python, "-P", *launcher, "-m", module]


def run(
    command: Sequence[str],
    log: Path,
    env: Mapping[str, str],
    limit_sec: float = math.inf,
    cwd: Path | None = None,
    stop: Stop | None = None,
) -> int | None:
    """Returns the exit code, or None if the limit or `stop` came first.

    With a `stop`, the program has a session of its own, and SIGTERM comes before the kill.
    Without, it stays in this process group, so that what ends or suspends the group reaches it.
    """
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=stop is not None,
        )
    try:
        deadline = time.monotonic() + limit_sec
        while process.poll() is None and time.monotonic() < deadline and not (stop and stop.signal):
            time.sleep(_POLL_SEC)
        return process.poll()
    finally:
        _end(process, leads_group=stop is not None)


def tail(log: Path) -> tuple[list[str], str]:
    """The error lines near the end of a program's log, and its last line."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        text = file.read().decode(errors="replace")
    errors = ("".join(parts).strip() for parts in _ERROR_LINE.findall(text))
    # torchrun adds an error of its own, which names no cause.
    causes = [line for line in errors if "ChildFailedError" not in line]
    return causes, text.strip().rpartition("\n")[2].strip()


def call(
    function: Callable[..., T],
    *arguments: Any,
    name: str = "the child process",
    abrupt: bool = False,
    **how: Any,
) -> T:
    """One `Child.call` in a fresh process."""
    with contextlib.closing(Child(name, abrupt)) as child:
        return child.call(function, *arguments, **how)


class Child:
    """A process that serves calls, one at a time, from the first until it is closed.

    An `abrupt` one runs no destructor at its end. One that is `forked` starts as a copy of this
    process, which must not have started a framework's threads or devices.
    """

    def __init__(self, name: str, abrupt: bool = False, forked: bool = False) -> None:
        self._name, self._abrupt, self._forked = name, abrupt, forked
        self._process: Any = None

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        stop: interrupts.StopRequest | None = None,
        wait: Callable[[Connection], object] | None = None,
        answer: Callable[[Any], Any] = lambda question: None,
    ) -> T:
        """Returns the value, or raises the CommandError or ChildFailed.

        Signals reach both `stop` and the child. `wait` returns once the connection can be read, or
        raises to have the child killed. `answer` serves the child's calls of `ask_parent`.
        """
        is_new = self._process is None or not self._process.is_alive()
        # The first function goes with the start, the only way for any shared memory that it holds.
        request = pickle.dumps((None if is_new else function, arguments))
        with passing_signals_on(stop) if stop else contextlib.nullcontext():
            try:
                with _holding_back_ctrl_c():
                    if is_new:
                        self._start(function)
                    # On a thread: if the child died before reading it, sending would never return.
                    threading.Thread(target=_send, args=(self._pipe, request), daemon=True).start()
                reply = self._reply(stop, wait, answer)
            except BaseException:
                if self._process is not None:
                    self._process.kill()
                    self.close()
                raise
            finally:
                _children.discard(self._process)
        if isinstance(reply, CommandError):
            raise reply
        return reply

    def close(self) -> None:
        """The next call starts a new process."""
        process, self._process = self._process, None
        if process is not None:
            _children.discard(process)
            try:
                _send(self._pipe, pickle.dumps(None))
                process.join()
            finally:
                process.kill()
                self._pipe.close()

    def _start(self, function: Callable[..., Any]) -> None:
        context: Any = multiprocessing.get_context("fork" if self._forked else "spawn")
        self._pipe, theirs = context.Pipe()
        process = context.Process(
            target=_serve, args=(theirs, function, self._abrupt, self._forked)
        )
        with theirs, contextlib.nullcontext() if self._forked else _without_main(function):
            process.start()
        self._process = process

    def _reply(
        self,
        stop: interrupts.StopRequest | None,
        wait: Callable[[Connection], object] | None,
        answer: Callable[[Any], Any],
    ) -> Any:
        _children.add(self._process)
        if stop and stop.signal > 0:
            os.kill(self._process.pid, stop.signal)
        if wait:
            wait(self._pipe)
        try:
            while isinstance(reply := self._pipe.recv(), _Question):
                self._pipe.send(answer(reply.content))
        except (EOFError, ConnectionError):
            self._process.join()
            raise ChildFailed(self._name, self._process.exitcode or 0) from None
        return reply


def passing_signals_on(stop: interrupts.StopRequest) -> contextlib.AbstractContextManager[None]:
    """To `stop`, and to the children that any thread has running in `call`."""

    def pass_on(number: int, frame: object) -> None:
        stop.signal = number
        for child in list(_children):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, number)

    return interrupts.handled_by(pass_on)


def ask_parent(question: Any) -> Any:
    """In a child of `call`. It waits for the answer."""
    (connection,) = _to_parent
    connection.send(_Question(question))
    return connection.recv()


@dataclasses.dataclass(frozen=True)
class _Question:
    content: Any


@contextlib.contextmanager
def _without_main(function: Callable[..., Any]) -> Iterator[None]:
    """The child would run the caller's script again, which a user's has no guard against."""
    with _starting:
        main = sys.modules["__main__"]
        if function.__module__ != "__main__":
            sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main


def _end(process: "subprocess.Popen[bytes]", leads_group: bool) -> None:
    """With its descendants, which would slow the next program down. torchrun's leave the group."""
    descendants = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
        if leads_group:
            _signal_group(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SEC)
    if leads_group:
        _signal_group(process.pid, signal.SIGKILL)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.wait()


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # It has ended already.
        os.killpg(group, number)


@contextlib.contextmanager
def _holding_back_ctrl_c() -> Iterator[None]:
    """A child inherits the mask, and lifts it once it can end without a traceback."""
    resource_tracker.ensure_running()  # Starting it would lift the mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _send(connection: Connection, arguments: bytes) -> None:
    with contextlib.suppress(OSError):  # The child has gone, which `call` reports.
        connection.send_bytes(arguments)


def _serve(connection: Connection, first: Callable[..., Any], abrupt: bool, forked: bool) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    _to_parent[:] = [connection]
    if forked:  # It has its parent's handlers.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        while request := connection.recv():
            connection.send(_outcome(request[0] or first, request[1]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception:
        sys.exit(traceback.format_exc().rstrip())
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if forked:
            _finish_as_a_program()
    if abrupt:
        os._exit(0)


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        return function(*arguments)
    except CommandError as error:
        return error


def _finish_as_a_program() -> None:
    """A forked child would skip this, and lose what a user's code has yet to write."""
    atexit._run_exitfuncs()
    for each in gc.get_objects():
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):  # It is closed.
                each.flush()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
