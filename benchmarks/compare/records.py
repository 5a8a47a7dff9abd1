"""Reads two sets of `bench` records, pairs the comparable rows, and says what differs."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from timetrial.benchmarks import result_files
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.records.ownership import storage_errors

_MAX_DEPTH = 3
_ROW = ("framework", "precision", "contender")
_SIZE = ("workload", "layers", "batch_size", "devices", "data")
Record = Mapping[str, Any]
# Earlier releases didn't record these.
_LATER = ("hardware threads", "model structure", "library ")


@dataclasses.dataclass(frozen=True)
class Series:
    """One row's processes, from one call of `bench` or from several."""

    #: The first record that has samples, if any has.
    record: Record
    #: Steps a second, by call and round.
    speeds: Mapping[tuple[str, int], float]

    @property
    def name(self) -> str:
        return " ".join(str(self.record["dimensions"][name]) for name in _ROW)

    @property
    def size(self) -> dict[str, Any]:
        return {name: self.record["dimensions"][name] for name in _SIZE}


def read(location: str) -> list[dict[str, Any]]:
    """The `bench` records in a file, or in a folder and its sub-folders."""
    folder = Folder.at(location)
    with storage_errors(f"can't read {location}", error_type=UsageError):
        if folder.name.endswith(result_files.SUFFIX) and folder.fs.isfile(folder.path):
            parent = Folder(folder.fs, folder.path.rpartition("/")[0])
            found = {str(folder): result_files.read(parent, folder.name)}
        elif folder.fs.isdir(folder.path):
            found = dict(_walk(folder, _MAX_DEPTH))
        else:
            raise UsageError(f"{location} is neither a folder nor a {result_files.SUFFIX} file.")
    benches = {path: record for path, record in found.items() if record.get("kind") == "bench"}
    if not benches:
        raise UsageError(f"{location} holds no record of `timetrial bench`.")
    for path, record in benches.items():
        if not _is_sound(record):
            raise UsageError(f"{path} is damaged: it lacks a part of a `bench` record.")
    return list(benches.values())


def pair(a: Sequence[Record], b: Sequence[Record]) -> list[tuple[Series | None, Series | None]]:
    """A row that one side lacks is paired with None. Rows that are unlike are refused."""
    left, right = _pool(a, "A"), _pool(b, "B")
    pairs = [(left.get(key), right.get(key)) for key in left | right]
    lone_a, lone_b = ([p[side] for p in pairs if p[1 - side] is None] for side in (0, 1))
    for one, other in pairs + [(x, y) for x in lone_a for y in lone_b]:
        if one and other and one.name == other.name and (unlike := _unlike(one, other)):
            raise UsageError(f"A and B are not alike, in {one.name}: {'; '.join(unlike[:3])}.")
    if not any(one and other and one.speeds for one, other in pairs):
        measured = [", ".join(s.name for s in side.values() if s.speeds) for side in (left, right)]
        raise UsageError(
            f"no row was measured in both. A has {measured[0] or 'none'}, and B has "
            f"{measured[1] or 'none'}."
        )
    return pairs


def _walk(folder: Folder, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, record in result_files.read_all(folder).items():
        yield f"{folder}/{name}{result_files.SUFFIX}", record
    for name in folder.names() if depth else ():
        if not name.startswith(".") and folder.fs.isdir(folder.file(name)):
            yield from _walk(folder / name, depth - 1)


def _is_sound(record: Record) -> bool:
    try:
        _key(record), record["status"], record["reason"], record["fingerprint"]
        if speeds := _speeds(record):
            settings(record)
            conditions(record)
        return all(0 < speed < math.inf for speed in speeds.values())
    except (KeyError, TypeError, AttributeError, ZeroDivisionError, RecursionError):
        return False


def _key(record: Record) -> tuple[str, ...]:
    return tuple(str(record["dimensions"][name]) for name in (*_ROW, *_SIZE))


def _speeds(record: Record) -> dict[tuple[str, int], float]:
    samples = record["samples"] if record["status"] == "ok" else []
    return {(record["call"], sample["round"]): 1 / sample["step_sec"] for sample in samples}


def _pool(side: Sequence[Record], label: str) -> dict[tuple[str, ...], Series]:
    pooled: dict[tuple[str, ...], Series] = {}
    for record in side:
        new, old = Series(record, _speeds(record)), pooled.get(_key(record))
        if old and old.speeds and new.speeds:
            mixed = _unlike(old, new) + changed_settings(old.record, record)
            if mixed:
                raise UsageError(
                    f"{label} holds unlike records of {new.name} ({mixed[0]}). Give a folder or a "
                    "file that holds one kind."
                )
            # A copy of a record has the same keys, so it doesn't count twice.
            new = Series(old.record, {**old.speeds, **new.speeds})
        pooled[_key(record)] = old if old and old.speeds and not new.speeds else new
    return pooled


def _unlike(one: Series, other: Series) -> list[str]:
    unlike = differences(one.size, other.size)
    if one.speeds and other.speeds and not unlike:
        return _where_recorded(conditions(one.record), conditions(other.record))
    return unlike


def conditions(record: Record) -> dict[str, Any]:
    """What must be the same for two speeds to be compared."""
    block = record["provenance"]
    workload = block["workload"]
    file = workload.get("file") and workload["file"]["sha256"][:12]
    parts = {"hardware": block["devices"], "workload file": file, "model": workload["model"]}
    structure = block.get("model_structure")
    return dict(_flat(parts | ({"model structure": structure[:12]} if structure else {})))


def settings(record: Record) -> dict[str, Any]:
    """What may differ, and may explain a change in speed."""
    block = record["provenance"]
    precision, git = block["precision"], block["git"]
    dirty = " (with uncommitted changes)" if git["dirty"] else ""
    parts = {
        "package": block["packages"],
        "commit": git["commit"] and git["commit"][:12] + dirty,
        "recorded threads": block["devices"].get("threads"),
        "flag": block["execution"],
        "variable": precision["environment"] | record.get("variables", {}),
        "attention kernel": precision["attention_kernel"],
        "matmuls": precision["realisation"],
        "plug-in": block["submission"]["sha256"][:12],
        "library": (block.get("workload_packages") or {})
        | (block["submission"].get("packages") or {}),
        "data": block["data"]["fingerprint"][:12],
    }
    return dict(_flat(parts))


def changed_settings(a: Record, b: Record) -> list[str]:
    sides, data = [settings(a), settings(b)], [one["provenance"]["data"] for one in (a, b)]
    if not all("sampled_fingerprint" in one for one in data):  # An earlier release had no other.
        for side, one in zip(sides, data, strict=True):
            side["data"] = (one.get("sampled_fingerprint") or one["fingerprint"])[:12]
    return _where_recorded(*sides)


def _where_recorded(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    lone = {name for name in a.keys() ^ b.keys() if name.startswith(_LATER)}
    return differences(*({k: v for k, v in side.items() if k not in lone} for side in (a, b)))


def changed_costs(a: Record, b: Record) -> list[str] | None:
    """None unless both have one."""
    if not (a["fingerprint"] and b["fingerprint"]):
        return None
    return differences(_costs(a["fingerprint"]), _costs(b["fingerprint"]))


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    changed = (name for name in {**a, **b} if a.get(name) != b.get(name))
    return [f"{name}: {_change(a.get(name), b.get(name))}" for name in changed]


def _costs(fingerprint: Record) -> dict[str, Any]:
    costs = {key.replace("_", " "): value for key, value in fingerprint.items()}
    for entry in costs.pop("collectives"):
        name = f"{entry['kind']} in {entry['dtype']}"
        costs |= {f"{name}, count": entry["count"], f"{name}, bytes": entry["bytes"]}
    return costs


def _change(old: Any, new: Any) -> str:
    text = f"{_shown(old)} -> {_shown(new)}"
    are_large = all(type(value) in (int, float) and value > 10_000 for value in (old, new))
    return f"{text} ({new / old - 1:+.2%})" if are_large else text


def _shown(value: Any) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if type(value) in (int, float) else str(value)


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key} ")
        else:
            yield prefix + key, value
