"""The stored format: shards of little-endian token ids, and a manifest that is written last."""

import dataclasses
import hashlib
import json
import re
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder

FORMAT_VERSION = 1
MANIFEST = "token_manifest.json"
UNFINISHED = "token_manifest.unfinished"  # Marks the shards beside it as a preparation's own.
LOCK = "token_manifest.lock"
PROGRESS = "token_manifest.progress"
REVISION = "token_manifest.revision"  # The one on the hub that unfinished work began with.
SHARED = "training_documents_in_validation"  # In `origin`, if there are any.
SHARD_TOKENS = 2**27  # Part of the format: the fingerprint is made of the shards' checksums.
SHARD_NAME = re.compile(r"(train|validation)-\d{5,}\.tokens")


def shard_name(split: str, index: int) -> str:
    return f"{split}-{index:05d}.tokens"


def is_own_file(name: str) -> bool:
    """Whether a data set, finished or not, may have a file of this name."""
    written = (MANIFEST, UNFINISHED, REVISION)
    scratch = name.endswith(".partial") and any(name.startswith(f".{own}.") for own in written)
    fixed = name in (*written, LOCK, PROGRESS, f"{PROGRESS}-journal")
    return fixed or scratch or bool(SHARD_NAME.fullmatch(name))


def token_dtype(vocab_size: int) -> np.dtype:
    """The narrowest type that holds every id."""
    return np.min_scalar_type(vocab_size - 1).newbyteorder("<")


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Shard:
    name: str
    size_bytes: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class Split:
    num_documents: int
    num_tokens: int
    shards: tuple[Shard, ...]


@dataclasses.dataclass(frozen=True)
class Manifest:
    source: str
    origin: dict[str, Any]  # Where the text came from, for people to read.
    recipe: str  # A digest of the inputs and options, by which `prepare` knows its own result.
    complete: bool
    tokenizer: str
    vocab_size: int
    separator: int
    train: Split
    validation: Split

    @property
    def dtype(self) -> np.dtype:
        return token_dtype(self.vocab_size)

    @property
    def shards(self) -> tuple[Shard, ...]:
        return self.train.shards + self.validation.shards

    @property
    def overlap(self) -> str | None:
        """A sentence, if the source's own splits share documents."""
        if not (count := self.origin.get(SHARED)):
            return None
        return (
            f"{count:,} of {self.train.num_documents:,} training documents are also in validation"
        )

    @property
    def fingerprint(self) -> str:
        splits = (self.train, self.validation)
        checksums = [[shard.sha256 for shard in split.shards] for split in splits]
        return digest([self.dtype.itemsize, checksums])

    def write(self, folder: Folder) -> None:
        fields = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "dtype": self.dtype.name,
            **dataclasses.asdict(self),
        }
        folder.write_json(MANIFEST, {**fields, "checksum": digest(fields)})

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        fields = _checked_fields(folder)
        for name in ("train", "validation"):
            shards = tuple(Shard(**shard) for shard in fields[name]["shards"])
            fields[name] = Split(**{**fields[name], "shards": shards})
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})


def _checked_fields(folder: Folder) -> dict[str, Any]:
    try:
        fields = folder.read_json(MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        if folder.has(UNFINISHED):
            raise UsageError(
                f"the data in {folder} is unfinished. "
                "Run the same `timetrial prepare` command again to finish it."
            ) from None
        raise UsageError(f"no data set in {folder}. Make one with `timetrial prepare`.") from None
    except ValueError:
        fields = None
    if isinstance(fields, dict):
        version = fields.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UsageError(
                f"the data in {folder} has format version {version}, and this release reads up "
                f"to {FORMAT_VERSION}. Upgrade timetrial."
            )
        if fields.pop("checksum", None) == digest(fields):
            return fields
    raise damaged(folder, f"{MANIFEST} was truncated or altered")


def damaged(folder: Folder, fault: str) -> UsageError:
    return UsageError(
        f"the data in {folder} is damaged: {fault}. "
        "Restore it from a copy, or delete the data set and prepare it again."
    )
