"""A user's files for each split, found by name, and those that are passed over."""

import dataclasses
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from timetrial.common.errors import UsageError

_NAMES = {"train": "train(?:ing)?", "validation": "val(?:id(?:ation)?)?|dev", "test": "test"}
#: A split's name as a word in a longer one, as in `seg_train`, `train2` or `TestSet`.
_WORD = re.compile(
    rf"(?:(?<![a-zA-Z])|(?<=[a-z])(?=[A-Z]))(?i:testing|{'|'.join(_NAMES.values())})(?![a-z])"
)
#: What tells the parts of one table apart, as in `train_2` or `train-part-0001-of-0004`.
_PART = re.compile(r"[._-](?:(?:part|shard|chunk|of)[._-]?)?(\d+)(?![^._-])")
_MOST_NAMED = 5


@dataclasses.dataclass(frozen=True)
class Found:
    folder: Path
    #: It has `train` and `validation`, or nothing.
    splits: dict[str, list[Path]]
    #: All else in the folder.
    others: tuple[Path, ...]

    @property
    def left_out(self) -> tuple[str, ...]:
        return passed_over(self.others, self.folder, "in no split")

    def using(self, paths: Iterable[Path]) -> "Found":
        """Without the others that are, or hold, files that the splits refer to."""
        used = {os.path.relpath(path, self.folder).partition(os.sep)[0] for path in paths}
        return dataclasses.replace(self, others=tuple(p for p in self.others if p.name not in used))


def find(folder: Path, ending: str | None) -> Found:
    """The files such as `train.csv` or `val_2.csv`, in any case. With no ending, the folders.

    `ending` is a pattern, such as `csv|tsv`. A name that leaves a doubt is refused.
    """
    entries = listed(folder, hidden_too=True)
    visible = [path for path in entries if not is_hidden(path.name)]
    splits = {}
    for split, name in _NAMES.items():
        paths = _tables(visible, name, ending) if ending else _folders(visible, name)
        for path in paths:
            check_link(path)
        if paths:
            splits[split] = paths
    if splits:
        for split in (split for split in ("train", "validation") if split not in splits):
            raise UsageError(
                f"{folder} has {named(visible, folder)}, and nothing for the split {split!r}."
            )
    elif not ending:
        _check_are_no_splits([path for path in visible if path.is_dir()])
    used = {path for paths in splits.values() for path in paths}
    return Found(folder, splits, tuple(path for path in entries if path not in used))


def _tables(entries: list[Path], name: str, ending: str) -> list[Path]:
    """One split's files, whose names may differ only in their numbers."""
    parts: dict[tuple[int, ...], Path] = {}
    stems: dict[str, Path] = {}
    targets: dict[str, Path] = {}
    for path in entries:
        match = re.fullmatch(rf"({name})(?P<rest>([^a-z].*)?)\.(?:{ending})", path.name.lower())
        if not match or path.is_dir():
            continue
        rest = match["rest"]
        if rest[:1] not in "._-" or _WORD.search(rest):
            raise UsageError(
                f"it isn't clear which split {path} is for, if any. Name it as "
                f"{match[1]}_2{path.suffix} to add it to a split, or move it away."
            )
        numbers, stem = tuple(map(int, _PART.findall(rest))), match[1] + _PART.sub("", rest)
        stems.setdefault(stem, path)
        if (linked := targets.setdefault(os.path.realpath(path), path)) != path:
            raise UsageError(f"{linked} and {path.name} are one file, by a link. Keep one.")
        if (first := parts.setdefault(numbers, path)) != path or len(stems) > 1:
            other = first if first != path else next(iter(stems.values()))
            raise UsageError(
                f"{path.parent} has both {other.name} and {path.name}. Keep one, or, if they are "
                f"parts of one split, number them: {match[1]}_1{other.suffix}, "
                f"{match[1]}_2{path.suffix}."
            )
    for path in parts.values():
        if (count := re.search(r"\d[._-]of[._-]?(\d+)", path.name)) and int(count[1]) != len(parts):
            raise UsageError(
                f"{path} is one of {int(count[1]):,} parts, and there are {len(parts):,}."
            )
    return list(parts.values())


def _folders(entries: list[Path], name: str) -> list[Path]:
    """One split's folder, or none."""
    folders = [path for path in entries if not path.is_file()]
    found = [path for path in folders if re.fullmatch(name, path.name, re.I)]
    # Beside `train`, a `train_2` may hold more examples or the same ones.
    numbered = [p for p in folders if re.fullmatch(rf"({name})[\W_]*\d+\)?", p.name, re.I)]
    if found and len(both := found + numbered) > 1:
        raise UsageError(f"{both[0].parent} has both {both[0].name} and {both[1].name}. Keep one.")
    return found


def _check_are_no_splits(folders: list[Path]) -> None:
    """`seg_train` beside `seg_test` is no class. `bullet_train` beside `test_tube` may be one."""
    alike = [path for path in folders if _WORD.search(path.name)]
    rests = [_WORD.sub("", path.name).lower() for path in alike]
    kinds = {(rest, _WORD.findall(p.name)[0].lower()) for rest, p in zip(rests, alike, strict=True)}
    if alike and (len(kinds) > len(set(rests)) or 2 * len(alike) > len(folders)):
        raise UsageError(
            f"{alike[0].parent} has {named(alike, alike[0].parent)}, named like splits. A split's "
            "folder must be named train, validation or test, and a class's otherwise: rename them."
        )


def splits_in(name: str) -> set[str]:
    """The splits that a name mentions, as `knee_val_01.h5` does one."""
    words = [word.lower() for word in _WORD.findall(name)]
    return {split for split, own in _NAMES.items() if any(re.match(own, word) for word in words)}


def check_link(path: Path) -> None:
    if not path.exists():
        raise UsageError(f"{path} is a link that leads nowhere. Repair or remove it.")


def is_hidden(name: str) -> bool:
    """Whether it is what systems and editors leave in a folder."""
    return name.startswith((".", "__MAC"))


def listed(folder: Path, hidden_too: bool = False) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if hidden_too or not is_hidden(path.name))
    except OSError as error:
        raise UsageError(f"can't read {folder}: {error.strerror}.") from None


def named(paths: Sequence[str | Path], folder: Path) -> str:
    """The first few, from `folder` on, and how many more there are."""
    names = [os.path.relpath(p, folder) + "/" * os.path.isdir(p) for p in paths[:_MOST_NAMED]]
    more = len(paths) - len(names)
    return ", ".join(names) + f" and {more:,} more" * (more > 0)


def passed_over(paths: Sequence[str | Path], folder: Path, reason: str) -> tuple[str, ...]:
    """Sentences for `left_out`. `reason` completes "that are". Hidden files have their own."""
    groups: dict[str, list[str | Path]] = {reason: [], "hidden": []}
    for path in paths:
        groups["hidden" if is_hidden(os.path.basename(path)) else reason].append(path)
    kinds = ("file or folder that is", "files or folders that are")
    return tuple(
        f"{len(group):,} {kinds[len(group) > 1]} {why}: {named(group, folder)}."
        for why, group in groups.items()
        if group
    )


def is_held_out(key: str, one_in: int = 10) -> bool:
    """For about that share of all keys, whatever the others are."""
    return zlib.crc32(key.encode(errors="surrogateescape")) % one_in == 0
