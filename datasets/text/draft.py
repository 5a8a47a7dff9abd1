"""A data set in the making, on a local disk, with checkpoints to continue from.

Training tokens go straight into shards. Validation documents wait in an SQLite file, which
sorts them on disk at the end and commits them together with each checkpoint.
"""

import dataclasses
import json
import os
import sqlite3
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from timetrial.datasets.text import manifest, verification
from timetrial.datasets.text.manifest import PROGRESS, Split, shard_name
from timetrial.datasets.text.tokenization import Position

_SCHEMA = """
PRAGMA page_size = 32768;
CREATE TABLE IF NOT EXISTS validation (number INTEGER PRIMARY KEY, key BLOB, tokens BLOB);
CREATE TABLE IF NOT EXISTS checkpoints (inputs TEXT, progress TEXT);
"""


@dataclasses.dataclass
class Progress:
    part: int = 0
    documents: int = 0
    train_documents: int = 0
    train_bytes: int = 0
    train_crc: int = 0
    validation_documents: int = 0
    validation_bytes: int = 0
    is_cut: bool = False  # A limit on the tokens has left documents out.
    shared_documents: int = 0  # Training documents that the source's own validation split has too.


class Draft:
    """Opens at its latest checkpoint that still holds, or empty.

    `inputs[i]` is a digest of the options and of parts 0 to i, so the work done before a file
    that has since been changed, say to mend a malformed line, is kept.
    """

    def __init__(self, folder: Path, itemsize: int, inputs: Sequence[str]) -> None:
        self._folder = folder
        self._itemsize = itemsize
        self._inputs = inputs
        self._shard_bytes = manifest.SHARD_TOKENS * itemsize
        try:
            self.progress = self._open()
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.OperationalError):  # The disk's fault, not the file's.
                raise
            self._database.close()
            (folder / PROGRESS).unlink()
            self.progress = self._open()
        self._train = _ShardWriter(folder, "train", self._shard_bytes, self.progress.train_bytes)
        # A source's own validation documents come first, with an empty key.
        own = self._database.execute("SELECT tokens FROM validation WHERE length(key) = 0")
        self._held_out = {hash(tokens) for (tokens,) in own}

    @property
    def position(self) -> Position:
        return Position(self.progress.part, self.progress.documents)

    @property
    def num_tokens(self) -> int:
        return (self.progress.train_bytes + self.progress.validation_bytes) // self._itemsize

    def add(self, documents: Sequence[bytes], keys: Sequence[bytes | None]) -> None:
        progress = self.progress
        train, validation = [], []
        for tokens, key in zip(documents, keys, strict=True):
            if key is None:
                train.append(tokens)
                progress.shared_documents += bool(self._held_out) and hash(tokens) in self._held_out
            else:
                self._held_out.update([] if key else [hash(tokens)])
                progress.validation_documents += 1
                progress.validation_bytes += len(tokens)
                validation.append((progress.validation_documents, key, tokens))
        self._database.executemany("INSERT INTO validation VALUES (?, ?, ?)", validation)
        joined = b"".join(train)
        self._train.write(joined)
        progress.train_documents += len(train)
        progress.train_bytes += len(joined)
        progress.train_crc = zlib.crc32(joined, progress.train_crc)

    def checkpoint(self, position: Position) -> None:
        """Makes what was added durable. It must be everything up to `position`."""
        self.progress.part, self.progress.documents = position
        self._train.close()
        row = (self._inputs[position.part], json.dumps(dataclasses.asdict(self.progress)))
        self._database.execute("INSERT INTO checkpoints VALUES (?, ?)", row)
        self._database.commit()

    def finish(self) -> tuple[Split, Split]:
        """Writes the validation shards and describes both splits."""
        self._train.close()
        validation = _ShardWriter(self._folder, "validation", self._shard_bytes, 0)
        # With the index only the keys are sorted, and not gigabytes of tokens in a temporary file.
        self._database.execute("CREATE INDEX IF NOT EXISTS by_key ON validation (key)")
        query = "SELECT tokens FROM validation INDEXED BY by_key ORDER BY key, number"
        try:
            for (tokens,) in self._database.execute(query):
                validation.write(tokens)
        finally:
            validation.close()
        return (
            self._split(self._train, self.progress.train_documents),
            self._split(validation, self.progress.validation_documents),
        )

    def close(self) -> None:
        self._database.close()
        self._train.close()

    def _split(self, writer: "_ShardWriter", num_documents: int) -> Split:
        shards = verification.describe(writer.paths())
        return Split(num_documents, writer.size_bytes // self._itemsize, shards)

    def _open(self) -> Progress:
        # The caller holds a lock, and SQLite's own locks fail on some network file systems.
        address = f"{(self._folder / PROGRESS).as_uri()}?nolock=1"
        self._database: sqlite3.Connection = sqlite3.connect(address, uri=True)
        self._database.executescript(_SCHEMA)
        kept, progress = 0, Progress()
        for row, inputs, saved in self._database.execute("SELECT rowid, * FROM checkpoints"):
            candidate = Progress(**json.loads(saved))
            if candidate.part < len(self._inputs) and self._inputs[candidate.part] == inputs:
                kept, progress = row, candidate
        if self._train_crc(progress.train_bytes) != progress.train_crc:
            kept, progress = 0, Progress()
        with self._database as database:
            database.execute("DELETE FROM checkpoints WHERE rowid > ?", [kept])
            database.execute(
                "DELETE FROM validation WHERE number > ?", [progress.validation_documents]
            )
        return progress

    def _train_crc(self, size_bytes: int) -> int | None:
        """The CRC of the first bytes of the training shards, or None if some are gone."""
        crc = 0
        for index, start in enumerate(range(0, size_bytes, self._shard_bytes)):
            path = self._folder / shard_name("train", index)
            wanted = min(self._shard_bytes, size_bytes - start)
            if not path.exists() or path.stat().st_size < wanted:
                return None
            with path.open("rb") as file:
                for offset in range(0, wanted, 2**22):
                    crc = zlib.crc32(file.read(min(2**22, wanted - offset)), crc)
        return crc


class _ShardWriter:
    """Appends to a split's shards, after cutting them back to `size_bytes`."""

    def __init__(self, folder: Path, split: str, shard_bytes: int, size_bytes: int) -> None:
        self._folder = folder
        self._split = split
        self._shard_bytes = shard_bytes
        self._file: IO[bytes] | None = None
        self.size_bytes = size_bytes
        kept = self.paths()
        for path in folder.iterdir():
            ours = path.name.startswith(split) and manifest.SHARD_NAME.fullmatch(path.name)
            if ours and path not in kept:
                path.unlink()
        if size_bytes % shard_bytes:
            os.truncate(kept[-1], size_bytes % shard_bytes)

    def paths(self) -> list[Path]:
        count = -(-self.size_bytes // self._shard_bytes)
        return [self._folder / shard_name(self._split, index) for index in range(count)]

    def write(self, content: bytes) -> None:
        while content:
            index, used = divmod(self.size_bytes, self._shard_bytes)
            if self._file is None:
                self._file = (self._folder / shard_name(self._split, index)).open("ab")
            room = self._shard_bytes - used
            self.size_bytes += self._file.write(content[:room])
            if len(content) >= room:
                self.close()
            content = content[room:]

    def close(self) -> None:
        """Flushes to the disk. Writing may go on afterwards."""
        file, self._file = self._file, None
        if file is not None:
            with file:
                file.flush()
                os.fsync(file.fileno())
