"""Synthetic trial folders for the scoring tests."""

import csv
import json
import math
from pathlib import Path

from timetrial.common.storage import Folder
from timetrial.scoring import caveats, command, discovery, targets, trials
from timetrial.scoring.board import build_board

TARGET = 10.0
HEADER = "global_step,score,tokens,validation/loss,validation/ppl\n"


def log_text(evals):
    """A log of (seconds, perplexity) pairs, at 10 steps a second and 100 tokens a step."""
    rows = (f"{round(t * 10)},{t},{round(t * 1000)},{math.log(ppl)},{ppl}\n" for t, ppl in evals)
    return HEADER + "".join(rows)


def metric_log_text(evals, name):
    """The log of a user's workload, from (seconds, value) pairs."""
    header = f"global_step,score,validation/loss,validation/{name},tokens\n"
    return header + "".join(f"{round(t * 10)},{t},1.5,{v},{round(t * 1000)}\n" for t, v in evals)


def user_workload(name="accuracy", higher_is_better=True, target=0.9, sha256="f" * 64):
    """The options of `write_trial` for a run of a user's file."""
    return {
        "workload": "digits",
        "workload__family": "user",
        "workload__file": {"path": "digits.py", "sha256": sha256},
        "workload__metric": {"name": name, "higher_is_better": higher_is_better},
        "workload__model": {},
        "precision__attention_kernel": None,
        "rules__target": target,
    }


def hit_at(seconds, bracket=1.0):
    return [(0.1, 200.0), (seconds - bracket, 11.0), (seconds, 9.5)]


def miss_until(seconds):
    return [(0.1, 200.0), (seconds, 11.0)]


def provenance(workload, framework, seed):
    return {
        "framework": framework,
        "workload": {
            "name": workload,
            "model": {"width": 128, "layers": 2},
            "num_validation_examples": 64,
        },
        "rules": {
            "tuning_ruleset": "self",
            "target": TARGET,
            "budget_sec": 100,
            "eval_period_sec": 1.0,
            "eval_every_steps": None,
            "eval_precision": "fp32",
            "skip_evals": False,
            "reuse_compile_cache": False,
        },
        "data": {"fingerprint": "d" * 64},
        "seed": {"trial_seed": seed},
        "hyperparameters": None,
        "precision": {"mode": "fp32", "realisation": "ieee", "matmul_error": 2e-7},
        "devices": {"platform": "cpu", "kind": "cpu", "count": 1, "processes": 1},
        "execution": {"batch_size": 16, "compile": False},
        "packages": {"torch": "2.13.0", "jax": "0.10.2", "numpy": "2.4.6"},
        "submission": {"path": "submission.py", "sha256": "a" * 64},
        "git": {"commit": "c" * 40, "dirty": False},
    }


def write_trial(
    experiment, evals, study=0, trial=1, workload="lm", framework="jax", status=None, **changes
):
    """Writes a trial. `rules__target=5` changes its provenance; `unfinished` has no result."""
    level = "" if study is None else f"study_{study}"
    folder = Path(experiment, level, f"{workload}_{framework}", f"trial_{trial}")
    folder.mkdir(parents=True)
    metric = changes.get("workload__metric")
    log = metric_log_text(evals, metric["name"]) if metric else log_text(evals)
    (folder / "eval_measurements.csv").write_text(log, encoding="utf-8")
    record = {
        "format_version": 1,
        "non_standard": changes.pop("non_standard", []),
        "provenance": provenance(workload, framework, f"{study}-{trial}"),
    }
    for path, value in changes.items():
        block, _, key = path.partition("__")
        if key:
            record["provenance"][block][key] = value
        else:
            record["provenance"][block] = value
    (folder / "meta_data_0.json").write_text(json.dumps(record))
    if status != "unfinished":
        rules = record["provenance"]["rules"]
        sign = -1 if metric and metric["higher_is_better"] else 1
        in_time = [(t, value) for t, value in evals if t < rules["budget_sec"]]
        hit = next((t for t, v in in_time if sign * v <= sign * (rules["target"] or 0)), None)
        record |= {
            "status": status or ("out_of_time" if hit is None else "reached"),
            "error": "ValueError: bad rate" if status == "failed" else None,
            "time_to_target_sec": hit,
            "tokens_per_sec": 1000.0,
            "preemption_count": 0,
        }
        (folder / "result.json").write_text(json.dumps(record))
    return folder


def write_studies(experiment, times, **options):
    """A study per time. None is a miss."""
    for study, seconds in enumerate(times):
        evals = miss_until(99.0) if seconds is None else hit_at(seconds)
        write_trial(experiment, evals, study=study, **options)


def write_bare_log(experiment, content, study=0, workload="lm"):
    """A trial as AlgoPerf leaves it: a log and no record of ours."""
    folder = Path(experiment, f"study_{study}", f"{workload}_jax", "trial_1")
    folder.mkdir(parents=True)
    content = content if isinstance(content, bytes) else content.encode()
    (folder / "eval_measurements.csv").write_bytes(content)
    return folder


def load(root, value=None, base_workloads=None):
    """The board of a folder. `value` is a target for `lm` that replaces the runs' own."""
    given = {} if value is None else {"lm": targets.GivenTarget("test", "ppl", value)}
    places, _ = discovery.find_trials(Folder.at(root))
    judged, _ = trials.load_trials(places, targets.TargetsFile(given))
    return build_board(judged, base_workloads)


def only_result(board):
    (entry,) = board.entries
    (result,) = entry.results.values()
    return result


def warnings_of(board):
    return "\n".join(caveats.find_caveats(board))


def score(root, out, *flags):
    assert command.main([f"--submission_directory={root}", f"--output_dir={out}", *flags]) == 0


def read_table(path):
    """A CSV of numbers as {row name: {column name: value}}."""
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {row.pop("submission"): {k: float(v) for k, v in row.items()} for row in rows}
