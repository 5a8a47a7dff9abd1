"""Turning documents into token ids, each document followed by a separator."""

import dataclasses
from collections.abc import Callable, Sequence


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    name: str
    identity: str  # Equal for tokenizers that give the same ids, wherever they came from.
    vocab_size: int
    separator: int
    bytes_per_token: float  # An estimate, for the check of free space.
    # Each document's ids and separator, as the bytes that a shard stores.
    encode: Callable[[Sequence[str]], list[bytes]]


def _encode_bytes(texts: Sequence[str]) -> list[bytes]:
    return [text.encode() + b"\xff" for text in texts]  # UTF-8 never uses this byte.


BYTES = Tokenizer("bytes", "bytes", 256, 255, 1.0, _encode_bytes)
