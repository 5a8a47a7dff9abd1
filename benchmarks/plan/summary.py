"""A plan record, for people."""

from collections.abc import Callable, Mapping
from typing import Any

_PASSES = {"default": "1 pass", "high": "3 passes", "highest": "6 passes"}


def render(record: Mapping[str, Any]) -> str:
    asked, metrics = record["dimensions"], record["metrics"]
    kernel = record["provenance"]["precision"]["attention_kernel"]
    lines = [
        f"{asked['workload']} ({metrics['parameters']:,} parameters) with {asked['submission']} "
        f"on {asked['topology']}, {asked['sharding']} sharding. Figures are per chip."
    ]
    for title, step in (
        (f"Training step, {asked['precision']}, {kernel} attention", record["train"]),
        (f"Eval step, {asked['eval_precision']}", record["eval"]),
    ):
        lines += ["", f"{title}, batch {step['batch_size']}"]
        lines += [f"  {label:<13}{value}" for label, value in _rows(step)]
    return "\n".join([*lines, "", _verdict(record)])


def _rows(step: Mapping[str, Any]) -> list[tuple[str, str]]:
    if "compiler_error" in step:
        return [("Not compiled", step["compiler_error"])]
    cost = step["fingerprint"]
    parts = ", ".join(f"{name} {_gib(size)}" for name, size in step["memory"].items() if size)
    matmuls = (f"{n} in {_PASSES.get(name, name)}" for name, n in step["matmuls"].items())
    collectives = (
        f"{each['count']} {each['kind']} in {each['dtype']} ({each['bytes'] / 1e6:,.1f} MB)"
        for each in cost["collectives"]
    )
    return [
        ("Memory", f"{_gib(step['memory_bytes'])} GiB: {parts}"),
        ("FLOPs", _if_known(cost["flops"], lambda flops: f"{flops:.3g}")),
        ("Accessed", _if_known(cost["bytes_accessed"], lambda size: f"{size / 1e9:,.2f} GB")),
        ("Cycles", f"{step['estimated_cycles'] / 1e6:,.1f} M, estimated"),
        ("Matmuls", ", ".join(matmuls) or "none"),
        ("Kernels", ", ".join(step["kernels"]) or "none"),
        ("Collectives", ", ".join(collectives) or "none"),
    ]


def _verdict(record: Mapping[str, Any]) -> str:
    limit = f"a chip's {_gib(record['metrics']['memory_limit_bytes'])} GiB"
    if record["metrics"]["fits"]:
        return f"It fits in {limit}."
    asked, advice = record["dimensions"], []
    if not record["train"]["fits"]:
        advice += [] if asked["remat"] else ["--remat"]
        advice += [f"a {'smaller ' if asked['micro_batch_size'] else ''}--micro_batch_size"]
    if not record["eval"]["fits"]:
        advice += ["a smaller eval_batch_size in the workload"]
    advice += ["a larger slice"] if asked["sharding"] == "fsdp" else ["--sharding=fsdp"]
    return f"It doesn't fit in {limit}. Try {', or '.join(advice)}."


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f}"


def _if_known(value: float | None, show: Callable[[float], str]) -> str:
    return "unknown" if value is None else show(value)
