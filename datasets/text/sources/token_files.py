"""Files of 16-bit token ids: nanoGPT's bare ones, and llm.c's with a header."""

import dataclasses
import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import host
from timetrial.datasets.text import tokenization
from timetrial.datasets.text.sources import splits
from timetrial.datasets.text.sources.source import Part, Source, bad_input
from timetrial.datasets.text.tokenization import Tokenizer

_MAGIC, _VERSION, _HEADER_BYTES = 20240520, 1, 256 * 4
_OTHER_MAGICS = range(20240101, 20270101)  # llm.c marks each kind of file with a date.
_DTYPE = np.dtype("<u2")
_BLOCK_TOKENS = 2**20
_META = "meta.pkl"


@dataclasses.dataclass(frozen=True)
class _Span:
    """The tokens from `start` up to `stop` of one file."""

    path: Path
    header_bytes: int
    start: int
    stop: int


def open_source(
    files: Mapping[Path, str],
    flags: str,
    tokenizer_name: str | None,
    max_tokens: int | None,
    is_declared: bool,
) -> Source:
    """`files` has each one's split. Bare ids need a name such as train.bin, or `is_declared`."""
    tokenizer = _tokenizer(list(files), tokenizer_name)
    train, validation = (
        [_whole(path, is_declared) for path in files if files[path] == split]
        for split in ("train", "validation")
    )
    if not validation:
        host.notify("There is no validation file, so the last tenth of the tokens is held out.")
        train, validation = _cut(train, _size(train) - _size(train) // 10)
    total = _size(train) + _size(validation)
    if max_tokens is not None and max_tokens < total:
        share = splits.validation_share(max_tokens, _size(validation), total)
        validation = _cut(validation, share)[0]
        train = _cut(train, max_tokens - _size(validation))[0]
    parts = [_part(span, "validation", tokenizer) for span in validation]
    parts += [_part(span, "train", tokenizer) for span in train]
    for part in parts:  # Shows a wrong tokenizer now.
        next(part.read(), None)
    return Source(
        kind="files",
        flags=flags,
        parts=parts,
        origin={"files": len(files)},
        is_whole=lambda *counts: sum(counts) == total,
        tokenizer=tokenizer,
    )


def _whole(path: Path, is_declared: bool) -> _Span:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(2**16)
    magic, version, count = np.frombuffer(start[:12].ljust(12, b"\0"), "<i4").tolist()
    if magic == _MAGIC and version == _VERSION:
        if size != (expected := _HEADER_BYTES + count * _DTYPE.itemsize):
            cause = (
                f"its header counts {count:,} tokens, or {expected:,} bytes, but it has {size:,}"
            )
            raise bad_input(path, f"{cause}. Make or download it again")
        return _Span(path, _HEADER_BYTES, 0, count)
    if magic == _MAGIC or (magic in _OTHER_MAGICS and not any(start[256:_HEADER_BYTES])):
        raise UsageError(
            f"{path} has an llm.c header with the number {magic} and version {version}. "
            f"Only {_MAGIC} version {_VERSION}, for 16-bit tokens, can be read."
        )
    if not is_declared and not splits.is_plain(path.name):
        raise UsageError(
            f"{path} doesn't start with llm.c's header. If it holds bare 16-bit token ids, as "
            "nanoGPT's files do, add --format=tokens."
        )
    _check_bare(path, size, start)
    return _Span(path, 0, 0, size // _DTYPE.itemsize)


def _check_bare(path: Path, size: int, start: bytes) -> None:
    """Without a header, other content would pass for valid ids."""
    if size % _DTYPE.itemsize:
        raise UsageError(f"{path} has an odd number of bytes: it is cut, or not 16-bit token ids.")
    ids = np.frombuffer(start, _DTYPE)
    if start.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        found = "is a NumPy, PyTorch or zip file"
    elif len(ids) < 32:
        return
    elif ids[1::2].max() < 4 <= ids[::2].max():
        found = "seems to hold integers of 32 or 64 bits"
    elif start.isascii() and "".join(start.decode().split()).isprintable():
        found = "seems to hold text"
    else:
        return
    raise UsageError(f"{path} {found}. Only 16-bit token ids, as from `tofile`, can be read.")


def _size(spans: Sequence[_Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def _cut(spans: Sequence[_Span], count: int) -> tuple[list[_Span], list[_Span]]:
    """The first `count` tokens, and the others."""
    before, after = [], []
    for span in spans:
        middle = min(span.start + count, span.stop)
        count -= middle - span.start
        before.append(dataclasses.replace(span, stop=middle))
        after.append(dataclasses.replace(span, start=middle))
    return before, after


def _part(span: _Span, split: str, tokenizer: Tokenizer) -> Part:
    def read() -> Iterator[np.ndarray]:
        # llm.c puts the separator before each document, and nanoGPT after it.
        shift = 0 if span.header_bytes else 1
        rest = np.empty(0, _DTYPE)
        for block in _blocks(span, tokenizer):
            ids = np.concatenate([rest, block])
            *documents, rest = np.split(ids, np.flatnonzero(ids == tokenizer.separator) + shift)
            yield from documents
            if len(rest) >= _BLOCK_TOKENS:
                yield rest
                rest = rest[:0]
        yield rest

    version = f"{host.file_version(span.path)} {split} {span.start} {span.stop}"
    text_bytes = int(_size([span]) * tokenizer.bytes_per_token)
    return Part(str(span.path), version, text_bytes, read, split)


def _blocks(span: _Span, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    for start in range(span.start, span.stop, _BLOCK_TOKENS):
        count = min(_BLOCK_TOKENS, span.stop - start)
        offset = span.header_bytes + start * _DTYPE.itemsize
        ids = np.fromfile(span.path, _DTYPE, count, offset=offset)
        if len(ids) < count:
            raise UsageError(f"{span.path} became shorter while it was being read.")
        if ids.max() >= tokenizer.vocab_size:
            raise UsageError(
                f"{span.path} holds the id {ids.max():,}, and the tokenizer {tokenizer.name} has "
                f"{tokenizer.vocab_size:,}. --tokenizer must name the one that made the file."
            )
        yield ids


def _tokenizer(paths: Sequence[Path], name: str | None) -> Tokenizer:
    """GPT-2's, unless the user or the meta.pkl of nanoGPT's character-level data says otherwise."""
    if name and Path(name).name == _META:  # As the message about unfinished work spells it.
        name = None
    is_gpt2 = not name or name.lower() == "gpt2"
    made_by = tokenization.GPT2_IDS if is_gpt2 else tokenization.load(str(name))
    folders = {path.parent for path in paths}
    for meta in sorted(folder / _META for folder in folders if (folder / _META).is_file()):
        size = _vocab_size(meta)
        if size == made_by.vocab_size:
            continue
        if name or len(folders) > 1:
            raise UsageError(
                f"{meta} gives a vocabulary of {size:,}, and the tokenizer {made_by.name} has "
                f"{made_by.vocab_size:,}. Prepare that folder alone, without --tokenizer."
            )
        return tokenization.for_ids(
            str(meta), host.file_version(meta), size, tokenization.NO_SEPARATOR
        )
    return tokenization.for_ids(
        made_by.name, made_by.identity, made_by.vocab_size, made_by.separator
    )


class _PlainUnpickler(pickle.Unpickler):
    """Loads numbers, strings and containers, and runs no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would load {module}.{name}")


def _vocab_size(meta: Path) -> int:
    try:
        size = _PlainUnpickler(io.BytesIO(meta.read_bytes())).load()["vocab_size"]
        if not isinstance(size, int) or size < 2:
            raise ValueError(f"it is {size!r}")
    except Exception as error:  # A damaged pickle may raise anything.
        cause = bad_input(f"can't read the vocab_size in {meta}", error)
        raise UsageError(f"{cause} Move the file away, and name the --tokenizer.") from None
    return size
