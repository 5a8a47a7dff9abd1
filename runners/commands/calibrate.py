"""`timetrial calibrate`: trains a baseline over several seeds, and writes a workload file."""

import csv
import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

from absl import flags

from timetrial.common.errors import CommandError, UsageError
from timetrial.common.flags import parse, require_flags
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.base.options import Options
from timetrial.runners.commands import calibration, run_flags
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
)
_COMMON = (
    *("workload", "output", "submission_path", "framework", "hparams", "tuning_search_space"),
    *("num_seeds", "budget_factor", "data_dir", "overwrite"),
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
    if steps < 2 * calibration.QUARTERS:
        raise UsageError(f"`step_hint` must be at least {2 * calibration.QUARTERS} to calibrate.")
    size = None if "batch_size" in point else task.batch_size
    options = dataclasses.replace(options, batch_size=size, max_global_steps=steps)
    request = Request.of(options, calibration.open_ended(task, steps))
    output = _output_path(values)
    status = sweep.run(dataclasses.replace(request, is_calibration=True))
    if status or int(os.environ.get("RANK", 0)) or options.process_id:
        return status

    runs, provenance = _read_runs(options, task)
    calibrated, note = calibration.derive(task, runs, values.budget_factor)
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


def _read_runs(options: Options, task: Task) -> tuple[list[calibration.Run], dict[str, Any]]:
    runs = []
    for study in range(options.num_studies or 0):
        name = f"{options.experiment_name}/study_{study}/{task.name}_{options.framework}"
        trial = Folder.at(options.experiment_dir) / name / "trial_1"
        result = documents.read_result(trial) or {"status": "unfinished", "steps": 0}
        if result["status"] != "stopped" or documents.calls(result) != options.max_global_steps:
            raise CommandError(
                f"{trial} ended as {result['status']} after {result['steps']:,} steps, so it sets "
                "no target. The baseline must train for the whole step hint."
            )
        lines = trial.read_bytes("eval_measurements.csv").decode().splitlines()
        runs.append(calibration.Run.from_rows(list(csv.DictReader(lines)), task.metric))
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
