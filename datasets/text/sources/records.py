"""CSV, TSV and JSON files, in which each row or object holds one document."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timetrial.datasets import tables
from timetrial.datasets.text.sources import text
from timetrial.datasets.text.sources.source import bad_input, checked_text, find_field

_NOT_SPACE = re.compile(r"\S")
_INDENTED_OBJECT = re.compile(r"\{[ \t]*\n")
_DECODER = json.JSONDecoder()


def read_csv(path: Path, field: str, encoding: str | None) -> Iterator[str]:
    lines = functools.partial(_lines, encoding=encoding)
    table = tables.read(path, {tables.name_of(field)}.issubset, lines, holds_documents=True)
    if not table.header:
        return
    line = table.start
    try:
        column = _column(table.header, field)
        for line, cells in table.rows():  # noqa: B007
            yield checked_text(cells[column])
    except ValueError as error:
        raise bad_input(f"{path}, line {line}", error) from None


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    for number, line in text.lines(path, encoding):
        text.check_decoded(line, path, number, encoding)
        yield line


def _column(header: tuple[str, ...], field: str) -> int:
    try:
        name = find_field(header, field)
    except ValueError as error:
        raise ValueError(f"the first row must name the columns, and has {error}") from None
    if header.count(name) > 1:
        raise ValueError(f"{header.count(name)} columns are named {name!r}. Rename the others")
    return header.index(name)


def read_json(path: Path, field: str, encoding: str | None) -> Iterator[str]:
    """JSON Lines, one array of any size, or indented objects in a row. All may end in .json."""
    start = _start(path, encoding)
    if not start.startswith("[") and not _INDENTED_OBJECT.match(start):
        yield from _read_json_lines(path, field, encoding)
        return
    cursor = _Cursor(text.chunks(path, encoding))
    try:
        for value in _items(cursor) if start.startswith("[") else _objects(cursor):
            if isinstance(value, dict):
                yield _record_text(value, field)
            elif isinstance(value, str | None):
                yield checked_text(value)
            else:
                raise ValueError(f"found {type(value).__name__}, not an object or a string")
    except ValueError as error:
        raise bad_input(f"{path}, line {cursor.line()}", error) from None


def _start(path: Path, encoding: str | None) -> str:
    """The first characters after any white space."""
    with text.opened(path, encoding) as file:
        while chunk := file.read(text.PIECE_CHARS):
            if start := chunk.lstrip(text.BYTE_ORDER_MARK).lstrip():
                return start + file.read(text.PIECE_CHARS)
    return ""


def _items(cursor: "_Cursor") -> Iterator[object]:
    cursor.take("[")
    if not cursor.take("]"):
        yield cursor.value()
        while cursor.take(","):
            yield cursor.value()
        if not cursor.take("]"):
            raise ValueError("invalid JSON: the array needs a ',' or its closing ']' here")
    if cursor.peek():
        raise ValueError("invalid JSON: there is more after the array")


def _objects(cursor: "_Cursor") -> Iterator[object]:
    while cursor.peek():
        yield cursor.value()


class _Cursor:
    """Hands the parser one value at a time, since `json.load` would hold the whole file."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._text = ""
        self._index = 0
        self._mark = 0  # Where the latest value or fault is.
        self._lines_before = 0

    def line(self) -> int:
        return self._lines_before + self._text.count("\n", 0, self._mark) + 1

    def peek(self) -> str:
        """The next character that isn't white space, or nothing at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._index)):
            self._index = self._mark = len(self._text)
            if not self._read_more():
                return ""
        self._index = self._mark = found.start()
        return found.group()

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._index += is_next
        return is_next

    def value(self) -> object:
        self.peek()
        while True:
            try:
                value, self._index = _DECODER.raw_decode(self._text, self._index)
                return value
            except RecursionError:
                raise ValueError("the JSON is nested too deeply") from None
            except json.JSONDecodeError as error:  # Perhaps only because the chunk ends there.
                too_long = len(self._text) - self._index >= text.MAX_LINE_CHARS
                if too_long or not self._read_more():
                    self._mark = error.pos
                    limit = f", or an item of over {text.MAX_LINE_CHARS:,} characters" * too_long
                    cause = error.msg.removesuffix(" at")
                    raise ValueError(f"invalid JSON ({cause}){limit}") from None

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long value is parsed a few times only."""
        more, wanted = [], len(self._text) - self._index
        for chunk in self._chunks:
            more.append(chunk)
            wanted -= len(chunk)
            if wanted < 0:
                break
        if more:
            self._lines_before += self._text.count("\n", 0, self._index)
            self._text = "".join([self._text[self._index :], *more])
            self._index = self._mark = 0
        return bool(more)


def _read_json_lines(path: Path, field: str, encoding: str | None) -> Iterator[str]:
    for number, line in text.lines(path, encoding):
        try:
            yield _text_of(line, field)
        except ValueError as error:
            text.check_decoded(line, path, number, encoding)
            raise bad_input(f"{path}, line {number}", error) from None


def _text_of(line: str, field: str) -> str:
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
    return _record_text(record, field)


def _record_text(record: dict[str, Any], field: str) -> str:
    return checked_text(record[field if field in record else find_field(record, field)])
