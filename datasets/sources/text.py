"""Plain text and JSON Lines files in UTF-8, compressed or not."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from timetrial.common.errors import require
from timetrial.datasets.sources.source import bad_input, checked_text, find_field

MAX_LINE_CHARS = 2**27
PIECE_CHARS = (
    4096  # Near the length of a web page, and small enough for one short book to be split.
)

_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # An escaped byte, or the zeros of UTF-16.
_SAVE_AS_UTF8 = "this is not UTF-8 text, or has a NUL byte. Save the file as plain UTF-8"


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
def _opened(path: Path) -> Iterator[IO[str]]:
    """Drops a byte-order mark, turns line ends into LF, and escapes bytes that aren't UTF-8."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    try:
        with (
            decompress(path) if decompress else path.open("rb") as binary,
            io.TextIOWrapper(binary, "utf-8-sig", errors="surrogateescape") as file,
        ):
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise bad_input(f"can't read {path}", error) from None


def read_text(path: Path) -> Iterator[str]:
    """The file as one document or, so that a single long file can be split too, as pieces."""
    with _opened(path) as file:
        rest, lines_read = "", 0
        while chunk := file.read(8 * PIECE_CHARS):
            if fault := _NOT_UTF8.search(chunk):
                line = lines_read + chunk.count("\n", 0, fault.start()) + 1
                raise bad_input(f"{path}, line {line}", _SAVE_AS_UTF8)
            lines_read += chunk.count("\n")
            *lines, open_line = (rest + chunk).split("\n")
            rest = "\n".join([*(line.rstrip(" \t") for line in lines), open_line])
            rest = _LEADING_BLANK_LINES.sub("", rest)
            while len(rest.rstrip()) > PIECE_CHARS:
                end = _piece_end(rest)
                yield rest[:end].rstrip()
                rest = _LEADING_BLANK_LINES.sub("", rest[end:])
        yield rest.rstrip()


def _piece_end(text: str) -> int:
    """The last paragraph end in the second half of a piece, or else line end, or else space."""
    ends = (text.rfind(gap, PIECE_CHARS // 2, PIECE_CHARS) for gap in ("\n\n", "\n", " "))
    return next((end for end in ends if end >= 0), PIECE_CHARS)


def read_json_lines(path: Path, field: str) -> Iterator[str]:
    with _opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1):
            try:
                text = _text_of(line, field)
            except ValueError as error:
                cause = _SAVE_AS_UTF8 if _NOT_UTF8.search(line) else error
                raise bad_input(f"{path}, line {number}", cause) from None
            yield text


def _text_of(line: str, field: str) -> str:
    if len(line) >= MAX_LINE_CHARS:
        raise ValueError(f"the line has {MAX_LINE_CHARS:,} characters or more")
    line = line.removeprefix("\ufeff")  # Files joined with `cat` keep their byte-order marks.
    if not line or line.isspace():
        return ""
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"invalid JSON at column {error.pos + 1} ({error.msg.removesuffix(' at')}). "
            "Each line must be one JSON object"
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError(f"found {type(record).__name__}. Each line must be one JSON object")
    return checked_text(record[field if field in record else find_field(record, field)])
