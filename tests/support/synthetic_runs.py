"""Synthetic trial folders for the scoring tests."""

import csv
import json
import math
from pathlib import Path

import numpy as np

from timetrial.common.storage import Folder
from timetrial.scoring import caveats, command, discovery, findings, optimizers, targets, trials
from timetrial.scoring.leaderboard import build_leaderboard
from timetrial.scoring.verdicts import measures

TARGET = 10.0
HEADER = "global_step,score,tokens,validation/loss,validation/ppl\n"


def log_text(evals, steps_per_sec=10, batch_size=16):
    """A log of (seconds, perplexity) pairs, at 10 steps a second and 100 tokens a step."""
    rows = []
    for t, ppl in evals:
        step = round(t * steps_per_sec)
        rows.append(f"{step},{t},{step * 100 * batch_size // 16},{math.log(ppl)},{ppl}\n")
    return HEADER + "".join(rows)


def metric_log_text(evals, name):
    """The log of a user's workload, from (seconds, value) pairs."""
    header = f"global_step,score,validation/loss,validation/{name},tokens\n"
    return header + "".join(f"{round(t * 10)},{t},1.5,{v},{round(t * 10) * 16}\n" for t, v in evals)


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


def hit_at(seconds, bracket=1.0, value=9.5):
    return [(0.1, 200.0), (seconds - bracket, 11.0), (seconds, value)]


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
    pace = changes.pop("steps_per_sec", 10), changes.get("execution__batch_size", 16)
    log = metric_log_text(evals, metric["name"]) if metric else log_text(evals, *pace)
    result = changes.pop("result", {})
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
        hit = None if rules["target"] is None else hit
        has_budget = rules.get("budget_steps") or rules.get("budget_tokens")
        missed = "completed" if has_budget else "out_of_time"
        record |= {
            "status": status or (missed if hit is None else "reached"),
            "error": "ValueError: bad rate" if status == "failed" else None,
            "time_to_target_sec": hit,
            "tokens_per_sec": 1000.0,
            "preemption_count": 0,
        }
        (folder / "result.json").write_text(json.dumps(record | result))
    return folder


def write_studies(experiment, times, **options):
    """A study per time, at which it is just at the target. None is a miss."""
    for study, seconds in enumerate(times):
        evals = miss_until(99.0) if seconds is None else hit_at(seconds, value=TARGET)
        write_trial(experiment, evals, study=study, **options)


PRUNED = {"status": "stopped", "result": {"completed_by_plugin": False, "stopped_by_caller": True}}


def learning_curve(steps_to_target, until, every=10, steps_per_sec=10):
    """Evals of a loss that falls as a power of the step, and meets the target when told."""
    steps = [1, *range(every, until + 1, every)]
    losses = (1.5 + (math.log(TARGET) - 1.5) * (steps_to_target / s) ** 0.3 for s in steps)
    return [(s / steps_per_sec, math.exp(loss)) for s, loss in zip(steps, losses, strict=True)]


def write_budget_studies(experiment, steps_to_target, budget=400, steps_per_sec=10, **options):
    """A study for each figure, trained to a budget of steps."""
    options = {"rules__budget_steps": budget, "rules__eval_every_steps": 10} | options
    for study, steps in enumerate(steps_to_target):
        evals = learning_curve(steps, budget, steps_per_sec=steps_per_sec)
        write_trial(experiment, evals, study=study, steps_per_sec=steps_per_sec, **options)


def write_grid(root, costs, studies=6, **options):
    """A precision study. `costs` has each optimizer's steps in fp32, and their factor in bf16.

    Seeds differ by 8%, and one seed's runs in two modes by 0.5%. bf16 takes half of the time.
    """
    rng = np.random.default_rng(0)
    for index, (name, (steps, factor)) in enumerate(costs.items()):
        by_seed = steps * rng.lognormal(0, 0.08, studies)
        for mode, scale in (("fp32", 1), ("bf16", factor), ("nudged", 1)):
            write_budget_studies(
                Path(root, f"{name}_{mode}"),
                by_seed * scale * rng.lognormal(0, 0.005, studies),
                steps_per_sec=20 if mode == "bf16" else 10,
                submission__sha256=f"{index:x}" * 64,
                precision__mode=mode.replace("nudged", "fp32"),
                execution__nudged=mode == "nudged",
                **options,
            )


#: For `write_formats`: each folder's ending, and what its records say.
FORMATS = {
    "fp32": {},
    "fp16": {"precision__mode": "fp16", "result": {"skipped_steps": 3}},
    **{
        mode: {"precision__mode": mode, "precision__realisation": f"emulated_{mode}"}
        for mode in ("fp8", "mxfp8", "nvfp4")
    },
    "fp32_state_8bit": {
        "execution__state_precision": "8bit",
        "result": {"optimizer_state_bytes": 2e6},
    },
    "fp32_state_bf16": {
        "execution__state_precision": "bf16",
        "result": {"optimizer_state_bytes": None},
    },
    "fp32_weight_bf16_kahan": {
        "execution__weight_precision": "bf16_kahan",
        "result": {"optimizer_state_bytes": 1e7},
    },
}


def write_formats(root, costs):
    """As `write_grid`, in all of `FORMATS`. `costs` has each optimizer's factors other than 1."""
    rng = np.random.default_rng(0)
    for index, (name, factors) in enumerate(costs.items()):
        by_seed = 250 * rng.lognormal(0, 0.08, 6)
        for ending, changes in FORMATS.items():
            result = {"optimizer_state_bytes": 8e6} | changes.get("result", {})
            write_budget_studies(
                Path(root, f"{name}_{ending}"),
                by_seed * factors.get(ending, 1) * rng.lognormal(0, 0.005, 6),
                submission__sha256=f"{index:x}" * 64,
                parameters=10**6,
                **changes | {"result": result},
            )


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
    return build_leaderboard(judged, base_workloads)


def only_result(board):
    (entry,) = board.entries
    (result,) = entry.results.values()
    return result


def sample_of(result, key="seconds"):
    return measures.take(key, {"only": result})["only"]


def brackets(result):
    """Each study's earliest and latest time to the target."""
    return [(low, high) for _, low, high in sample_of(result).studies.tolist()]


def find(root, key=None, baseline=None, value=None):
    board = load(root, value)
    return findings.find(board, optimizers.choose_baseline(board, baseline), key)


def compare(root, key="seconds", value=None):
    """The entry `new` against the entry `base`, on the only workload."""
    (workload,) = find(root, baseline="base", value=value).workloads
    return workload.compared[key]["new"]


def warnings_of(board):
    return "\n".join(caveats.find_caveats(board))


def score(root, out, *flags):
    assert command.main([f"--submission_directory={root}", f"--output_dir={out}", *flags]) == 0


def read_table(path):
    """A CSV of numbers as {row name: {column name: value}}."""
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {row.pop("submission"): {k: float(v) for k, v in row.items()} for row in rows}
