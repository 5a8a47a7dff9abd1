"""Checkpoints as write-once files: each counts once its commit marker is there, written last.

Nothing is renamed or overwritten, so the same code serves a disk, a mount and a bucket.
"""

import collections
import concurrent.futures
import dataclasses
import hashlib
import re
from collections.abc import Iterable
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.backends.peers import Peers
from timetrial.runners.records.ownership import Claim, storage_errors

FORMAT_VERSION = 1
# Each one waits in memory. Beyond these, the next save waits too, off the clock.
_MAX_UPLOADS = 2


class Damaged(Exception):
    """A committed checkpoint that doesn't match its marker."""


@dataclasses.dataclass(frozen=True, order=True)
class Checkpoint:
    """Sorted by age: a later attempt's checkpoint is newer, whatever its step."""

    attempt: int
    step: int
    marker: str
    folder: Folder = dataclasses.field(compare=False)

    def read(self, rank: int, only: str = "") -> dict[str, bytes]:
        """A rank's files whose names start with `only`, checked against the marker."""
        files = {}
        for name, entry in self.ranks()[rank].items():
            if name.startswith(only):
                try:
                    files[name] = self.folder.read_bytes(entry["file"])
                except FileNotFoundError:
                    raise Damaged(f"{entry['file']} is missing") from None
                if hashlib.sha256(files[name]).hexdigest() != entry["sha256"]:
                    raise Damaged(f"{entry['file']} doesn't match its checksum")
        return files

    def ranks(self) -> list[dict[str, dict[str, str]]]:
        try:
            marker = self.folder.read_json(self.marker)
            if marker["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{self.folder} was written by a newer timetrial. Upgrade it.")
            return [
                {name: {key: entry[key] for key in ("file", "sha256")} for name, entry in r.items()}
                for r in marker["ranks"]
            ]
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"{self.marker} can't be read") from None


def committed(trial: Folder) -> list[Checkpoint]:
    """The trial's checkpoints, newest first."""
    found = []
    for step, folder in _folders(trial):
        for name in folder.names():
            if match := re.fullmatch(r"commit_(\d+)-\w+\.json", name):
                found.append(Checkpoint(int(match[1]), step, name, folder))
    return sorted(found, reverse=True)


def remove_uncommitted(trial: Folder) -> None:
    """Frees the space of saves that were cut short."""
    steps = {checkpoint.step for checkpoint in committed(trial)}
    for step, folder in _folders(trial):
        if step not in steps:
            trial.remove(folder.name)


def _folders(trial: Folder) -> Iterable[tuple[int, Folder]]:
    matches = (re.fullmatch(r"checkpoint_(\d+)", name) for name in trial.names())
    return [(int(match[1]), trial / match[0]) for match in matches if match]


class Writer:
    """Writes checkpoints on a thread, while training goes on."""

    def __init__(self, claim: Claim, peers: Peers, keep_all: bool) -> None:
        self._claim = claim
        self._peers = peers
        self._keep_all = keep_all
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "timetrial-checkpoint")
        self._uploads: collections.deque[concurrent.futures.Future[None]] = collections.deque()

    def start(self, step: int, files: dict[str, bytes]) -> None:
        # Hashed here and not on the thread, where it would take a core from timed training.
        entries = {
            name: {
                "file": f"{self._claim.tag}.rank{self._peers.rank}.{name}",
                "sha256": hashlib.sha256(content).hexdigest(),
            }
            for name, content in files.items()
        }
        self.wait(leave=_MAX_UPLOADS - 1)
        self._uploads.append(self._thread.submit(self._write, step, files, entries))

    def check(self) -> None:
        """Raises the error of an upload that has failed."""
        while self._uploads and self._uploads[0].done():
            self._uploads.popleft().result()

    def wait(self, leave: int = 0) -> None:
        while len(self._uploads) > leave:
            self._uploads.popleft().result()

    def _write(self, step: int, files: dict[str, bytes], entries: dict[str, Any]) -> None:
        trial = self._claim.folder
        folder = trial / f"checkpoint_{step}"
        self._claim.check()
        with storage_errors(f"can't write {folder}", "Earlier checkpoints are intact."):
            try:
                for name, entry in entries.items():
                    folder.write_bytes(entry["file"], files.pop(name))
            except Exception:
                for entry in entries.values():  # On a full disk, leave room for the result.
                    folder.remove(entry["file"])
                raise
            ranks = self._peers.gather(entries, background=True)
            if not self._peers.is_leader:
                return
            self._claim.check()
            marker = {"format_version": FORMAT_VERSION, "step": step, "ranks": ranks}
            folder.write_json(f"commit_{self._claim.tag}.json", marker)
            if not self._keep_all:
                for old in (old for old in committed(trial) if old.step != step):
                    self._claim.check()
                    old.folder.remove(old.marker)
                    trial.remove(old.folder.name)
