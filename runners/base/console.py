"""What a person sees while a trial runs. Only rank 0 speaks, except for warnings."""

import logging
import math
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any, TextIO

from absl import logging as absl_logging
from tqdm import tqdm

from timetrial.common.errors import drop_output
from timetrial.common.metrics import Metric, is_data_bound
from timetrial.workloads.execution import OPTIMIZER_FORMATS

_REFRESH_SEC = 0.5
_quiet = threading.Event()


def keep_quiet() -> None:
    """From now on this process prints only warnings and errors."""
    drop_output(sys.stdout)
    _quiet.set()


def say(message: str) -> None:
    _write(message, sys.stdout)


def warn(message: str) -> None:
    _write(f"warning: {message}", sys.stderr)


def _write(message: str, stream: TextIO) -> None:
    try:
        tqdm.write(message, file=stream)
        stream.flush()
    except BrokenPipeError:  # A trial outlives its reader.
        drop_output(stream)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _write(self.format(record), sys.stderr)


def show_plugin_logs(leader: bool) -> None:
    logger = absl_logging.get_absl_logger()
    logger.handlers, logger.propagate = [_AboveTheBar()], False
    logger.setLevel(logging.INFO if leader else logging.WARNING)


class ProgressBar:
    """Shown on a terminal. A log file gets the eval lines alone."""

    def __init__(self, unit: str, leader: bool) -> None:
        self._unit = unit
        self._bar = tqdm(
            total=1,
            bar_format="{desc} |{bar}| {percentage:3.0f}% of budget",
            disable=None if leader and not _quiet.is_set() else True,
            dynamic_ncols=True,
            leave=False,
        )
        self._next_refresh = 0.0

    def is_stale(self) -> bool:
        return not self._bar.disable and time.monotonic() >= self._next_refresh

    def show(
        self, step: int, loss: float | None, tokens: int, training_sec: float, share_used: float
    ) -> None:
        self._next_refresh = time.monotonic() + _REFRESH_SEC
        self._bar.n = min(share_used, 1)
        shown = "-" if loss is None else f"{loss:.3f}"
        rate = tokens / training_sec if training_sec else 0
        self._bar.set_description_str(f"step {step:,}  loss {shown}  {rate:,.0f} {self._unit}/s")

    def close(self) -> None:
        self._bar.close()


def eval_line(row: Mapping[str, Any], metric: Metric) -> str:
    return (
        f"eval  step {row['global_step']:>6,}  {row['score']:>8,.1f} s  "
        f"train loss {_shown(row['train/loss'])}  "
        f"validation {metric.name} {_shown(row[metric.column])}"
    )


def _shown(value: float) -> str:
    return f"{value:.3e}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"


def heading(name: str, provenance: Mapping[str, Any]) -> str:
    precision, devices, rules = (provenance[key] for key in ("precision", "devices", "rules"))
    metric, kernel = provenance["workload"]["metric"]["name"], precision["attention_kernel"]
    goal = "no target" if rules["target"] is None else f"target {metric} {rules['target']:g}"
    unit = provenance["unit"]
    budgets = {"steps": rules["budget_steps"], unit: rules["budget_tokens"]}
    counted = (f"{count:,} {what}" for what, count in budgets.items() if count)
    budget = next(counted, f"{rules['budget_sec']:,g} s")
    share = precision.get("share_in_mode")
    lines = [
        f"{name}: {provenance['workload']['name']} in {provenance['framework']} on "
        f"{devices['count']} x {devices['kind']}",
        f"  {precision['mode']} ({precision['realisation']}, measured matmul error "
        f"{precision['matmul_error']:.1e})"
        + ("" if share is None else f" in {percent(share)} of the multiplications")
        + (f", attention {kernel}" if kernel else ""),
        f"  {goal}, budget {budget}, batch "
        f"{provenance['execution']['batch_size']}, seed {provenance['seed']['rng_seed']}",
    ]
    execution = provenance["execution"]
    if formats := [f"{flag} {execution[flag]}" for flag in OPTIMIZER_FORMATS if flag in execution]:
        lines.insert(2, "  " + ", ".join(formats))
    if point := provenance["hyperparameters"]:
        lines.append("  " + ", ".join(f"{key}={value!r}" for key, value in point.items()))
    return "\n".join(lines)


def percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(share * 1000) / 10:g}%"


def stall_notice(stall_sec: float, training_sec: float) -> str:
    return (
        f"{stall_sec / training_sec:.0%} of the training time went to waiting for data, which the "
        "clock counts. More cores or a faster disk would shorten it: see docs/datasets.md."
    )


def summary(result: Mapping[str, Any], unit: str, folder: str) -> str:
    if result["time_to_target_sec"] is not None:
        outcome = (
            f"Reached the target in {result['time_to_target_sec']:,.2f} s, "
            f"{result['steps_to_target']:,} steps and {result['tokens_to_target']:,} {unit}."
        )
        if result["last_miss_sec"] is not None:
            outcome += f" The last eval that missed was at {result['last_miss_sec']:,.2f} s."
    elif result["status"] == "completed":
        outcome = (
            f"Trained to the budget in {result['time_buckets_sec']['training']:,.2f} s: "
            f"{result['steps']:,} steps and {result['tokens']:,} {unit}."
        )
    else:
        outcome = (
            f"Did not reach a target: {result['status']} after {result['steps']:,} steps and "
            f"{result['time_buckets_sec']['training']:,.2f} s of training."
        )
    lines = [outcome]
    if (calls := result.get("global_step", result["steps"])) < result["steps"]:
        lines.append(
            f"Steps count batches: the plug-in drew {result['steps']:,} in {calls:,} calls, with "
            f"a step hint of {result['provenance']['workload']['step_hint']:,}."
        )
    final, rules = result.get("final"), result["provenance"]["rules"]
    if final and (
        rules.get("budget_steps") or rules.get("budget_tokens") or rules["target"] is None
    ):
        column = f"validation/{result['provenance']['workload']['metric']['name']}"
        shown = dict.fromkeys(("validation/loss", column))
        metrics = (
            f"{key.partition('/')[2]} {_shown(math.nan if final[key] is None else final[key])}"
            for key in shown
        )
        lines.append(f"Final validation {', '.join(metrics)}, at step {final['global_step']:,}.")
    if result["status"] == "diverged" and result["time_to_target_sec"] is not None:
        lines.append("Then it diverged.")
    if divergence := result.get("divergence"):
        lines.append(divergence["description"])
    if result["status"] == "interrupted":
        lines.append("Add --resume_last_run to continue.")
    seconds = (result.get("data_stall_sec", 0), result["time_buckets_sec"]["training"])
    if is_data_bound(*seconds):
        lines.append(stall_notice(*seconds))
    if result["non_standard"]:
        lines.append(f"Non-standard: {'; '.join(result['non_standard'])}.")
    return "\n".join([*lines, f"Files: {folder}"])
