"""The splits that files have already, as the names of the files and their folders tell."""

import collections
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from timetrial.common.errors import UsageError
from timetrial.datasets import host

_SPLITS = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("testing", "test"), "test"),
    "dev": "dev",
    **dict.fromkeys(("eval", "holdout", "heldout"), "eval"),
}
#: The first of these that a source has is its validation split. The others are left out.
_HELD_OUT = ("validation", "dev", "eval")
_WORDS = "|".join(_SPLITS)
_WORD = re.compile(rf"(?<![^\W\d_])({_WORDS})(?![^\W\d_])")
# `test`, `split=test`, `test.en.txt`, `test-00000-of-00004-5f3a.parquet`.
_PLAIN = re.compile(rf"(split=)?({_WORDS})([-_]\d+-of-\d+[-\w]*)?(\..*)?")
_POOL = "--splits=pool reads all files as one corpus."


class _Label(NamedTuple):
    split: str
    is_plain: bool  # The name says nothing else, unlike `wiki.test.raw` or `my driving test.txt`.
    family: str  # What the name shares with those of the other splits.


def word_in(name: str) -> str | None:
    """The split that the last such word in a name stands for."""
    words = _WORD.findall(name.lower())
    return _SPLITS[words[-1]] if words else None


def is_plain(name: str) -> bool:
    return bool(_PLAIN.fullmatch(name.lower()))


def assign(
    bases: Mapping[Path, Path], sources: Sequence[Collection[Path]], trust_names: bool = False
) -> dict[Path, str] | None:
    """Each file's split, or None if no file is held out.

    `bases` has the folder that each file was found under. The names above it are not looked at.
    `sources` has the files of each `--source`.
    """
    several = len(set(bases.values())) > 1  # As with --source=a/train --source=a/test.
    relative = {
        path: Path(os.path.relpath(path, base.parent if several else base))
        for path, base in bases.items()
    }
    shared = Path(os.path.commonpath([name.parent for name in relative.values()])).parts
    found = {path: _label(name.parts[len(shared) :]) for path, name in relative.items()}
    labels = {path: label for path, label in found.items() if label}
    common = _label(shared)
    if not trust_names and not _is_layout(list(labels.values()), len(found)):
        doubtful = {
            p: each for p, each in labels.items() if not each.is_plain and each.split != "train"
        }
        if not (common and common.is_plain):
            _check_is_chance(doubtful, bases)
        labels = {path: label for path, label in labels.items() if label.is_plain}
    # A folder that holds every file speaks only for those whose own names don't.
    if common and common.is_plain:
        labels = dict.fromkeys(bases, common) | labels
    _check_are_meant({path: label.split for path, label in labels.items()}, sources)
    if all(label.split == "train" for label in labels.values()):
        return None
    splits = {path: labels[path].split if path in labels else "train" for path in bases}
    chosen = next((split for split in _HELD_OUT if split in splits.values()), "validation")
    roles = {"train": "train", chosen: "validation"}
    splits = {path: roles.get(split, "test") for path, split in splits.items()}
    _report(splits)
    return splits


def _check_is_chance(doubtful: Mapping[Path, _Label], bases: Mapping[Path, Path]) -> None:
    """`my_driving_test` is a title. `corpus_test`, or `a_b_test` beside `a_b`, may be a split."""
    if not doubtful:
        return
    others = {
        _words(name)
        for path, base in bases.items()
        if path not in doubtful
        for name in Path(os.path.relpath(path, base)).parts
    }
    for path, label in doubtful.items():
        is_short = len(rest := _words(label.family)) < 2
        if others and (is_short or rest in others) and not _is_for_training(bases[path]):
            raise UsageError(
                f"it isn't clear whether {path} is for training. To hold it out, move it to a "
                f"folder validation/ or test/.\n{_POOL}"
            )
    host.notify(f"Not taken for a test split: {_some(list(doubtful))}. Move one to a folder test/.")


def _check_are_meant(named: Mapping[Path, str], sources: Sequence[Collection[Path]]) -> None:
    """Beside files that are named for training, one of another name may be anything."""
    mixed = [files for files in sources if any(named.get(path) == "train" for path in files)]
    asked = {path for files in sources if files not in mixed for path in files}
    if unnamed := sorted({path for files in mixed for path in files} - set(named) - asked):
        raise UsageError(
            f"{_some(unnamed)}: named for no split, beside files that are named for training. Move "
            f"it away, or to train on it, add it as a --source of its own.\n{_POOL}"
        )


def _words(name: str) -> tuple[str, ...]:
    """Those before a file's endings."""
    return tuple(re.findall(r"[^\W\d_]+", name.lower().partition(".")[0]))


def _is_for_training(folder: Path) -> bool:
    return is_plain(folder.name) and word_in(folder.name) == "train"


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


def _report(splits: Mapping[Path, str]) -> None:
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


def _some(paths: Sequence[Path]) -> str:
    return f"{paths[0]}" + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
