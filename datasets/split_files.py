"""A user's files for each split, found by name, and the tables in them."""

import csv
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from timetrial.common.errors import UsageError

_NAMES = {"train": "train(ing)?", "validation": "val(id(ation)?)?|dev", "test": "test"}


def listed(folder: Path) -> list[Path]:
    """Sorted, without what systems and editors hide there."""
    try:
        return sorted(each for each in folder.iterdir() if not each.name.startswith((".", "__MAC")))
    except OSError as error:
        raise UsageError(f"can't read {folder}: {error.strerror}.") from None


def by_split(folder: Path, ending: str | None) -> dict[str, list[Path]]:
    """The files such as `train.csv` or `val_2.csv`, in any case. With no ending, the folders.

    It has `train` and `validation`, or nothing.
    """
    rest = "" if ending is None else rf"([._-].*)?\.({ending})"
    paths = [path for path in listed(folder) if path.is_dir() == (ending is None)]
    found = {
        split: [path for path in paths if re.fullmatch(f"({name}){rest}", path.name, re.I)]
        for split, name in _NAMES.items()
    }
    if any(found.values()):
        for split in (split for split in ("train", "validation") if not found[split]):
            have = ", ".join(path.name for each in found.values() for path in each)
            raise UsageError(f"{folder} has {have}, and nothing for the split {split!r}.")
    return {split: each for split, each in found.items() if each}


def is_held_out(key: str, one_in: int = 10) -> bool:
    """For about that share of all keys, whatever the others are."""
    return zlib.crc32(key.encode(errors="surrogateescape")) % one_in == 0


def rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """A .csv or .tsv file's rows that aren't blank, each with its place for a message."""
    is_csv = path.suffix.lower() == ".csv"
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if is_csv:
                reader = csv.reader(file, strict=True)
            else:  # Quotes are a sentence's own.
                reader = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield f"{path}, line {reader.line_num}", cells
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not in UTF-8. Save it so.") from None
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}.") from None
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}.") from None


def records(path: Path, *needed: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows under a header, whose names are taken in lower case."""
    lines = rows(path)
    header = [name.lower() for name in next(lines, ("", []))[1]]
    for name in (name for name in needed if name not in header):
        raise UsageError(f"{path} has no column {name!r}. Its header is: {', '.join(header)}")
    for name in (name for name in header if name and header.count(name) > 1):
        raise UsageError(f"{path} has two columns named {name!r}.")
    for place, cells in lines:
        if len(cells) != len(header):
            raise UsageError(f"{place} has {len(cells)} fields, and the header {len(header)}.")
        yield place, dict(zip(header, cells, strict=True))
