"""The kinds of file that `prepare` reads, and what a file's name tells of its kind."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from timetrial.common.errors import UsageError, unknown
from timetrial.datasets import host
from timetrial.datasets.text.sources import columnar, records, text
from timetrial.datasets.text.sources.source import Part

_COMPRESSION_RATIO = 3  # Typical of prose.


@dataclasses.dataclass(frozen=True)
class Format:
    title: str
    names: tuple[str, ...]  # For `--format`.
    endings: tuple[str, ...]
    # From a path, a field and an encoding. None for the binary formats.
    decode: Callable[[Path, str, str | None], Iterator[str]] | None = None


def _read_text(path: Path, field: str, encoding: str | None) -> Iterator[str]:
    return text.read_text(path, encoding)


TEXT = Format("text", ("text", "txt"), (".txt",), _read_text)
MARKDOWN = Format("Markdown", ("markdown", "md"), (".md", ".markdown"), _read_text)
JSON_LINES = Format("JSON Lines", ("jsonl", "ndjson"), (".jsonl", ".ndjson"), records.read_json)
JSON = Format("JSON", ("json",), (".json",), records.read_json)
CSV = Format("CSV", ("csv", "tsv"), (".csv", ".tsv"), records.read_csv)
PARQUET = Format("Parquet", ("parquet",), (".parquet",))
ARROW = Format("Arrow", ("arrow", "hf"), (".arrow",))
TOKENS = Format("nanoGPT or llm.c", ("tokens", "bin", "nanogpt", "llmc"), (".bin",))
_ALL = (TEXT, MARKDOWN, JSON_LINES, JSON, CSV, PARQUET, ARROW, TOKENS)

NAMES = ", ".join(format.names[0] for format in _ALL)


def named(name: str) -> Format:
    for format in _ALL:
        if name.lower().lstrip(".") in format.names:
            return format
    raise UsageError(unknown("--format", name, [format.names[0] for format in _ALL]))


def of(path: Path) -> Format | None:
    is_compressed = path.suffix.lower() in text.DECOMPRESSORS
    ending = Path(path.stem if is_compressed else path).suffix.lower()
    format = next((format for format in _ALL if ending in format.endings), None)
    return None if format and is_compressed and not format.decode else format


def part(path: Path, format: Format, field: str, encoding: str | None) -> Part:
    """For any format but `TOKENS`."""
    if format is PARQUET:
        return columnar.parquet_part(path, field)

    def read() -> Iterator[str]:
        if format.decode:
            return format.decode(path, field, encoding)
        return columnar.read_arrow(path, field)

    ratio = _COMPRESSION_RATIO if path.suffix.lower() in text.DECOMPRESSORS else 1
    return Part(str(path), host.file_version(path), path.stat().st_size * ratio, read)
