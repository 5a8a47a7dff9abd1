"""What every source offers: parts in a fixed order, each a repeatable stream of documents."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

MAX_DOCUMENT_CHARS = 2**24

Document = str | np.ndarray  # Text, or GPT-2 token ids that already end with the separator.


@dataclasses.dataclass(frozen=True)
class Part:
    """A file or the like: the unit that an interrupted preparation can skip without reading."""

    name: str
    version: str  # Changes when the content does.
    text_bytes: int  # An estimate, for the progress bar and the check of free space.
    read: Callable[[], Iterator[Document]]
    split: str | None = None  # Given for token ids, which keep their split and their order.


@dataclasses.dataclass(frozen=True)
class Source:
    kind: str
    origin: dict[str, Any]  # Recorded in the manifest.
    parts: Sequence[Part]
    complete: bool = True
    download_bytes: int = 0  # Scratch space that reading needs.
