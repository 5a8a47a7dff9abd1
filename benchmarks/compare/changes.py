"""What differs between two `bench` records, in words."""

from collections.abc import Iterator, Mapping
from typing import Any

Record = Mapping[str, Any]
# Earlier releases didn't record these.
_LATER = ("hardware threads", "model structure", "library ")


def conditions(record: Record) -> dict[str, Any]:
    """What must be the same for two speeds to be compared."""
    block = record["provenance"]
    workload = block["workload"]
    file = workload.get("file") and workload["file"]["sha256"][:12]
    parts = {"hardware": block["devices"], "workload file": file, "model": workload["model"]}
    structure = block.get("model_structure")
    return dict(_flat(parts | ({"model structure": structure[:12]} if structure else {})))


def unlike(a: Record, b: Record) -> list[str]:
    return _where_recorded(conditions(a), conditions(b))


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


def between(a: Record, b: Record) -> list[str]:
    sides, data = [settings(a), settings(b)], [one["provenance"]["data"] for one in (a, b)]
    if not all("sampled_fingerprint" in one for one in data):  # An earlier release had no other.
        for side, one in zip(sides, data, strict=True):
            side["data"] = (one.get("sampled_fingerprint") or one["fingerprint"])[:12]
    return _where_recorded(*sides)


def _where_recorded(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    lone = {name for name in a.keys() ^ b.keys() if name.startswith(_LATER)}
    return differences(*({k: v for k, v in side.items() if k not in lone} for side in (a, b)))


def in_costs(a: Record, b: Record) -> list[str] | None:
    """None unless both have one."""
    if not (a["fingerprint"] and b["fingerprint"]):
        return None
    return differences(_figures(a["fingerprint"]), _figures(b["fingerprint"]))


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    changed = (name for name in {**a, **b} if a.get(name) != b.get(name))
    return [f"{name}: {_change(a.get(name), b.get(name))}" for name in changed]


def _figures(fingerprint: Record) -> dict[str, Any]:
    figures = {key.replace("_", " "): value for key, value in fingerprint.items()}
    for entry in figures.pop("collectives"):
        name = f"{entry['kind']} in {entry['dtype']}"
        figures |= {f"{name}, count": entry["count"], f"{name}, bytes": entry["bytes"]}
    return figures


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
