"""Locks among the processes that fill or use one folder, also on a mount without file locks."""

import contextlib
import errno
import fcntl
import hashlib
import os
import random
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from timetrial.common import patching

#: What `flock` fails with on NFS without its lock daemon, on Lustre without `flock`, and on FUSE.
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}
#: Another machine's claim counts as dead once it has not been renewed for so long.
STALE_SEC = 120.0
_RENEWAL_SEC, _POLL_SEC = 5.0, 0.25
#: Whether another machine's process has been killed can't be told, so its use counts for so long.
USE_SEC = 30 * 86_400
_USE = ".use-"


@contextlib.contextmanager
def held(path: Path, on_wait: Callable[[], object]) -> Iterator[None]:
    """An exclusive lock that ends with its process. It leaves no file once it is released."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            if not _flock(file.fileno(), on_wait):
                break
            # The last holder removed the file that we waited on: lock the one now in its place.
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return
    try:
        with _claimed(path, on_wait):
            yield
    finally:
        path.unlink(missing_ok=True)


class Use:
    """Says that this process reads a folder, until it drops this object or ends."""

    def __init__(self, folder: Path) -> None:
        self.folder, claim = folder, folder / f"{_USE}{_new_name()}"
        claim.touch()
        weakref.finalize(self, _release, claim, os.getpid())


def is_in_use(folder: Path) -> bool:
    """It removes what dead users left. Call it, and make a `Use`, under one lock."""
    for claim in list(folder.glob(f"{_USE}*")):
        machine, process, _ = claim.name.removeprefix(_USE).split("-")
        with contextlib.suppress(FileNotFoundError):
            if machine == _machine():
                is_live = psutil.pid_exists(int(process))
            else:
                is_live = time.time() - claim.stat().st_mtime < USE_SEC
            if not is_live:
                claim.unlink()
    return any(folder.glob(f"{_USE}*"))


def _release(claim: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not a fork of it.
        with contextlib.suppress(OSError):
            claim.unlink()


def for_the_hub() -> contextlib.AbstractContextManager[None]:
    """Hugging Face's client does without locks only if `flock` fails with ENOSYS."""
    real = fcntl.flock

    def flock(file: int, operation: int) -> None:
        try:
            real(file, operation)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise OSError(errno.ENOSYS, error.strerror) from error

    return patching.attributes(fcntl, flock=flock)


def _flock(file: int, on_wait: Callable[[], object]) -> bool:
    """Returns False if the mount has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        on_wait()
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


@contextlib.contextmanager
def _claimed(path: Path, on_wait: Callable[[], object]) -> Iterator[None]:
    """Each process writes a claim beside `path`, and holds the lock if it then sees no other.

    Of two that claim at once, at least one sees the other and steps back. No name is used twice,
    so removing a dead claim can't remove a live one.
    """
    rivals, has_waited = _Rivals(path), False
    while True:
        own = path.with_name(rivals.prefix + _new_name())
        if not rivals.besides(own):
            own.touch()
            if not rivals.besides(own):
                break
            own.unlink()
        if not has_waited:
            has_waited = True
            on_wait()
        time.sleep(_POLL_SEC * (0.5 + random.SystemRandom().random()))
    released = threading.Event()
    renewer = threading.Thread(target=_renew, args=(own, released), daemon=True)
    renewer.start()
    try:
        yield
        if not own.exists():
            raise OSError(errno.ENOLCK, "another machine took over the lock", str(path))
    finally:
        released.set()
        renewer.join()
        own.unlink(missing_ok=True)


def _renew(claim: Path, released: threading.Event) -> None:
    while not released.wait(_RENEWAL_SEC):
        with contextlib.suppress(OSError), claim.open("r+b") as file:
            file.write(uuid.uuid4().bytes)


class _Rivals:
    """Judges claims by their content and by our own clock, since machines' clocks differ."""

    def __init__(self, path: Path) -> None:
        self._folder, self.prefix = path.parent, f".{path.name}.claim-"
        self._first_seen: dict[tuple[Path, bytes], float] = {}

    def besides(self, own: Path) -> bool:
        """Whether there is another live claim. It removes the dead ones."""
        names = [name for name in os.listdir(self._folder) if name.startswith(self.prefix)]
        return any(self._is_live(self._folder / name) for name in names if name != own.name)

    def _is_live(self, claim: Path) -> bool:
        machine, process, _ = claim.name.removeprefix(self.prefix).split("-")
        try:
            since = self._first_seen.setdefault((claim, claim.read_bytes()), time.monotonic())
            is_live = time.monotonic() - since < STALE_SEC
            if machine == _machine():
                status = psutil.Process(int(process)).status()
                # A suspended holder renews nothing, and a process id may be in use again.
                is_live = status == psutil.STATUS_STOPPED or (
                    is_live and status != psutil.STATUS_ZOMBIE
                )
        except (FileNotFoundError, psutil.NoSuchProcess):
            is_live = False
        if not is_live:
            claim.unlink(missing_ok=True)
        return is_live


def _new_name() -> str:
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"


def _machine() -> str:
    """The same for two processes only if a process id means the same to both."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
