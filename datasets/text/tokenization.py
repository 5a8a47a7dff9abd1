"""Tokenizers, and a source's documents as batches of token ids, each assigned to its split."""

import collections
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from timetrial.common.errors import UsageError, require
from timetrial.datasets import host, locks
from timetrial.datasets.text.manifest import digest, token_dtype
from timetrial.datasets.text.sources.source import Document, Part, bad_input

_GPT2_REPOSITORY = "openai-community/gpt2"
_GPT2_BEHAVIOUR = "4c1af1bf849dd497b8687ca11cc508b304c755be2fd8a3b937ad7a6f8689b489"
_PROBE = (
    "It's  2024,\n\n\tAND they'll pay $1234.50 <|endoftext|> "
    "for a caf\xe9 \ufb01 \u6f22 \U0001f600 "
)
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "[SEP]")
_SUBWORD_BYTES = 4.5
NO_SEPARATOR = -1
_VALIDATION_BELOW = (2**64 // 10).to_bytes(8, "big")  # A tenth of all hashes.
_BATCH_CHARS = 2**21
_BATCH_DOCUMENTS = 8192
_BATCHES_IN_FLIGHT = 2  # The tokenizer works on one while Python unpacks the other.


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    name: str
    identity: str  # Changes when the ids would.
    vocab_size: int
    separator: int
    bytes_per_token: float  # An estimate, for the check of free space.
    # Each document's ids and separator, as the bytes that a shard stores.
    encode: Callable[[Sequence[Any]], list[bytes]]


def _encode_bytes(texts: Sequence[str]) -> list[bytes]:
    return [text.encode() + b"\xff" for text in texts]  # UTF-8 never uses this byte.


def for_ids(name: str, identity: str, vocab_size: int, separator: int) -> Tokenizer:
    """Stores the ids that a tokenizer has made already. It takes no text."""
    dtype = token_dtype(vocab_size)

    def store(documents: Sequence[np.ndarray]) -> list[bytes]:
        return [ids.astype(dtype).tobytes() for ids in documents]

    return Tokenizer(name, identity, vocab_size, separator, _SUBWORD_BYTES, store)


BYTES = Tokenizer("bytes", "bytes", 256, 255, 1.0, _encode_bytes)
GPT2_IDS = for_ids("gpt2", "gpt2", 50257, 50256)


def load(name: str) -> Tokenizer:
    """`name` is `bytes`, `gpt2`, a tokenizer.json or its folder, or a model on the hub."""
    if name.lower() == "bytes":
        return BYTES
    require("tokenizers", "data")
    name, path = locate(name)
    try:
        tokenizer = _from_definition(name, json.loads(path.read_bytes()))
    except Exception as error:  # The library raises plain Exceptions.
        raise bad_input(f"{path} is not a usable tokenizer.json", error) from None
    if name == "gpt2" and tokenizer.identity != "gpt2":
        raise UsageError(f"{path} is not GPT-2's tokenizer. Delete it to download it again.")
    return tokenizer


def locate(name: str) -> tuple[str, Path]:
    """The name for messages, and the local tokenizer.json."""
    if name.lower() == "gpt2":
        return "gpt2", _download(_GPT2_REPOSITORY)
    path = host.absolute(name)
    if not path.exists() and not name.lower().endswith(".json") and name[:1] not in "/.~":
        return name, _download(name)
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
        raise UsageError(f"no tokenizer file {path}.")
    return str(path), path


def library_tokenizer(definition: dict[str, Any]) -> Any:
    """The library's object, without the settings that would drop, pad or vary tokens."""
    definition = {**definition, "truncation": None, "padding": None}
    if definition["model"].get("dropout"):
        definition["model"] = {**definition["model"], "dropout": None}
    tokenizer = require("tokenizers", "data").Tokenizer.from_str(json.dumps(definition))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.


def encode_batch(library: Any, texts: Sequence[str]) -> list[Any]:
    """The library's fastest call. Before 1.0, that is the one that doesn't track offsets."""
    encode = getattr(library, "encode_batch_fast", library.encode_batch)
    return encode(texts, add_special_tokens=False)


def _download(repository: str) -> Path:
    hub = require("huggingface_hub", "data")
    try:
        with locks.for_the_hub():
            return Path(hub.hf_hub_download(repository, "tokenizer.json"))
    except Exception as error:  # Which errors the client raises depends on its HTTP library.
        cause = bad_input(f"can't get the tokenizer {repository!r} from the hub", error)
        raise UsageError(
            f"{cause}\n--tokenizer takes gpt2, bytes, a hub name or a local tokenizer.json."
        ) from None


def _from_definition(name: str, definition: dict[str, Any]) -> Tokenizer:
    library = library_tokenizer(definition)
    vocabulary = library.get_vocab()
    added = [token["content"] for token in definition.get("added_tokens", [])]
    unused_id = max(vocabulary.values()) + 1
    separator = next((vocabulary[token] for token in _END_TOKENS if token in added), unused_id)
    vocab_size = max(unused_id, separator + 1)
    dtype = token_dtype(vocab_size)
    ending = np.array([separator], dtype).tobytes()

    def encode(texts: Sequence[str]) -> list[bytes]:
        try:
            encodings = encode_batch(library, texts)
        except Exception as error:
            raise bad_input(f"the tokenizer {name} can't encode this text", error) from None
        return [_ids(encoding, dtype).tobytes() + ending for encoding in encodings]

    identity = digest(definition)
    if vocab_size == GPT2_IDS.vocab_size and not definition.get("normalizer"):
        # Each release of the library saves the same tokenizer differently.
        merges = definition["model"].get("merges", [])
        pairs = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        if digest([vocabulary, added, pairs, encode([_PROBE])[0].hex()]) == _GPT2_BEHAVIOUR:
            name = identity = "gpt2"
    return Tokenizer(name, identity, vocab_size, separator, _SUBWORD_BYTES, encode)


def _ids(encoding: Any, dtype: np.dtype) -> np.ndarray:
    if hasattr(encoding, "ids_dlpack"):  # From 1.0 on, where a list would cost more than encoding.
        return np.from_dlpack(encoding.ids_dlpack).astype(dtype)
    return np.array(encoding.ids, dtype)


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
