"""The record that `bench`, `plan`, `infer` and `suite` write: one JSON file for each result."""

import datetime
import secrets
import time
from collections.abc import Mapping
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.records.ownership import storage_errors

FORMAT_VERSION = 1
SUFFIX = ".record.json"


def new_call_id() -> str:
    """A name that no earlier call of a command has, so that one folder can collect many."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def check_writable(folder: Folder) -> None:
    probe = f".probe-{new_call_id()}"
    with storage_errors(f"can't write to --output_dir {folder}", error_type=UsageError):
        folder.write_bytes(probe, b"")
        folder.remove(probe)


def make(
    kind: str,
    *,
    dimensions: Mapping[str, str | int | float | bool | None],
    metrics: Mapping[str, float | None],
    provenance: Mapping[str, Any],
    **details: Any,
) -> dict[str, Any]:
    """`dimensions` say what was measured and `metrics` what came out. Both are flat."""
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "dimensions": dict(dimensions),
        "metrics": dict(metrics),
        **details,
        "provenance": dict(provenance),
    }


def write(folder: Folder, name: str, record: Mapping[str, Any]) -> str:
    """Returns where the record is, for a message."""
    folder.write_json(name + SUFFIX, record)
    return f"{folder}/{name}{SUFFIX}"


def read_all(folder: Folder) -> dict[str, dict[str, Any]]:
    """The records directly in `folder`, by name."""
    names = (name for name in folder.names() if name.endswith(SUFFIX))
    return {name.removesuffix(SUFFIX): read(folder, name) for name in names}


def read(folder: Folder, name: str) -> dict[str, Any]:
    try:
        record = folder.read_json(name)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"can't read the record {folder}/{name}: {error}") from None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise UsageError(f"{folder}/{name} was not written by timetrial.")
    if record["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{folder}/{name} was written by a newer timetrial. Upgrade it.")
    return record
