"""What every source offers: parts in a fixed order, each a repeatable stream of documents."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from timetrial.common.errors import UsageError

if TYPE_CHECKING:
    from timetrial.datasets.text.tokenization import Tokenizer

MAX_DOCUMENT_CHARS = 2**24
KEPT_SPLITS = " --splits=keep"  # In the flags of files that pooling would give other tokens.

Document = str | np.ndarray  # Text, or token ids that are stored as they are.


@dataclasses.dataclass(frozen=True)
class Part:
    """A file or the like: the unit that an interrupted preparation can skip without reading."""

    name: str
    version: str  # Changes when the content does.
    text_bytes: int  # An estimate, for the progress bar and the check of free space.
    read: Callable[[], Iterator[Document]]
    split: str | None = None  # "train" or "validation", where the source has its own splits.
    download_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Source:
    kind: str
    flags: str  # How to ask for it, with absolute paths.
    parts: Sequence[Part]
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # For the manifest.
    # Whether this is the whole corpus, given the numbers of training and validation tokens.
    is_whole: Callable[[int, int], bool] = lambda train, validation: True
    download_dir: Path | None = None
    tokenizer: "Tokenizer | None" = None  # The one that made its ids, if it holds no text.
    # The most tokens that a subset takes from the validation parts, which then come first.
    max_validation_tokens: int | None = None


def find_field(names: Iterable[str], wanted: str) -> str:
    """The field named `wanted`, or else the only one that differs from it just in case."""
    names = list(names)
    if wanted in names:
        return wanted
    matches = [name for name in names if name.strip().lower() == wanted.lower()]
    if len(matches) != 1:
        listed = ", ".join(map(repr, names[:20])) or "none"
        raise ValueError(f"no field {wanted!r}. Choose one with --text_field from: {listed}")
    return matches[0]


def checked_text(value: object) -> str:
    """A field's text. Like `find_field`, it leaves saying where a fault is to its caller."""
    if value is None:
        return ""
    if not isinstance(value, str | bytes):
        raise ValueError(f"the text field holds {type(value).__name__}, not a string")
    try:
        text = value.decode() if isinstance(value, bytes) else value
        if not text.isascii():
            text.encode()
    except UnicodeError:
        raise ValueError("the text is not valid UTF-8") from None
    if len(text) > MAX_DOCUMENT_CHARS:
        raise ValueError(f"the document has over {MAX_DOCUMENT_CHARS:,} characters. Split it")
    return text


def bad_input(place: object, cause: object) -> UsageError:
    """Keeps the first line of a library's message, which may run to many."""
    first_line = (str(cause).strip() or repr(cause)).splitlines()[0]
    return UsageError(f"{place}: {first_line.rstrip('.')}.")
