"""The records of one call, as a table for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from timetrial.common.tables import columns

Record = Mapping[str, Any]

_KEY = ("framework", "precision", "contender")


def render(records: Sequence[Record]) -> str:
    empty = [record for record in records if record["dimensions"]["contender"] == "empty"]
    training = [record for record in records if record not in empty]
    tables = (
        [_training_cells(record, training) for record in training],
        [_overhead_cells(record) for record in empty],
    )
    notes = [f"{' '.join(_key(r))}: {r['reason']}" for r in records if r["reason"]]
    blocks = [_heading(records), *(columns(rows, len(_KEY)) for rows in tables if rows)]
    if rates := _matmul_rates(training):
        each = (f"{' '.join(key)} {rate / 1e9:,.0f}" for key, rate in rates.items())
        blocks.append(f"Matmul rate, GFLOP/s: {', '.join(each)}")
    return "\n\n".join(filter(None, [*blocks, "\n".join(notes)]))


def _heading(records: Sequence[Record]) -> str:
    dimensions = records[0]["dimensions"]
    layers = f"layers {dimensions['layers']}, " if dimensions["layers"] else ""
    kinds = filter(None, (record["dimensions"]["device_kind"] for record in records))
    return (
        f"{dimensions['workload']}: {layers}batch "
        f"{dimensions['batch_size']}, {dimensions['data']} data, on {dimensions['devices']} x "
        f"{next(kinds, 'device')}"
    )


def _matmul_rates(records: Sequence[Record]) -> dict[tuple[str, ...], float]:
    """The best that any process measured, for each framework and mode."""
    rates: dict[tuple[str, ...], float] = {}
    for record in records:
        if rate := record["metrics"].get("matmul_flops_per_sec"):
            rates[_key(record)[:2]] = max(rate, rates.get(_key(record)[:2], 0))
    return rates


def _training_cells(record: Record, among: Sequence[Record]) -> dict[str, str]:
    metrics, (framework, precision, _) = record["metrics"], _key(record)
    speeds = {_key(other): other["metrics"].get("tokens_per_sec") for other in among}
    speed = metrics.get("tokens_per_sec")

    def times(*key: str) -> str:
        return f"{speed / other:.2f}" if speed and (other := speeds.get(key)) else ""

    rate = _matmul_rates(among).get((framework, precision))
    samples = [sample["tokens_per_sec"] for sample in record["samples"]]
    cells = dict(zip(_KEY, _key(record), strict=True)) | {
        f"{record['unit']}/s": _number(speed, ",.0f") or record["status"].replace("_", " "),
        "runs": _number(metrics.get("processes"), "d"),
        "spread": f"{(max(samples) - min(samples)) / speed:.0%}" if speed and samples[1:] else "",
        "of matmul": _number(metrics.get("flops_per_sec"), ".0%", 1 / rate) if rate else "",
        "MFU": _number(metrics.get("mfu"), ".1%"),
        "x plain": times(framework, precision, "plain"),
        "x peer": times("pytorch", precision, "peer"),
    }
    if len({key[1] for key in speeds}) > 1:
        cells |= {f"x plain {mode}": times(framework, mode, "plain") for mode in ("tf32", "fp32")}
    return cells | {
        "first step s": _number(metrics.get("first_step_sec"), ",.1f"),
        f"eval {record['unit']}/s": _number(metrics.get("eval_tokens_per_sec"), ",.0f"),
        "peak GiB": _number(metrics.get("peak_memory_bytes"), ".2f", 2**-30),
        "data wait": _number(metrics.get("data_wait_share"), ".2%"),
    }


def _overhead_cells(record: Record) -> dict[str, str]:
    metrics = record["metrics"]
    steps = record["samples"][0]["steps"] if metrics else None
    return dict(zip(_KEY, _key(record), strict=True)) | {
        "ms a step": _number(metrics.get("step_sec"), ".3f", 1000)
        or record["status"].replace("_", " "),
        "runs": _number(metrics.get("processes"), "d"),
        "steps": _number(steps, ",d"),
        "first tenth": _number(metrics.get("first_tenth_step_sec"), ".3f", 1000),
        "last tenth": _number(metrics.get("last_tenth_step_sec"), ".3f", 1000),
        "of which data": _number(metrics.get("data_step_sec"), ".3f", 1000),
    }


def _key(record: Record) -> tuple[str, ...]:
    return tuple(record["dimensions"][name] for name in _KEY)


def _number(value: float | None, form: str, factor: float = 1) -> str:
    return "" if value is None else format(value * factor, form)
