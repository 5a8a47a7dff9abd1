"""Writes checkpoints on a thread, while training goes on."""

import collections
import concurrent.futures
import contextlib
import hashlib
from collections.abc import Iterator

from timetrial.common.errors import CommandError
from timetrial.common.storage import Folder
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.checkpoints import store
from timetrial.runners.records.ownership import Claim, storage_errors

# Each one waits in memory. Beyond these, the next save waits too, off the clock.
_MAX_UPLOADS = 2

_Entries = dict[str, dict[str, str]]


class Writer:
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
                    content = {"format_version": store.FORMAT_VERSION, "step": step, "ranks": ranks}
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
                    newest = store.Checkpoint(self._claim.attempt, step, marker, folder)
                    store.keep_only(trial, [newest], self._claim.check)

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
