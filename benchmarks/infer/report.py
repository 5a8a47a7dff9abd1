"""The record of one inference test, and its summary for the console."""

import collections
import dataclasses
from typing import Any

from timetrial.benchmarks import result_files
from timetrial.benchmarks.infer.accuracy import Accuracy
from timetrial.benchmarks.infer.engine import Lengths
from timetrial.benchmarks.infer.loadgen_logs import PERCENTILES, Logs
from timetrial.benchmarks.infer.settings import Load, Settings
from timetrial.benchmarks.infer.trained import Trial


@dataclasses.dataclass(frozen=True)
class Measurement:
    logs: Logs
    accuracy: Accuracy
    peak_memory_bytes: int
    uncached_tokens_per_sec: float | None
    provenance: dict[str, Any]


def failures(logs: Logs, accuracy: Accuracy) -> list[str]:
    found = []
    if logs.errors:
        which = "an error" if len(logs.errors) == 1 else f"{len(logs.errors):,} errors, the first"
        found.append(f"LoadGen logged {which}: {logs.errors[0].rstrip('.')}.")
    if logs.verdict != "VALID":
        found.append(f"LoadGen's verdict is {logs.verdict}. {logs.reason}")
    return found + accuracy.failures()


def record(
    trial: Trial, settings: Settings, pool_size: int, measured: Measurement, logs_name: str
) -> dict[str, Any]:
    logs, accuracy, load = measured.logs, measured.accuracy, settings.load
    problems = failures(logs, accuracy)
    metrics = logs.metrics | {
        "agreement": accuracy.agreement,
        "exact_agreement": accuracy.exact_agreement,
        "peak_memory_bytes": measured.peak_memory_bytes,
    }
    if uncached := measured.uncached_tokens_per_sec:
        speedup = (metrics["tokens_per_sec"] or 0) / uncached
        metrics |= {"uncached_tokens_per_sec": uncached, "speedup_over_uncached": speedup}
    return result_files.make(
        "infer",
        dimensions={
            "workload": trial.task.name,
            "scenario": settings.scenario,
            "framework": settings.framework,
            "precision": settings.precision,
            "device_kind": measured.provenance["devices"]["kind"],
            "batch_size": settings.batch_size,
            "trained_framework": trial.framework,
            "trained_precision": trial.precision,
            **{field.name: getattr(load, field.name, None) for field in dataclasses.fields(Load)},
        },
        metrics=metrics,
        provenance=measured.provenance | {"data": trial.provenance["data"]},
        status="failed" if problems else "ok",
        failures=problems,
        loadgen={
            "verdict": logs.verdict,
            "reason": logs.reason,
            "errors": dict(collections.Counter(logs.errors).most_common(10)),
            "samples": logs.samples,
            "min_duration_sec": settings.min_duration_sec,
            "logs": logs_name,
        },
        accuracy=dataclasses.asdict(accuracy),
        requests={
            "pool_size": pool_size,
            **dataclasses.asdict(Lengths.of(trial.task.config.context)),
        },
        checkpoint={
            "trial": str(trial.folder),
            "step": trial.checkpoint.step,
            "weights_sha256": trial.weights_sha256,
            **{key: trial.provenance.get(key) for key in ("seed", "submission", "git")},
        },
    )


def heading(trial: Trial, settings: Settings, pool_size: int) -> str:
    lengths = Lengths.of(trial.task.config.context)
    rate = f" at {settings.load.target_qps:g} queries/s" if settings.load else ""
    return (
        f"{settings.scenario.title()}{rate}: {trial.task.name}, step "
        f"{trial.checkpoint.step:,}, served by {settings.framework} in {settings.precision}\n"
        f"  {pool_size:,} prompts of {lengths.shortest_prompt} to {lengths.longest_prompt} tokens, "
        f"replies of {lengths.reply}, batch {settings.batch_size}"
    )


def summary(record: dict[str, Any]) -> str:
    dimensions, metrics, judged = record["dimensions"], record["metrics"], record["accuracy"]
    realisation = record["provenance"]["precision"]["realisation"]
    # `g` gives the six digits of LoadGen's own log.
    rows = {
        "Device": f"{dimensions['device_kind']} ({realisation})",
        "Tokens/s": f"{metrics['tokens_per_sec']:g}",
    }
    for name in ("ttft", "tpot") if dimensions["scenario"] != "offline" else ():
        shown = ", ".join(f"p{p} {metrics[f'{name}_p{p}_ms']:.2f}" for p in PERCENTILES)
        rows[name.upper()] = f"{shown} ms (limit {dimensions[f'{name}_limit_ms']:g})"
    if "speedup_over_uncached" in metrics:
        rows["Uncached"] = (
            f"{metrics['uncached_tokens_per_sec']:.4g} tokens/s one at a time: Offline is "
            f"{metrics['speedup_over_uncached']:.1f} times that"
        )
    if judged["agreement"] is not None:
        rows["Accuracy"] = (
            f"{judged['agreement']:.3%} of {judged['tokens']:,} tokens agree with fp32 (threshold "
            f"{judged['threshold']['agreement']:.1%}), {judged['exact_agreement']:.3%} exactly"
        )
    rows["LoadGen"] = f"{record['loadgen']['verdict']}, {record['loadgen']['samples']:,} samples"
    rows["Result"] = f"{record['status']} (not an MLPerf submission)"
    return "\n".join(f"{label:<9} {text}" for label, text in rows.items())
