"""A source's documents as batches of tokens, each assigned to its split."""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from timetrial.datasets.text.sources.source import Document, Part
from timetrial.datasets.text.tokenization import Tokenizer

_VALIDATION_BELOW = (2**64 // 10).to_bytes(8, "big")  # A tenth of all hashes.
_BATCH_CHARS = 2**21
_BATCH_DOCUMENTS = 8192
_BATCHES_IN_FLIGHT = 2  # The tokenizer works on one while Python unpacks the other.


class Position(NamedTuple):
    """The first `documents` of part number `part`, and all parts before it, have been read."""

    part: int = 0
    documents: int = 0


@dataclasses.dataclass
class Batch:
    documents: list[Document] = dataclasses.field(default_factory=list)
    # None for a training document. Validation documents are stored in the order of their keys.
    keys: list[bytes | None] = dataclasses.field(default_factory=list)
    size: int = 0
    end: Position = dataclasses.field(default_factory=Position)


Batches = Generator[tuple[Batch, list[bytes]], None, None]


def encoded_batches(parts: Sequence[Part], tokenizer: Tokenizer, start: Position) -> Batches:
    """Batches from `start` on, in order, each with its documents' stored tokens."""
    pending: collections.deque[tuple[Batch, Future[list[bytes]]]] = collections.deque()
    with ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as pool:
        for batch in _batches(parts, start):
            pending.append((batch, pool.submit(tokenizer.encode, batch.documents)))
            if len(pending) > _BATCHES_IN_FLIGHT:
                oldest, tokens = pending.popleft()
                yield oldest, tokens.result()
        for batch, tokens in pending:
            yield batch, tokens.result()


def _batches(parts: Sequence[Part], start: Position) -> Iterator[Batch]:
    batch = Batch()
    for index, part in enumerate(parts[start.part :], start.part):
        skipped = start.documents if index == start.part else 0
        for count, document in itertools.islice(enumerate(part.read(), 1), skipped, None):
            if len(document) == 0:
                continue
            batch.documents.append(document)
            batch.keys.append(_validation_key(document, part.split))
            batch.size += len(document)
            batch.end = Position(index, count)
            if batch.size >= _BATCH_CHARS or len(batch.documents) >= _BATCH_DOCUMENTS:
                yield batch
                batch = Batch()
    if batch.documents:
        yield batch


def _validation_key(document: Document, split: str | None) -> bytes | None:
    if split or not isinstance(document, str):
        return b"" if split == "validation" else None  # Equal keys keep their order.
    key = hashlib.sha256(document.encode()).digest()
    return key if key < _VALIDATION_BELOW else None
