"""`timetrial prepare --source`: text to token shards."""

import decimal
import glob
import os
import signal
from collections.abc import Sequence
from types import FrameType

from absl import flags

from timetrial.common import interrupts
from timetrial.common.errors import UsageError
from timetrial.common.flags import require_flags
from timetrial.common.storage import Folder
from timetrial.datasets import host
from timetrial.datasets.text import tokenization
from timetrial.datasets.text.destination import Destination
from timetrial.datasets.text.manifest import Manifest
from timetrial.datasets.text.prepare import Recipe, prepare
from timetrial.datasets.text.sources import algoperf, files, finewebedu, formats, sotu, tfds
from timetrial.datasets.text.sources.source import Source, bad_input

_SOURCES = "sotu, finewebedu, finewebedu:FOLDER, tfds:NAME, algoperf:FOLDER"


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_multi_string(
        "source",
        None,
        "sotu, finewebedu, finewebedu:FOLDER (a local copy), tfds:NAME, tfds:FOLDER, "
        "algoperf:FOLDER (its train/ and val/), or your own text or token files as a file, a "
        "folder or a quoted glob pattern",
        flag_values=values,
    )
    for name, text in {
        "data_dir": "The folder or URL that will hold the data set.",
        "tokenizer": "gpt2, bytes, a hub name or a tokenizer.json. The default is bytes for "
        "sotu, and gpt2 for all else. For token files, the one that made them.",
        "format": f"One of {formats.NAMES}. Reads a file as this format whatever its name, and "
        "chooses among the files in a folder. The default goes by their endings.",
        "encoding": "The encoding of text, JSON and CSV files, such as cp1252 or utf-16. The "
        "default is UTF-8.",
        "text_field": "The field with the text in JSON, CSV, Parquet, Arrow and TFDS records. "
        "The default is text.",
        "max_tokens": "Make a subset of at most this many tokens in both splits together, such "
        "as 500_000_000 or 5e8.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values=values)
    flags.DEFINE_enum(
        "splits",
        None,
        ["keep", "pool"],
        "For files named train, valid, validation, val or test. keep, the default, keeps those "
        "splits and leaves test out. pool reads all files as one corpus, and splits that.",
        flag_values=values,
    )
    return values


class _Terminated(KeyboardInterrupt):
    """SIGTERM, in the form for which the hub's client stops a download and removes its file."""


def _unwind(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    signal.signal(number, signal.SIG_IGN)  # Launchers repeat it, which would cut the tidying short.
    raise _Terminated


def run(values: flags.FlagValues) -> int:
    require_flags(values, "source", "data_dir")
    try:
        with interrupts.handled_by(_unwind):
            print(_summary(_prepare(values), Folder.at(values.data_dir)))
    except _Terminated:
        signal.raise_signal(signal.SIGTERM)  # An ordinary exit would wait for TFDS's threads.
        return 128 + signal.SIGTERM
    return 0


def _prepare(values: flags.FlagValues) -> Manifest:
    max_tokens = None if values.max_tokens is None else _count(values.max_tokens)
    destination = Destination(values.data_dir)
    kind = _kind_of(values.source)
    # Other sources may take hours to open. Files are quick, and may turn out to need no tokenizer.
    tokenizer = None if kind == "files" else _tokenizer(values.tokenizer, kind)
    options = files.Options(values.format, values.encoding, values.splits, values.tokenizer)
    revision = destination.revision() if kind == "finewebedu" else None
    source = open_source(values.source, values.text_field, max_tokens, options, revision)
    tokenizer = tokenizer or source.tokenizer or _tokenizer(values.tokenizer, kind)
    return prepare(Recipe(source, tokenizer, max_tokens), values.data_dir)


def _count(text: str) -> int:
    try:
        number = decimal.Decimal(text)
        if 1 <= number < 2**63 and number == int(number):
            return int(number)
    except decimal.InvalidOperation:
        pass
    raise UsageError(f"--max_tokens={text} is not a positive whole number, such as 5000 or 5e8.")


def _tokenizer(name: str | None, source_kind: str) -> tokenization.Tokenizer:
    if source_kind != "algoperf":
        return tokenization.load(name or ("bytes" if source_kind == "sotu" else "gpt2"))
    if name and tokenization.load(name).identity != "gpt2":
        raise UsageError("AlgoPerf's snapshots hold GPT-2 tokens already. Leave --tokenizer out.")
    return tokenization.GPT2_IDS


def _summary(manifest: Manifest, folder: Folder) -> str:
    train, validation = (
        f"{split.num_tokens:,} tokens in {split.num_documents:,} documents"
        for split in (manifest.train, manifest.validation)
    )
    separator = "none" if manifest.separator == tokenization.NO_SEPARATOR else manifest.separator
    return (
        f"{folder} is ready{'' if manifest.complete else ' (a subset of the corpus)'}.\n"
        f"  train        {train}\n"
        f"  validation   {validation}\n"
        f"  tokenizer    {manifest.tokenizer}, vocabulary {manifest.vocab_size:,}, "
        f"separator {separator}\n"
        f"  fingerprint  {manifest.fingerprint}"
    ) + (f"\nwarning: {manifest.overlap}." if manifest.overlap else "")


def _kind_of(names: Sequence[str]) -> str:
    """Cheap, unlike `open_source`, which may download and build a data set."""
    kinds = [_parse_source(name)[0] for name in names]
    if len(kinds) > 1 and set(kinds) != {"files"}:
        raise UsageError("--source can be repeated only for files, folders and patterns.")
    return kinds[0]


def open_source(
    names: Sequence[str],
    text_field: str | None,
    max_tokens: int | None,
    options: files.Options,
    revision: str | None = None,
) -> Source:
    """`revision` is the one on the hub that an earlier run began with."""
    kind, argument = _kind_of(names), _parse_source(names[0])[1]
    if text_field is not None and kind not in ("files", "tfds"):
        raise UsageError(f"--text_field doesn't apply to the source {kind}.")
    for flag in ("format", "encoding", "splits"):
        if getattr(options, flag) is not None and kind != "files":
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


def _parse_source(name: str) -> tuple[str, str]:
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
        raise UsageError(f"--source={name} matches no file or folder, and is none of {_SOURCES}.")
    return "files", name
