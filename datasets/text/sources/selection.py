"""From the values of `--source` to a source."""

import glob
import os
from collections.abc import Sequence

from timetrial.common.errors import UsageError
from timetrial.datasets import host
from timetrial.datasets.text.sources import algoperf, files, finewebedu, sotu, tfds
from timetrial.datasets.text.sources.source import Source, bad_input

_CHOICES = "sotu, finewebedu, finewebedu:FOLDER, tfds:NAME, algoperf:FOLDER"


def kind_of(names: Sequence[str]) -> str:
    """Cheap, unlike `select`, which may download and build a data set."""
    kinds = [_parse(name)[0] for name in names]
    if len(kinds) > 1 and set(kinds) != {"files"}:
        raise UsageError("--source can be repeated only for files, folders and patterns.")
    return kinds[0]


def select(
    names: Sequence[str],
    text_field: str | None,
    max_tokens: int | None,
    options: files.Options | None = None,
    revision: str | None = None,
) -> Source:
    """`revision` is the one on the hub that an earlier run began with."""
    kind, argument = kind_of(names), _parse(names[0])[1]
    if text_field is not None and kind not in ("files", "tfds"):
        raise UsageError(f"--text_field doesn't apply to the source {kind}.")
    for flag in ("format", "encoding", "splits"):
        if options and getattr(options, flag) is not None and kind != "files":
            raise UsageError(f"--{flag} doesn't apply to the source {kind}.")
    try:
        if kind == "sotu":
            return sotu.open_source()
        if kind == "finewebedu" and argument:
            return finewebedu.open_copy(host.absolute(argument))
        if kind == "finewebedu":
            return finewebedu.open_hub(revision)
        if kind == "algoperf":
            return algoperf.open_source(host.absolute(argument), max_tokens)
        if kind == "tfds":
            return tfds.open_source(argument, text_field or "text")
        return files.open_source(names, text_field or "text", max_tokens, options)
    except OSError as error:
        raise bad_input("can't read the source", error) from None


def _parse(name: str) -> tuple[str, str]:
    """The kind of source, and its name or path."""
    if "://" in name:
        raise UsageError(f"--source={name} is a URL. Download it, or mount its bucket.")
    if name.lower() in ("sotu", "finewebedu"):
        return name.lower(), ""
    prefix, _, argument = name.partition(":")
    if prefix.lower() in ("finewebedu", "tfds", "algoperf") and argument:
        return prefix.lower(), argument
    path = host.absolute(name)
    if tfds.is_prepared(path):
        return "tfds", name
    if algoperf.has_snapshots(path):
        return "algoperf", name
    if not name or not (path.exists() or glob.glob(os.path.expanduser(name), recursive=True)):
        raise UsageError(f"--source={name} matches no file or folder, and is none of {_CHOICES}.")
    return "files", name
