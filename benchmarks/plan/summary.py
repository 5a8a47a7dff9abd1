"""A plan record, for people."""

import textwrap
from collections.abc import Mapping
from typing import Any

_PASSES = {"default": "1 pass", "high": "3 passes", "highest": "6 passes"}
_BACKENDS = {"triton": "Triton", "cublas": "cuBLAS"}

_Row = tuple[str, str]


def render(record: Mapping[str, Any]) -> str:
    asked, metrics = record["dimensions"], record["metrics"]
    kernel = record["provenance"]["precision"]["attention_kernel"]
    how = {None: "", True: ", compiled", False: ", not compiled"}[asked.get("compile")]
    lines = [
        f"{asked['workload']} ({metrics['parameters']:,} parameters) with {asked['submission']} in "
        f"{asked['framework']} on {asked['topology']}, {asked['sharding']} sharding{how}.",
        f"Figures are estimates for one {_unit(record)}.",
    ]
    training = f"Training step, {asked['precision']}" + f", {kernel} attention" * bool(kernel)
    steps = {training: record["train"], f"Eval step, {asked['eval_precision']}": record["eval"]}
    for title, step in steps.items():
        lines += ["", f"{title}, batch {step['batch_size']}"]
        lines += [f"  {label:<13}{value}" for label, value in _rows(step)]
    if (resume := record["resume"])["memory_bytes"]:
        loading = f"loading the checkpoint takes {_gib(resume['restoring_bytes'])}"
        if (asked["framework"], asked["sharding"]) == ("pytorch", "fsdp"):
            loading = f"trying the whole model at the start, or {loading}"
        lines += ["", "Resume", f"  {'Memory':<13}{_gib(resume['memory_bytes'])} GiB: {loading}"]
    left_out = textwrap.fill(f"Left out: {record['left_out']}.", 100)
    return "\n".join([*lines, "", left_out, _verdict(record)])


def _rows(step: Mapping[str, Any]) -> list[_Row]:
    if "compiler_error" in step:
        return [("Not compiled", step["compiler_error"])]
    parts = ", ".join(f"{name} {_gib(size)}" for name, size in step["memory"].items() if size)
    rows = [("Memory", f"{_gib(step['memory_bytes'])} GiB: {parts}")]
    if "fingerprint" not in step:
        return rows
    collectives = (
        f"{each['count']} {each['kind']} in {each['dtype']} ({each['bytes'] / 1e6:,.1f} MB)"
        for each in step["fingerprint"]["collectives"]
    )
    rows += _gpu_rows(step) if "backends" in step else _tpu_rows(step)
    return [*rows, ("Collectives", ", ".join(collectives) or "none")]


def _gpu_rows(step: Mapping[str, Any]) -> list[_Row]:
    backends = {name: each for name, each in step["backends"].items() if "memory" in each}
    kernels = sorted({kernel for each in backends.values() for kernel in each["kernels"]})
    count = step["recomputed"]
    rows = [("Recomputed", f"{count} operations, to fit in memory" if count else "none")]
    for name, each in backends.items():
        figures = f"{_gib(each['memory_bytes'])} GiB, matmuls: {_matmuls(each)}"
        rows.append((f"With {_BACKENDS[name]}", figures))
    if "triton" not in step["backends"]:
        rows.append(("With Triton", "not compiled: its default tiling doesn't fit a matmul"))
    return [*rows, ("Kernels", ", ".join(kernels) or "none")]


def _tpu_rows(step: Mapping[str, Any]) -> list[_Row]:
    flops, accessed = (step["fingerprint"][key] for key in ("flops", "bytes_accessed"))
    return [
        ("FLOPs", "unknown" if flops is None else f"{flops:.3g}"),
        ("Accessed", "unknown" if accessed is None else f"{accessed / 1e9:,.2f} GB"),
        ("Cycles", f"{step['estimated_cycles'] / 1e6:,.1f} M, estimated"),
        ("Matmuls", _matmuls(step)),
        ("Kernels", ", ".join(step["kernels"]) or "none"),
    ]


def _matmuls(step: Mapping[str, Any]) -> str:
    counts = (f"{n} in {_PASSES.get(name, name)}" for name, n in step["matmuls"].items())
    return ", ".join(counts) or "none"


def _verdict(record: Mapping[str, Any]) -> str:
    metrics, asked, unit = record["metrics"], record["dimensions"], _unit(record)
    is_pool = (unit, asked["framework"]) == ("GPU", "jax")
    size = f"{_gib(metrics['memory_limit_bytes'])} GiB"
    limit = f"JAX's pool of {size}" if is_pool else f"a {unit}'s {size}"
    if not metrics["fits"]:
        return f"It doesn't fit in {limit}. {_advice(record)}"
    peak = max(record[name]["memory_bytes"] for name in ("train", "eval", "resume"))
    verdict = f"It fits in {limit}, with {1 - peak / metrics['memory_limit_bytes']:.0%} free."
    if record["train"].get("recomputed"):
        verdict += " The recomputing costs time: a smaller batch or micro-batch may avoid it."
    return verdict


def _advice(record: Mapping[str, Any]) -> str:
    asked, on_gpu, found, ideas = record["dimensions"], _unit(record) == "GPU", "", []
    if smaller := record["would_fit"]:
        flag = f"--{smaller['flag']}={smaller['value']}"
        found = f"With {flag} the step does, in {_gib(smaller['memory_bytes'])} GiB."
    elif not record["train"]["fits"]:
        if not (asked["remat"] or record["provenance"]["workload"].get("file")):
            ideas += ["--remat"]
        if on_gpu:
            found = "Nor does one example at a time."
        else:
            ideas += [f"a {'smaller ' if asked['micro_batch_size'] else ''}--micro_batch_size"]
    if not record["eval"]["fits"]:
        ideas += ["a smaller eval_batch_size in the workload"]
    if _is_too_large_to_start(record):
        return "At a trial's start each GPU has the whole model. Try larger GPUs, or JAX."
    if smaller and not ideas:
        return found
    if asked["sharding"] == "fsdp":
        ideas += ["more GPUs" if on_gpu else "a larger slice"]
    else:
        ideas += ["--sharding=fsdp"]
    return f"{found} Try {', or '.join(ideas)}.".strip()


def _is_too_large_to_start(record: Mapping[str, Any]) -> bool:
    asked, limit = record["dimensions"], record["metrics"]["memory_limit_bytes"]
    is_fsdp2 = (asked["framework"], asked["sharding"]) == ("pytorch", "fsdp")
    return is_fsdp2 and 8 * record["metrics"]["parameters"] > limit  # Weights and gradients.


def _unit(record: Mapping[str, Any]) -> str:
    return "GPU" if record["provenance"]["devices"]["platform"] == "gpu" else "chip"


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f}"
