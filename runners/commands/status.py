"""`timetrial status`: each trial's state, from its folder and from the queue."""

import collections
import contextlib
import csv
import functools
import math
import posixpath
import re
from pathlib import Path
from typing import Any

from absl import flags

from timetrial.common import processes, tables, trial_folders
from timetrial.common.errors import UsageError
from timetrial.common.flags import parse
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.records import documents, ownership, plans
from timetrial.runners.slurm import executor, queue
from timetrial.runners.slurm.batch import Batch
from timetrial.scoring.text import printable

_USAGE = """
Usage: timetrial status FOLDER

Shows each trial in the folder as queued, running, finished, failed or stopped. The step and the
metric are those of its last eval. It works for sweeps on a cluster and on this machine.
"""
_STATES = ("finished", "running", "queued", "stopped", "failed")

#: A state, and a remark on it.
_Seen = tuple[str, str]


def main(argv: list[str]) -> int:
    (location,) = parse(flags.FlagValues(), argv, _USAGE, positional=["the folder"])
    folder = Folder.at(location)
    planned = _planned(folder)  # First, so that a trial that ends meanwhile shows its result.
    found = {each.folder.path: each.names for each in trial_folders.under(folder)}
    if not (paths := sorted(found.keys() | planned.keys(), key=_in_order)):
        raise UsageError(f"there are no trials in {folder}.")
    rows = [
        {"trial": printable(posixpath.relpath(path, folder.path))}
        | _row(Folder(folder.fs, path), found.get(path, ()), planned.get(path))
        for path in paths
    ]
    remarks = [printable(row.pop("remark")) for row in rows]
    header, *lines = tables.columns(rows, left=2).split("\n")
    width = max(map(len, (header, *lines)))
    lines = [
        f"{line:{width}}  {remark}".rstrip() for line, remark in zip(lines, remarks, strict=True)
    ]
    counts = collections.Counter(row["state"] for row in rows)
    tally = ", ".join(f"{counts[state]:,} {state}" for state in _STATES if counts[state])
    console.say("\n".join([header, *lines, "", f"{tally}."]))
    return 0


def _planned(folder: Folder) -> dict[str, _Seen]:
    """What the sweeps and the queue say of each trial, by its path."""
    seen: dict[str, _Seen] = {}
    logs = functools.cache(lambda path: Batch(Path(path)).logs())
    for top in plans.around(folder):
        known = plans.read(top)
        entries = queue.entries(known)
        for plan in sorted(known, key=lambda plan: plan.process is not None):
            is_alive = plan.process and (
                processes.is_elsewhere(plan.process) or processes.find(plan.process)
            )
            for index, path in enumerate(map(top.file, plan.trials)):
                entry = entries.get((plan.name, index))
                if not plans.is_within(path, folder.path):
                    continue
                if plan.process:
                    seen[path] = ("queued", "") if is_alive else seen.get(path, ("stopped", ""))
                elif entry and entry.state == "PENDING":
                    seen[path] = "queued", f"job {entry.job_id}: {entry.reason}"
                elif entry and entry.is_active:
                    seen[path] = "running", f"job {entry.job_id}"
                elif Folder(top.fs, path).has(""):  # Or it was removed since.
                    seen[path] = _ended(Batch(Path(str(plan.logs))), index, entry, logs(plan.logs))
    return seen


def _ended(batch: Batch, index: int, entry: queue.Entry | None, logs: dict[int, Path]) -> _Seen:
    state = entry.state if entry else "UNKNOWN"
    if batch.has_failed(index) or state not in ("COMPLETED", "CANCELLED", "UNKNOWN"):
        return "failed", executor.explain(logs.get(index), state)
    return "stopped", ""


def _row(trial: Folder, names: tuple[str, ...], planned: _Seen | None) -> dict[str, str]:
    result = provenance = None
    with contextlib.suppress(UsageError):  # Another program's, such as AlgoPerf's own.
        result = documents.read_result(trial) if trial_folders.RESULT in names else None
        provenance = result["provenance"] if result else documents.read_provenance(trial)
    state, remark = planned or ("stopped", "")
    has_job = remark.startswith("job ")
    if result and result["status"] not in ("failed", "interrupted"):
        state, remark = "finished", result["status"].replace("_", " ")
    elif not has_job and result and result["status"] == "failed" and state == "stopped":
        state, remark = "failed", str(result["error"]).partition("\n")[0]
    elif not (has_job or result) and (owner := ownership.last_process(trial, names)):
        if processes.find(owner):
            state, remark = "running", ""
        elif processes.is_elsewhere(owner) and state != "failed" and planned != ("stopped", ""):
            state, remark = "running", "on another machine, unless it was killed"
    row = {"state": state, "step": "", "metric": "", "time left": "", "remark": remark}
    if provenance and (last := _last_eval(trial, result)):
        name = (provenance["workload"].get("metric") or {"name": "ppl"})["name"]
        value = last.get(f"validation/{name}")
        row["step"] = f"{last['global_step']:,.0f}"
        row["metric"] = f"{name} {math.nan if value is None else value:.5g}"
        if state in ("running", "queued", "stopped"):
            row["time left"] = _time_left(last, provenance["rules"])
    return row


def _last_eval(trial: Folder, result: dict[str, Any] | None) -> dict[str, Any] | None:
    if result:
        return result.get("final")
    with contextlib.suppress(FileNotFoundError, ValueError, IndexError, TypeError):
        text = trial.read_bytes(trial_folders.EVAL_LOG).decode()
        rows = [*csv.DictReader(text[: text.rfind("\n")].splitlines())]  # Whole lines only.
        return {key: float(value) for key, value in rows[-1].items() if value}
    return None


def _time_left(last: dict[str, Any], rules: dict[str, Any]) -> str:
    """Until the budget is used, at the pace up to the last eval. A target may come sooner."""
    budgets = (
        ("global_step", "budget_steps"),
        ("tokens", "budget_tokens"),
        ("score", "budget_sec"),
    )
    done, budget = next((last[key], rules[name]) for key, name in budgets if rules.get(name))
    is_timed = not (rules.get("budget_steps") or rules.get("budget_tokens"))
    if last["global_step"] < 2:  # The first step compiles, and sets no pace.
        seconds = budget - done if is_timed else None
    else:
        spent = last["score"] + last["accumulated_eval_time"] + last["accumulated_logging_time"]
        seconds = max(budget - done, 0) * spent / done
    if seconds is None:
        return ""
    minutes, within = divmod(max(round(seconds), 0), 60)
    return f"{'up to ' * is_timed}{minutes // 60}:{minutes % 60:02}:{within:02}"


def _in_order(path: str) -> list[Any]:
    """trial_9 comes before trial_10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", path))]
