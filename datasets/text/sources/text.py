"""Decoding files, compressed or not, and reading them as plain text."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any

from timetrial.common.errors import require
from timetrial.datasets.tables import UNDECODED
from timetrial.datasets.text.sources.source import bad_input

MAX_LINE_CHARS = 2**27
PIECE_CHARS = 4096  # Near the length of a web page, and small enough to split one short book.

_SPACE = re.compile(r"\s*")
BYTE_ORDER_MARK = "\ufeff"


def _open_zstd(path: Path) -> IO[bytes]:
    # The zstandard package would take a truncated file for a whole one.
    return require("pyarrow", "data").input_stream(str(path), compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


@contextlib.contextmanager
def opened(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Turns line ends into LF, and escapes bytes that don't decode, to be reported by line."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    try:
        with (
            decompress(path) if decompress else path.open("rb") as binary,
            io.TextIOWrapper(binary, encoding or "utf-8", errors="surrogateescape") as file,
        ):
            yield file
    except UnicodeError as error:
        raise bad_input(path, f"{_wrong_encoding(encoding)} ({error})") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise bad_input(f"can't read {path}", error) from None


def chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's text without its byte-order mark, in pieces of no meaning."""
    with opened(path, encoding) as file:
        line, mark = 1, BYTE_ORDER_MARK
        while chunk := file.read(8 * PIECE_CHARS):
            if fault := UNDECODED.search(chunk):
                line += chunk.count("\n", 0, fault.start())
                raise bad_input(f"{path}, line {line}", _wrong_encoding(encoding))
            yield chunk.removeprefix(mark)
            line, mark = line + chunk.count("\n"), ""


def lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Each line and its number. Its reader decides whether to `check_decoded` it."""
    with opened(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1):
            if len(line) >= MAX_LINE_CHARS:
                cause = f"the line has {MAX_LINE_CHARS:,} characters or more"
                raise bad_input(f"{path}, line {number}", cause)
            # Files joined with `cat` keep their byte-order marks.
            yield number, line.lstrip(BYTE_ORDER_MARK)


def check_decoded(line: str, path: Path, number: int, encoding: str | None) -> None:
    if UNDECODED.search(line):
        raise bad_input(f"{path}, line {number}", _wrong_encoding(encoding)) from None


def _wrong_encoding(encoding: str | None) -> str:
    return (
        f"this is not {encoding or 'UTF-8'} text, or has a NUL byte. "
        "Name its encoding, as in --encoding=cp1252 or --encoding=utf-16"
    )


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file as one document or, so that a single long file can be split too, as pieces."""
    held: list[str] = []
    for chunk in chunks(path, encoding):
        held.append(chunk)
        if chunk.strip():  # White space alone ends no piece, so a long run of it is joined once.
            *ended, open_line = "".join(held).split("\n")
            text = "\n".join([*(line.rstrip(" \t") for line in ended), open_line])
            held = [(yield from _full_pieces(text))]
    yield "".join(held).rstrip()


def _full_pieces(text: str) -> Generator[str, None, str]:
    """Yields the pieces that further text can't change, and returns the rest."""
    start, space_end, text_end = 0, 0, len(text.rstrip())
    while True:
        if start >= space_end and (space := _SPACE.match(text, start)):
            space_end = space.end()
            start = max(start, text.rfind("\n", start, space_end) + 1)  # Past blank lines.
        if text_end - start <= PIECE_CHARS:
            return text[start:]
        piece = text[start : start + PIECE_CHARS]
        end = _piece_end(piece)
        yield piece[:end].rstrip()
        start += end


def _piece_end(text: str) -> int:
    """The last paragraph end in the second half of a piece, or else line end, or else space."""
    ends = (text.rfind(gap, PIECE_CHARS // 2, PIECE_CHARS) for gap in ("\n\n", "\n", " "))
    return next((end for end in ends if end >= 0), PIECE_CHARS)
