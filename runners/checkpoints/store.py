"""Checkpoints as write-once files: each counts once its commit marker is there, written last.

Nothing is renamed or overwritten, so the same code serves a disk, a mount and a bucket.
"""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Callable, Collection

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.records.ownership import storage_errors

FORMAT_VERSION = 1

_MARKER = re.compile(r"commit_((\d+)-\w+)\.json")
#: A rank's file, or the part of one that a killed run left on a disk.
_DATA = re.compile(r"\.?(?:commit_)?(\d+-\w+)\..*")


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


def read_newest(trial: Folder, ranks: Ranks) -> dict[str, bytes] | None:
    """This rank's files of the newest checkpoint that is whole on every rank, if there is any."""
    with storage_errors(f"can't read {trial}"):
        checkpoints = ranks.from_leader(lambda: committed(trial))
    for checkpoint in checkpoints:
        # Each host may have the folder under a path of its own.
        checkpoint = dataclasses.replace(checkpoint, folder=trial / checkpoint.folder.name)
        files, problem = {}, ""
        with storage_errors(f"can't read {checkpoint.folder}"):
            try:
                files = checkpoint.read(ranks.rank)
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
    matches = (re.fullmatch(r"checkpoint_(\d+)", name) for name in trial.names())
    return [(int(match[1]), trial / match[0]) for match in matches if match]
