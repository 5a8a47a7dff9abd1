"""Reads LoadGen's logs. Every figure of speed in a record is taken from them unchanged."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import CommandError

TOKEN_DTYPE = np.dtype("<i4")
PERCENTILES = (50, 90, 99)
_PREFIX = ":::MLLOG "
_LATENCY_KEYS = {
    "ttft": "result_first_token_{}.00_percentile_latency_ns",
    "tpot": "result_time_per_output_token_{}.00_percentile_ns",
}


@dataclasses.dataclass(frozen=True)
class Reply:
    """What LoadGen was given for one sample."""

    index: int
    tokens: np.ndarray
    token_count: int
    #: None in Offline, where LoadGen neither times it nor logs it.
    first_token: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Logs:
    verdict: str
    #: Why the verdict is INVALID.
    reason: str | None
    ended_too_soon: bool
    #: A test stays VALID whatever errors it logs.
    errors: list[str]
    samples: int
    #: The mean of the counts that LoadGen was told, over all samples.
    tokens_per_sample: float
    metrics: dict[str, float | None]
    replies: list[Reply]


def read(folder: Path) -> Logs:
    try:
        return _parse(folder)
    except (OSError, ValueError, KeyError) as error:
        raise CommandError(f"LoadGen's logs are incomplete: {error!r}.") from None


def _parse(folder: Path) -> Logs:
    lines = (folder / "mlperf_log_detail.txt").read_text(encoding="utf-8").splitlines()
    entries = [json.loads(line.removeprefix(_PREFIX)) for line in lines if line.startswith(_PREFIX)]
    values = {entry["key"]: entry["value"] for entry in entries}
    errors = [str(entry["value"]) for entry in entries if entry["metadata"]["is_error"]]
    errors += ["an error that it didn't describe"] * (values["num_errors"] - len(errors))

    is_offline = values["effective_scenario"] == "Offline"
    if is_offline:
        samples = values["generated_samples_per_query"]
        tokens_per_sec = values["result_tokens_per_second"]
        samples_per_sec = all_samples_per_sec = values["result_samples_per_second"]
    else:
        samples = values["result_query_count"]
        # Not result_token_throughput, which is wrong by a factor of 1e9.
        tokens_per_sec = values["result_completed_tokens_per_second"]
        samples_per_sec = values["result_completed_samples_per_sec"]
        all_samples_per_sec = samples_per_sec * samples / (samples - 1)  # It leaves one out.
    metrics = {"tokens_per_sec": tokens_per_sec, "samples_per_sec": samples_per_sec}
    for name, key in _LATENCY_KEYS.items():
        for p in PERCENTILES:
            metrics[f"{name}_p{p}_ms"] = None if is_offline else values[key.format(p)] / 1e6

    logged = json.loads((folder / "mlperf_log_accuracy.json").read_bytes())
    return Logs(
        verdict=values["result_validity"],
        reason=None if values["result_validity"] == "VALID" else _reason(values),
        ended_too_soon=not values["result_min_duration_met"],
        errors=errors,
        samples=samples,
        tokens_per_sample=tokens_per_sec / all_samples_per_sec,
        metrics=metrics,
        replies=[_reply(entry) for entry in logged],
    )


def _reason(values: dict[str, Any]) -> str:
    reason = values["result_invalid_reason"].strip()
    # LoadGen gives none when early stopping is all that failed.
    for name in () if reason else ("tpot", "ttft"):
        if "unsuccessful" in (advice := values[f"early_stopping_{name}_result"]):
            reason = f"Too many queries were over the {name.upper()} limit to pass it: {advice}"
    return " ".join(reason.replace("*", " ").split())


def _reply(entry: dict[str, Any]) -> Reply:
    first = _tokens(entry["token_data"]) if "token_data" in entry else None
    return Reply(entry["qsl_idx"], _tokens(entry["data"]), entry["token_count"], first)


def _tokens(hexadecimal: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(hexadecimal), TOKEN_DTYPE)
