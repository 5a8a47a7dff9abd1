"""Checkpoints as write-once files: each counts once its commit marker is there, written last.

Nothing is renamed or overwritten, so the same code serves a disk, a mount and a bucket.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Callable, Collection, Iterator

from timetrial.common.errors import CommandError, UsageError
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import numbered
from timetrial.runners.base import console
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.records.ownership import Claim, storage_errors

FORMAT_VERSION = 1

_MARKER = re.compile(r"commit_((\d+)-\w+)\.json")
#: A rank's file, or the part of one that a killed run left on a disk.
_DATA = re.compile(r"\.?(?:commit_)?(\d+-\w+)\..*")
# Each one waits in memory. Beyond these, the next save waits too, off the clock.
_MAX_UPLOADS = 2

_Entries = dict[str, dict[str, str]]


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
        files, ranks = {}, self.ranks()
        if rank >= len(ranks):
            raise Damaged(f"{self.marker} has nothing for rank {rank}")
        for name, entry in ranks[rank].items():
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
        for match in filter(None, map(_MARKER.fullmatch, folder.names())):
            with contextlib.suppress(FileNotFoundError):  # A live run has just removed it.
                # On a mount, a kill between opening and writing leaves an empty file.
                if folder.is_disk or folder.fs.size(folder.file(match[0])):
                    found.append(Checkpoint(int(match[2]), step, match[0], folder))
    return sorted(found, reverse=True)


def read_newest(
    trial: Folder, ranks: Ranks, read: Callable[[Checkpoint], dict[str, bytes]]
) -> dict[str, bytes] | None:
    """What `read` makes of the newest checkpoint that is whole on every rank, if there is any."""
    with storage_errors(f"can't read {trial}"):
        checkpoints = ranks.from_leader(lambda: committed(trial))
    for checkpoint in checkpoints:
        # Each host may have the folder under a path of its own.
        checkpoint = dataclasses.replace(checkpoint, folder=trial / checkpoint.folder.name)
        files, problem = {}, ""
        with storage_errors(f"can't read {checkpoint.folder}"):
            try:
                files = read(checkpoint)
            except Damaged as damage:
                problem = str(damage)
        if not (problem := max(ranks.gather(problem))):
            return files
        if ranks.is_leader:
            console.warn(f"{checkpoint.folder} is damaged: {problem}. Trying the one before.")
    if checkpoints:
        raise UsageError(f"every checkpoint in {trial} is damaged. Start again with --overwrite.")
    return None


def keep_only(trial: Folder, kept: Collection[Checkpoint], check: Callable[[], None]) -> None:
    """Removes the other checkpoints, and what saves that were cut short have left.

    `check` is called between listing a folder and removing from it. It raises if another run
    has taken over, whose files those could be.
    """
    for step, folder in _folders(trial):
        tags = {_tag(checkpoint.marker) for checkpoint in kept if checkpoint.step == step}
        doomed = [name for name in folder.names() if _tag(name) not in (None, *tags)]
        # Markers first, so that a kill leaves no checkpoint with part of its files.
        for name in sorted(doomed, key=lambda name: not _MARKER.fullmatch(name)):
            check()
            folder.remove(name)
        if not tags and not folder.names():
            check()
            trial.remove(folder.name)


def _tag(name: str) -> str | None:
    match = _DATA.fullmatch(name)
    return match[1] if match else None


def _folders(trial: Folder) -> list[tuple[int, Folder]]:
    return [(step, trial / name) for step, name in numbered(trial.names(), r"checkpoint_(\d+)")]


class Writer:
    """Writes checkpoints on a thread, while training goes on."""

    def __init__(self, claim: Claim, ranks: Ranks, keep_all: bool) -> None:
        self._claim = claim
        self._ranks = ranks
        self._keep_all = keep_all
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "timetrial-checkpoint")
        self._uploads: collections.deque[concurrent.futures.Future[None]] = collections.deque()

    def start(self, step: int, files: dict[str, bytes]) -> None:
        """Every rank calls it. A file that several ranks have alike is written by the first."""
        # Hashed here and not on the thread, where it would take a core from timed training.
        own = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        first: dict[tuple[str, str], str] = {}
        entries: list[_Entries] = []
        for rank, digests in enumerate(self._ranks.gather(own)):
            entries.append({})
            for name, digest in digests.items():
                file = first.setdefault((name, digest), self._file(rank, name))
                entries[rank][name] = {"file": file, "sha256": digest}
        named = {self._file(self._ranks.rank, name): content for name, content in files.items()}
        to_write = {file: content for file, content in named.items() if file in first.values()}
        self.wait(leave=_MAX_UPLOADS - 1)
        self._uploads.append(self._thread.submit(self._save, step, to_write, entries))

    def check(self) -> None:
        """Raises the error of an upload that has failed."""
        while self._uploads and self._uploads[0].done():
            self._uploads.popleft().result()

    def wait(self, leave: int = 0) -> None:
        while len(self._uploads) > leave:
            self._uploads.popleft().result()

    def _file(self, rank: int, name: str) -> str:
        return f"{self._claim.tag}.rank{rank}.{name}"

    def _save(self, step: int, files: dict[str, bytes], ranks: list[_Entries]) -> None:
        trial, marker = self._claim.folder, f"commit_{self._claim.tag}.json"
        folder, names = trial / f"checkpoint_{step}", list(files)
        try:
            with self._together(folder):
                self._claim.check()
                for name in names:
                    folder.write_bytes(name, files.pop(name))
            with self._together(folder):
                if self._ranks.is_leader:
                    self._claim.check()
                    content = {"format_version": FORMAT_VERSION, "step": step, "ranks": ranks}
                    names.insert(0, marker)
                    folder.write_json(marker, content)
        except CommandError:
            with contextlib.suppress(Exception):  # On a full disk, leave room for the result.
                for name in names:
                    folder.remove(name)
            raise
        if not self._keep_all:
            with self._together(trial):
                if self._ranks.is_leader:
                    newest = Checkpoint(self._claim.attempt, step, marker, folder)
                    keep_only(trial, [newest], self._claim.check)

    @contextlib.contextmanager
    def _together(self, folder: Folder) -> Iterator[None]:
        """Waits for every rank's thread, and raises on all of them if one has failed."""
        failure = None
        try:
            with storage_errors(f"can't write {folder}", "The last checkpoint is intact."):
                yield
        except CommandError as error:
            failure = error
        for outcome in self._ranks.gather(failure, background=True):
            if outcome is not None:
                raise outcome
