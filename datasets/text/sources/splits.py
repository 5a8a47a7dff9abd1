"""The splits that files have already, as the names of the files and their folders tell."""

import collections
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from timetrial.common.errors import UsageError
from timetrial.datasets import host

_WORDS = "train|validation|valid|val|test"
_WORD = re.compile(rf"(?<![^\W\d_])({_WORDS})(?![^\W\d_])")
# `test`, `split=test`, `test.en.txt`, `test-00000-of-00004-5f3a.parquet`.
_PLAIN = re.compile(rf"(split=)?({_WORDS})([-_]\d+-of-\d+[-\w]*)?(\..*)?")
_POOL = "--splits=pool reads all files as one corpus."


class _Label(NamedTuple):
    split: str
    is_plain: bool  # The name says nothing else, unlike `wiki.test.raw` or `my driving test.txt`.
    family: str  # What the name shares with those of the other splits.


def word_in(name: str) -> str | None:
    """The split that the last such word in a name stands for: train, validation or test."""
    words = _WORD.findall(name.lower())
    return None if not words else "validation" if words[-1].startswith("val") else words[-1]


def is_plain(name: str) -> bool:
    return bool(_PLAIN.fullmatch(name.lower()))


def assign(bases: Mapping[Path, Path], trust_names: bool = False) -> dict[Path, str] | None:
    """Each file's split, or None if no file is held out.

    `bases` has the folder that each file was found under. The names above it are not looked at.
    """
    several = len(set(bases.values())) > 1  # As with --source=a/train --source=a/test.
    relative = {
        path: Path(os.path.relpath(path, base.parent if several else base))
        for path, base in bases.items()
    }
    shared = Path(os.path.commonpath([name.parent for name in relative.values()])).parts
    found = {path: _label(name.parts[len(shared) :]) for path, name in relative.items()}
    labels = {path: label for path, label in found.items() if label}
    if not trust_names and not _is_layout(list(labels.values()), len(found)):
        doubtful = [path for path, label in labels.items() if not label.is_plain]
        if tests := [path for path in doubtful if labels[path].split == "test"]:
            host.notify(f"Not taken for a test split: {_some(tests)}. Move one to a folder test/.")
        labels = {path: label for path, label in labels.items() if label.is_plain}
    # A folder that holds every file speaks only for those whose own names don't.
    if (common := _label(shared)) and common.is_plain:
        labels = dict.fromkeys(bases, common) | labels
    if all(label.split == "train" for label in labels.values()):
        return None
    splits = {path: labels[path].split if path in labels else "train" for path in bases}
    _report(splits, [path for path in bases if path not in labels])
    return splits


def validation_share(max_tokens: int, validation_size: int, total_size: int) -> int:
    """A subset's validation tokens: a tenth, or as large a share as in the source."""
    return max(max_tokens // 10, max_tokens * validation_size // max(total_size, 1))


def _label(names: Sequence[str]) -> _Label | None:
    """The outermost plain name decides, or else the innermost name with such a word in it."""
    for name in names:
        if plain := _PLAIN.fullmatch(name.lower()):
            return _Label(str(word_in(plain[2])), True, "")
    for name in reversed(names):
        if split := word_in(name):
            return _Label(split, False, re.sub(r"\d+", "", _WORD.sub("*", name.lower())))
    return None


def _is_layout(labels: Sequence[_Label], num_files: int) -> bool:
    """Whether the words inside longer names mean splits, and are not there by chance."""
    families = collections.defaultdict(set)
    for label in labels:
        if label.split == "train" and (label.is_plain or len(labels) == num_files):
            return True
        if not label.is_plain:
            families[label.family].add(label.split)
    return any(len(splits) > 1 for splits in families.values())


def _report(splits: Mapping[Path, str], unnamed: Sequence[Path]) -> None:
    files = {
        split: [path for path in splits if splits[path] == split]
        for split in ("train", "validation", "test")
    }
    if not files["train"]:
        held_out = " and ".join(split for split in files if files[split])
        raise UsageError(
            f"the source has only {held_out} files ({_some(list(splits))}), and none to train "
            f"on.\nAdd the training files. {_POOL}"
        )
    lines = [f"  {split:<12} {_some(paths)}" for split, paths in files.items() if paths]
    if files["test"]:
        lines[-1] += ", left out"
    host.notify("\n".join([f"Keeping the source's splits. {_POOL}", *lines]))
    if 0 < len(unnamed) < len(files["train"]):
        host.notify(f"Also trained on, though named for no split: {_some(unnamed)}.")


def _some(paths: Sequence[Path]) -> str:
    return f"{paths[0]}" + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
