"""`timetrial status`: each trial's state, from its folder and from the queue."""

import collections
import contextlib
import csv
import dataclasses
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


@dataclasses.dataclass(frozen=True)
class _Seen:
    """What a sweep or the queue says of a trial."""

    state: str
    remark: str = ""
    has_job: bool = False
    #: When the local sweep that is to run it started.
    since: float = math.inf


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
            is_alive = plan.process and plan.may_be_running()
            for index, path in enumerate(map(top.file, plan.trials)):
                entry = entries.get((plan.name, index))
                if not plans.is_within(path, folder.path):
                    continue
                if plan.process and is_alive:
                    seen[path] = _Seen("queued", since=plan.process["started"])
                elif plan.process:
                    seen.setdefault(path, _Seen("stopped"))
                elif entry and entry.state == "PENDING":
                    seen[path] = _Seen("queued", f"job {entry.job_id}: {entry.reason}", True)
                elif entry and entry.is_active:
                    seen[path] = _Seen("running", f"job {entry.job_id}", True)
                elif Folder(top.fs, path).has(""):  # Or it was removed since.
                    seen[path] = _ended(Batch(Path(str(plan.logs))), index, entry, logs(plan.logs))
    return seen


def _ended(batch: Batch, index: int, entry: queue.Entry | None, logs: dict[int, Path]) -> _Seen:
    state = entry.state if entry else "UNKNOWN"
    if batch.has_failed(index) or state not in ("COMPLETED", "CANCELLED", "UNKNOWN"):
        return _Seen("failed", executor.explain(logs.get(index), state))
    return _Seen("stopped")


def _state(result: dict[str, Any] | None, owner: dict[str, Any], planned: _Seen | None) -> _Seen:
    """`owner` is the process of the trial's last attempt."""
    if result and result["status"] not in ("failed", "interrupted"):
        return _Seen("finished", result["status"].replace("_", " "))
    if planned and planned.has_job:
        return planned
    if not result and processes.find(owner):
        return _Seen("running")
    if planned and planned.state == "failed":
        return planned
    is_tried = owner.get("started", 0) >= planned.since if planned else False
    if planned and planned.state == "queued" and not is_tried:
        return planned
    if result and result["status"] == "failed":
        return _Seen("failed", str(result["error"]).partition("\n")[0])
    if not result and owner and processes.is_elsewhere(owner) and (is_tried or not planned):
        return _Seen("running", "on another machine, unless it was killed")
    return _Seen("failed", "its process died") if is_tried and not result else _Seen("stopped")


def _row(trial: Folder, names: tuple[str, ...], planned: _Seen | None) -> dict[str, str]:
    result = provenance = None
    with contextlib.suppress(UsageError):  # Another program's, such as AlgoPerf's own.
        result = documents.read_result(trial) if trial_folders.RESULT in names else None
        provenance = result["provenance"] if result else documents.read_provenance(trial)
    seen = _state(result, ownership.last_process(trial, names), planned)
    state, remark = seen.state, seen.remark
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
