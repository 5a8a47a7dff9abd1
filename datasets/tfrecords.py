"""TFRecord files of `tf.train.Example`, without TensorFlow.

A record is its length and its content, each followed by a masked CRC-32C.
"""

import contextlib
import functools
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from timetrial.common.errors import UsageError, require
from timetrial.datasets import host

_SHARD = re.compile(r"\.tfrecord-(\d+)-of-(\d+)")
_LISTS = (("Bytes", "TYPE_BYTES"), ("Float", "TYPE_FLOAT"), ("Int64", "TYPE_INT64"))
_CRC_BYTES = 4


def shards(folder: Path, stem: str, optional: bool = False) -> list[Path]:
    """All of a TFDS split's files, or none if it is `optional`. A part of them is refused."""
    found = {
        (int(match[1]), int(match[2])): path
        for path in folder.glob(f"{stem}.tfrecord-*")
        if (match := _SHARD.fullmatch(path.name.removeprefix(stem)))
    }
    if not (found or optional):
        raise UsageError(f"{folder} has no {stem}.tfrecord-*.")
    count = max((of for _, of in found), default=0)
    for number in (number for number in range(count) if (number, count) not in found):
        raise UsageError(f"{folder} lacks {stem}.tfrecord-{number:05}-of-{count:05}.")
    return [found[number, count] for number in range(count)]


def read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while file.peek(1):
            yield _checked(file, _length(file))


def offsets(path: Path) -> list[int]:
    """Where each record starts. It reads only their lengths."""
    found, end = [0], path.stat().st_size
    with explained(path), path.open("rb", buffering=0) as file:
        while found[-1] < end:
            found.append(file.seek(_length(file) + _CRC_BYTES, os.SEEK_CUR))
        if found.pop() > end:
            raise ValueError("the last record is truncated")
    return found


def read_at(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        host.read_at_random(file.fileno())
        file.seek(offset)
        return _checked(file, _length(file))


def features(record: bytes, *names: str) -> list[Any]:
    """The list of values under each name."""
    found = _example_class().FromString(record).features.feature
    by_name = {entry.key: entry.value.ListFields() for entry in found}
    for name in (name for name in names if name not in by_name):
        raise ValueError(f"a record has the features {', '.join(by_name)}, and no {name}")
    return [by_name[name][0][1].value if by_name[name] else [] for name in names]


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    undecodable = require("google.protobuf.message", "algoperf").DecodeError
    try:
        yield
    except (OSError, ValueError, undecodable) as error:
        raise UsageError(f"can't read {path}: {error}.") from None


def _length(file: IO[bytes]) -> int:
    return int.from_bytes(_checked(file, 8), "little")


def _checked(file: IO[bytes], size: int) -> bytes:
    content, crc = file.read(size), file.read(_CRC_BYTES)
    value = _crc32c()(content)
    if crc != struct.pack("<I", ((value >> 15 | value << 17) + 0xA282EAD8) % 2**32):
        raise ValueError("the record is truncated or altered")
    return content


@functools.cache
def _crc32c() -> Any:
    return require("google_crc32c", "data").value


@functools.cache
def _example_class() -> Any:
    """Every package that ships this schema loads a framework with it."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def message(name: str, *fields: tuple[str, str, str]) -> None:
        added = schema.message_type.add(name=name)
        for number, (label, kind, field) in enumerate(fields, 1):
            typed = {"type": kind} if kind.startswith("TYPE_") else {"type_name": kind}
            added.field.add(name=field, number=number, label=f"LABEL_{label}", **typed)

    for name, kind in _LISTS:
        message(name, ("REPEATED", kind, "value"))
    message("Feature", *(("OPTIONAL", name, f"{name.lower()}_list") for name, _ in _LISTS))
    message("Entry", ("OPTIONAL", "TYPE_STRING", "key"), ("OPTIONAL", "Feature", "value"))
    message("Features", ("REPEATED", "Entry", "feature"))
    message("Example", ("OPTIONAL", "Features", "features"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
