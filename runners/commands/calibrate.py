"""`timetrial calibrate`: trains a baseline over several seeds, and writes a workload file."""

import csv
import dataclasses
import decimal
import itertools
import json
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from timetrial.common.errors import CommandError, UsageError
from timetrial.common.flags import parse, require_flags
from timetrial.common.metrics import PERPLEXITY, Metric
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.base.options import Options
from timetrial.runners.commands import run_flags
from timetrial.runners.records import documents, ownership
from timetrial.runners.sweeps import sweep
from timetrial.runners.sweeps.request import Request, read_search_space
from timetrial.workloads import families, registry, settings, toml_files
from timetrial.workloads.task import Task

_USAGE = """
Usage: timetrial calibrate --workload=my_task.py|my_lm.toml [--output=FILE.toml] ...

Trains a baseline for the workload's step hint with several seeds, and writes a workload file with
the target, budget and eval period that follow. By default the baseline is adamw, the seed is 0,
and the framework is PyTorch unless the plug-in, the workload or what is installed calls for JAX.
"""
_RUN_FLAGS = (
    *("workload", "framework", "submission_path", "data_dir", "experiment_dir", "experiment_name"),
    *("overwrite", "resume_last_run", "rng_seed", "precision", "micro_batch_size", "attention"),
    *("torch_compile", "remat", "sharding", "deterministic", "hparams", "tuning_search_space"),
    *("imagenet_v2_data_dir", "librispeech_tokenizer_vocab_path"),
    *("allow_cpu", "distributed", "coordinator_address", "num_processes", "process_id"),
    *run_flags.OF_SLURM,
)
_COMMON = (
    *("workload", "output", "submission_path", "framework", "hparams", "tuning_search_space"),
    *("num_seeds", "budget_factor", "data_dir", "overwrite"),
)
#: The runs are evaluated after each quarter of the step hint, and the third sets the target.
QUARTERS = 4
_TARGET_QUARTER = 3
_UNLIMITED_SEC = 10**8
_MOST_EVALS = 25
_WIDEST_SPREAD = 0.1  # Of the median.
# Evals then stay under a fifth of a run, even in a framework that takes twice as long for them.
_TRAINING_SEC_PER_EVAL_SEC = 12


@dataclasses.dataclass(frozen=True)
class Run:
    """One seed's run over the whole step hint."""

    #: The metric on the validation split, by step.
    values: dict[int, float]
    training_sec: float
    eval_sec: float

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, str]], metric: Metric) -> "Run":
        # Differences leave out the first eval, which compiles.
        spent = itertools.pairwise(float(row["accumulated_eval_time"]) for row in rows)
        return cls(
            {int(row["global_step"]): float(row[metric.column]) for row in rows},
            float(rows[-1]["score"]),
            statistics.median(after - before for before, after in spent),
        )


def main(argv: list[str]) -> int:
    values = _parse(argv)
    task = registry.find_task(values.workload)
    options = _options(values, task)
    space = read_search_space(options)
    if space and (len(space.listed or ()) != 1):
        raise UsageError("calibrate takes one point, such as a sweep's best.json, and no search.")
    point = space.points(1, seed=0)[0] if space else {}
    if settings.COUNT[1](point.get("batch_size")):
        task = dataclasses.replace(task, batch_size=point["batch_size"])
    steps = task.steps_hinted(task.batch_size)
    if steps < 2 * QUARTERS:
        raise UsageError(f"`step_hint` must be at least {2 * QUARTERS} to calibrate.")
    size = None if "batch_size" in point else task.batch_size
    options = dataclasses.replace(options, batch_size=size, max_global_steps=steps)
    request = Request.of(options, open_ended(task, steps))
    output = _output_path(values)
    status = sweep.run(dataclasses.replace(request, is_calibration=True))
    if status or int(os.environ.get("RANK", 0)) or options.process_id:
        return status

    runs, provenance = _read_runs(options, task)
    calibrated, note = derive(task, runs, values.budget_factor)
    calibrated = dataclasses.replace(
        calibrated,
        name=task.name + "_calibrated" * (task.name in families.built_in()),
        data=dataclasses.replace(task.data, fingerprint=provenance["data"]["fingerprint"]),
    )
    text = toml_files.dumps(calibrated, _conditions(options, provenance) | note, output.parent)
    with ownership.storage_errors(f"can't write {output}", "--resume_last_run keeps the runs."):
        Folder.at(output.parent).write_bytes(output.name, text.encode())
    console.say(
        f"\nTarget {task.metric.name} {calibrated.target:g}, budget "
        f"{calibrated.budget_sec:,g} s, an eval every {calibrated.eval_period_sec:,g} s.\n"
        f"Workload file: {output}"
    )
    return 0


def _parse(argv: list[str]) -> flags.FlagValues:
    values = flags.FlagValues()
    run_flags.define(values, _RUN_FLAGS)
    flags.DEFINE_integer("num_seeds", 3, "How many times the baseline trains.", flag_values=values)
    flags.DEFINE_float(
        "budget_factor",
        1.5,
        "The budget, as a multiple of the slowest run's time.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "output",
        None,
        "The file to write. Default: <workload>_calibrated.toml.",
        flag_values=values,
    )
    parse(values, argv, _USAGE, common=_COMMON)
    require_flags(values, "workload")
    if values.num_seeds < 2:
        raise UsageError("--num_seeds must be at least 2, or the target would fit one lucky run.")
    if not 1 <= values.budget_factor < math.inf:
        raise UsageError(f"--budget_factor must be at least 1, not {values.budget_factor}.")
    return values


def _options(values: flags.FlagValues, task: Task) -> Options:
    defaults = {
        "submission_path": "adamw",
        "experiment_name": f"calibrate_{task.name}",
        "rng_seed": 0,
        "num_studies": values.num_seeds,
        "save_intermediate_checkpoints": False,
    }
    options = run_flags.options_of(defaults | run_flags.given(values), default_framework="pytorch")
    if options.resume_last_run:  # With --overwrite too, only the file is replaced.
        options = dataclasses.replace(options, overwrite=False)
    return run_flags.check(options)


def _output_path(values: flags.FlagValues) -> Path:
    source = Path(values.workload).expanduser()
    default = source.with_name(f"{source.stem}_calibrated.toml")
    path = Path(values.output).expanduser() if values.output else default
    if path.suffix.lower() != ".toml" or "://" in (values.output or ""):
        raise UsageError(f"--output={values.output} must be a local path that ends in .toml.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"can't write {path}. Give an --output in a folder that you can write to.")
    is_derived_again = (
        values.resume_last_run and path.exists() and b"[calibration]" in path.read_bytes()
    )
    if path.exists() and not (values.overwrite or is_derived_again):
        raise UsageError(
            f"{path} exists already. Add --resume_last_run to derive it again from the runs, or "
            "--overwrite to repeat them, or choose another --output."
        )
    return path


def _read_runs(options: Options, task: Task) -> tuple[list[Run], dict[str, Any]]:
    runs, results = [], []
    for study in range(options.num_studies or 0):
        name = f"{options.experiment_name}/study_{study}/{task.name}_{options.framework}"
        trial = Folder.at(options.experiment_dir) / name / "trial_1"
        result = documents.read_result(trial) or {"status": "unfinished", "steps": 0}
        if result["status"] != "stopped" or documents.calls(result) != options.max_global_steps:
            raise CommandError(
                f"{trial} ended as {result['status']} after {result['steps']:,} steps, so it sets "
                "no target. The baseline must train for the whole step hint."
            )
        results.append(result)
        lines = trial.read_bytes("eval_measurements.csv").decode().splitlines()
        runs.append(Run.from_rows(list(csv.DictReader(lines)), task.metric))
    documents.check_same_hardware(results, "the baseline's runs")
    if any(map(documents.shares_seconds, results)):
        console.warn("other jobs may have slowed the runs, and so have lengthened the budget.")
    return runs, result["provenance"]


def _conditions(options: Options, provenance: dict[str, Any]) -> dict[str, Any]:
    devices, point = provenance["devices"], provenance["hyperparameters"]
    return {
        "submission": options.submission_path,
        "submission_sha256": provenance["submission"]["sha256"],
        **({"hyperparameters": json.dumps(point)} if point else {}),
        "framework": options.framework,
        "precision": provenance["precision"]["mode"],
        "devices": f"{devices['count']} x {devices['kind']}",
        "rng_seed": str(options.rng_seed),  # TOML's integers end at 64 bits.
        "timetrial": provenance["packages"]["timetrial"],
    }


def open_ended(task: Task, steps: int) -> Task:
    """The workload as the calibration runs it: only the step hint ends a run."""
    return dataclasses.replace(
        task,
        target=None,
        budget_sec=_UNLIMITED_SEC,
        budget_steps=None,
        budget_tokens=None,
        step_hint=steps,
        eval_every_steps=steps // QUARTERS,
    )


def derive(task: Task, runs: Sequence[Run], budget_factor: float) -> tuple[Task, dict[str, Any]]:
    """The calibrated task, and the measurements and rules behind it."""
    steps = max(runs[0].values)
    target_step = steps // QUARTERS * _TARGET_QUARTER
    metric = task.metric
    at_target = [run.values[target_step] for run in runs]
    at_end = [run.values[steps] for run in runs]
    worst = max(at_target, key=lambda value: metric.shortfall(value, 0))
    easier = "down" if metric.higher_is_better else "up"
    target = -_round_up(-worst, digits=3) + 0 if metric.higher_is_better else _round_up(worst, 3)
    if not math.isfinite(target) or any(metric.meets(run.values[1], target) for run in runs):
        name = "perplexity" if metric == PERPLEXITY else metric.name
        raise CommandError(
            f"the baseline's {name} is {worst:.4g} at step {target_step:,}, no better than at step "
            "1, so it sets no target. Try more data or another --submission_path."
        )
    if not all(metric.meets(value, target) for value in at_end):
        console.warn(
            "the baseline ends short of the target that it met earlier, so runs may miss it "
            "between evals. It may be overfitting: add data, or lower `step_hint`."
        )
    if max(at_target) - min(at_target) > _WIDEST_SPREAD * abs(statistics.median(at_target)):
        console.warn(
            f"the seeds disagree: their {metric.name} at step {target_step:,} is "
            f"{', '.join(f'{value:.4g}' for value in sorted(at_target))}. The worst sets the "
            "target, which most runs will then meet early. Start from a tuned point, with "
            "--hparams or --tuning_search_space=best.json."
        )
    training_sec = max(run.training_sec for run in runs)
    eval_sec = statistics.median(run.eval_sec for run in runs)
    period_sec = max(training_sec / _MOST_EVALS, eval_sec * _TRAINING_SEC_PER_EVAL_SEC)
    if period_sec > training_sec / QUARTERS:
        period_sec = training_sec / QUARTERS
        console.warn("evals will take much of a run. Lower `num_validation_examples`.")
    calibrated = dataclasses.replace(
        task,
        target=target,
        budget_sec=_round_up(training_sec * budget_factor, digits=2),
        eval_period_sec=_round_up(period_sec, digits=2),
        eval_every_steps=None,
    )
    return calibrated, {
        "target_rule": f"the worst of {metric.name}_at_target_step, rounded {easier} to 3 digits",
        "budget_rule": "budget_factor x the slowest of training_sec, rounded up to 2 digits",
        "eval_period_rule": (
            f"{_TRAINING_SEC_PER_EVAL_SEC} x eval_sec, kept between 1/{_MOST_EVALS} and "
            f"1/{QUARTERS} of the slowest of training_sec, rounded up to 2 digits"
        ),
        "target_step": target_step,
        "budget_factor": budget_factor,
        f"{metric.name}_at_target_step": [float(f"{value:.7g}") for value in at_target],
        f"{metric.name}_at_step_hint": [float(f"{value:.7g}") for value in at_end],
        "training_sec": [round(run.training_sec, 3) for run in runs],
        "eval_sec": round(eval_sec, 4),
    }


def _round_up(value: float, digits: int) -> float:
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    return float(context.create_decimal(repr(value)))
