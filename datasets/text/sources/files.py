"""The user's own files, named one by one, by folder or by glob pattern."""

import collections
import dataclasses
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from timetrial.common.errors import UsageError
from timetrial.datasets import host
from timetrial.datasets.text.sources import formats, listing, splits, token_files
from timetrial.datasets.text.sources.formats import Format
from timetrial.datasets.text.sources.source import KEPT_SPLITS, Part, Source


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of these names. None stands for one that was left out."""

    format: str | None = None
    encoding: str | None = None
    splits: str | None = None
    tokenizer: str | None = None


def open_source(
    patterns: Sequence[str], field: str, max_tokens: int | None, options: Options
) -> Source:
    format = None if options.format is None else formats.named(options.format)
    kinds, bases, sources = _find(patterns, format)
    _check(options, field, set(kinds.values()))
    flags = " ".join(f"--source={host.absolute(pattern)}" for pattern in patterns)
    flags += "" if field == "text" else f" --text_field={field}"
    flags += "" if format is None else f" --format={format.names[0]}"
    flags += "" if options.encoding is None else f" --encoding={options.encoding}"
    holds_ids = formats.TOKENS in kinds.values()
    own = None if options.splits == "pool" else _own_splits(patterns, bases, sources, holds_ids)
    flags += KEPT_SPLITS if own else ""
    used = {path: own[path] if own else "train" for path in kinds if not own or own[path] != "test"}
    counts = collections.Counter(kinds[path].title for path in used)
    host.notify(f"Files to read: {', '.join(f'{n:,} {name}' for name, n in counts.items())}.")
    if holds_ids:
        return token_files.open_source(used, flags, options.tokenizer, max_tokens, bool(format))

    parts = [formats.part(path, kinds[path], field, options.encoding) for path in used]
    # Reading each file's start shows a wrong field or encoding now, and not in an hour.
    if empty := [part.name for part in parts if not any(map(len, part.read()))]:
        host.notify(f"Files with no text: {len(empty):,}, such as {empty[0]}.")
    source = Source("files", flags, parts, {"files": len(parts)})
    if "validation" not in used.values():
        return source
    parts = [
        dataclasses.replace(part, split=split, version=f"{part.version} {split}")
        for part, split in zip(parts, used.values(), strict=True)
    ]
    return _with_own_validation(source, parts, set(empty), max_tokens)


def _find(
    patterns: Sequence[str], format: Format | None
) -> tuple[dict[Path, Format], dict[Path, Path], list[set[Path]]]:
    """Each file once, with its format and the folder that it was found under, and by pattern."""
    kinds, bases, sources, seen = {}, {}, list[set[Path]](), dict[Path, Path]()
    for pattern in patterns:
        base = listing.base(pattern)
        sources.append(set())
        for path, kind in listing.find(pattern, format).items():
            sources[-1].add(first := seen.setdefault(path.resolve(), path))
            if first not in kinds:
                kinds[path], bases[path] = kind, base
    if not kinds:
        raise UsageError(f"{patterns[0]} holds only caches of Arrow data, and no saved data set.")
    return kinds, bases, sources


def _check(options: Options, field: str, kinds: set[Format]) -> None:
    if formats.TOKENS in kinds and len(kinds) > 1:
        raise UsageError("token files and text can't go into one data set.")
    if formats.TOKENS in kinds and field != "text":
        raise UsageError("--text_field doesn't apply to token files.")
    if options.encoding is None:
        return
    if not any(kind.decode for kind in kinds):
        raise UsageError(f"--encoding doesn't apply to {kinds.pop().title} files.")
    try:
        io.TextIOWrapper(io.BytesIO(), options.encoding)
    except LookupError:
        raise UsageError(
            f"--encoding={options.encoding} is not a text encoding that Python knows, such as "
            "utf-8, utf-16 or cp1252."
        ) from None


def _own_splits(
    patterns: Sequence[str],
    bases: Mapping[Path, Path],
    sources: Sequence[set[Path]],
    holds_ids: bool,
) -> dict[Path, str] | None:
    if len(patterns) > 1:
        return splits.assign(bases, sources, holds_ids)
    named = host.absolute(patterns[0])
    own = None if named.is_file() else splits.assign(bases, sources, holds_ids)
    if not own and splits.is_plain(named.name) and splits.word_in(named.name) != "train":
        host.notify(f"Training on {named}, whatever its name says: it is the only --source.")
    return own


def _with_own_validation(
    source: Source, parts: Sequence[Part], empty: set[str], max_tokens: int | None
) -> Source:
    validation = [part for part in parts if part.split == "validation"]
    train = [part for part in parts if part.split == "train"]
    for group in (train, validation):
        if all(part.name in empty for part in group):
            raise UsageError(f"the {group[0].split} split has no text: {group[0].name} is empty.")
    sizes = (sum(part.text_bytes for part in group) for group in (validation, parts))
    limit = None if max_tokens is None else splits.validation_share(max_tokens, *sizes)
    return dataclasses.replace(source, parts=validation + train, max_validation_tokens=limit)
