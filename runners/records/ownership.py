"""Who may write a trial's folder: the holder of its highest claim.

A new attempt adds a claim instead of taking a lock, so a killed run leaves nothing to clear.
"""

import contextlib
import dataclasses
import json
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

from timetrial.common import processes
from timetrial.common.errors import CommandError, UsageError
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import numbered

#: A network file system may go on denying for this long that a new file exists.
CACHE_SEC = 60


class Superseded(CommandError):
    """Another run has taken the trial over. This one must write nothing more."""


@dataclasses.dataclass(frozen=True)
class Claim:
    folder: Folder
    #: How many attempts came before: AlgoPerf's preemption count.
    attempt: int
    token: str

    @property
    def tag(self) -> str:
        """Part of the name of each write-once file, so that no two writers share a name."""
        return f"{self.attempt}-{self.token}"

    def check(self) -> None:
        with storage_errors(f"can't read {self.folder}"):
            try:
                token = self.folder.read_json(_name(self.attempt))["token"]
            except (FileNotFoundError, ValueError):
                token = None
            if token != self.token or self.folder.has(_name(self.attempt + 1)):
                raise Superseded(f"another run has taken over {self.folder}, so this one stops.")

    def wait_until_visible(self) -> None:
        """On another host than the one that made the claim."""
        deadline = time.monotonic() + CACHE_SEC
        while True:
            with contextlib.suppress(Superseded):
                return self.check()
            if time.monotonic() > deadline:
                raise UsageError(
                    f"this host doesn't see what rank 0 wrote in {self.folder}. Give an "
                    "--experiment_dir that all hosts share, or pass --nosave_checkpoints."
                )
            time.sleep(0.5)


def attempts(folder: Folder) -> int:
    return max((n + 1 for n, _ in numbered(folder.names(), r"owner_(\d+)\.json")), default=0)


def last_process(folder: Folder, names: Iterable[str]) -> dict[str, Any]:
    """The `processes.identity` of the last attempt, or nothing if it is unknown."""
    for _, name in numbered(names, r"owner_(\d+)\.json")[-1:]:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return folder.read_json(name).get("process", {})
    return {}


def claim(folder: Folder, attempt: int) -> Claim:
    token = secrets.token_hex(4)
    with storage_errors(f"can't write to {folder}", error_type=UsageError):
        try:
            content = {"format_version": 1, "token": token, "process": processes.identity()}
            folder.create(_name(attempt), json.dumps(content).encode())
        except OSError as error:
            # s3fs reports a failed condition as a plain OSError.
            taken = not folder.is_local and folder.has(_name(attempt))
            if taken or isinstance(error, FileExistsError):
                raise UsageError(f"another run has just started in {folder}.") from None
            raise
    return Claim(folder, attempt, token)


@contextlib.contextmanager
def storage_errors(
    what: str, advice: str = "", error_type: type[CommandError] = CommandError
) -> Iterator[None]:
    """Shortens the errors of a disk or a bucket client, whose classes have no common base."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise error_type(f"{what}: {cause.rstrip('.')}. {advice}".strip()) from error


def _name(attempt: int) -> str:
    return f"owner_{attempt}.json"
