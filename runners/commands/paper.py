"""`timetrial paper`, and `timetrial.paper` for Python."""

import dataclasses
import os
import shlex
import signal
from collections.abc import Sequence
from typing import Any

from absl import flags

from timetrial.common.errors import UsageError
from timetrial.common.flags import parse
from timetrial.common.storage import Folder
from timetrial.runners.backends import session
from timetrial.runners.base import console
from timetrial.runners.base.options import Options
from timetrial.runners.commands import run_flags
from timetrial.runners.paper import paper_file, rounds
from timetrial.runners.paper.cells import FILLS_MACHINE, Cell, cells_of
from timetrial.runners.paper.paper_file import Paper
from timetrial.runners.sweeps import frameworks
from timetrial.runners.sweeps.search_space import Point
from timetrial.scoring import output_folder, text
from timetrial.scoring.paper_report import inputs
from timetrial.workloads import registry

_USAGE = """
Usage: timetrial paper FILE.toml [--dry_run] [--experiment_dir=DIR] [--output_dir=OUT]

Tunes every optimizer of the file with the same budget in every setting, runs the best points on
fresh seeds, and writes a report, LaTeX tables and PDF figures. The same command goes on after an
interruption or an edit of the file, and runs no finished trial again.
"""
_RUN_FLAGS = (
    *("data_dir", "diagnostics", "use_wandb", "allow_cpu"),
    *("imagenet_v2_data_dir", "librispeech_tokenizer_vocab_path"),
    *run_flags.OF_SLURM,
)


def main(argv: list[str]) -> int:
    outcome = _run(argv)
    return 128 + outcome["signal"] if outcome["signal"] else int(bool(outcome["failed"]))


def paper(file: str | os.PathLike[str], **flags: Any) -> dict[str, Any]:
    """Does what `timetrial paper` does, with each trial in a new process.

    Args:
        file: the paper's TOML file.
        **flags: those of `timetrial paper`, such as `output_dir` and `dry_run`.

    Returns:
        A dict. `results` is a pandas frame with a row for each optimizer in each setting, and
        `report` is the report's path. Both are None after a dry run. `trials_left` is the most
        trials that are still to run, and `failed` lists the folders of those that failed.

    Raises:
        timetrial.Error: for a mistake in the call or in the file.
    """
    outcome = _run([os.fspath(file), *run_flags.as_argv(flags)])
    if number := outcome.pop("signal"):
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
    return outcome


def _run(argv: list[str]) -> dict[str, Any]:
    values, location = _parse(argv)
    file, failed = paper_file.read(location), set[str]()
    options = _options(file, values)
    output = Folder.at(values.output_dir or f"{options.experiment_dir.rstrip('/')}_report")
    cells = cells_of(file, options, failed)
    for cell in cells:
        run_flags.check(cell.job.options)
    for warning in _described(file, cells, argv).unequal_tuning():
        console.warn(text.printable(warning))
    rounds.check(cells, values.dry_run)
    console.say(rounds.progress(cells))
    outcome: dict[str, Any] = {"results": None, "report": None, "signal": 0}
    if not values.dry_run:
        output_folder.check_writable(output)
        outcome["signal"] = rounds.run(cells).stop.signal
        if outcome["signal"]:
            console.say("The same command goes on from here.")
        else:
            outcome |= _report(_described(file, cells, argv), output)
    if failed:
        console.warn(f"{text.count(len(failed), 'trial')} failed. The same command tries again.")
    return outcome | {"failed": sorted(failed), "trials_left": sum(c.most_left() for c in cells)}


def _parse(argv: list[str]) -> tuple[flags.FlagValues, str]:
    values = flags.FlagValues()
    flags.DEFINE_bool(
        "dry_run", False, "Check the file, and show the trials and the time that are left.", values
    )
    for name, description in {
        "experiment_dir": "The folder or URL for the trials. Default: experiments/<file's name>.",
        "output_dir": "The folder or URL for the report. Default: <experiment_dir>_report.",
    }.items():
        flags.DEFINE_string(name, None, description, values)
    at_once = "Trials that run at once. Default: one for each core or GPU, or 1 if they are timed."
    flags.DEFINE_integer("parallel_trials", None, at_once, flag_values=values)
    run_flags.define(values, _RUN_FLAGS)
    (location,) = parse(values, argv, _USAGE, positional=["the paper's file"])
    return values, location


def _options(file: Paper, values: flags.FlagValues) -> Options:
    """Those that all trials share."""
    given = run_flags.given(values)
    given = file.slurm | given if given["executor"] == "slurm" else given
    given.setdefault("experiment_dir", f"experiments/{file.path.stem}")
    if given.setdefault("parallel_trials", FILLS_MACHINE) < 0:
        raise UsageError("--parallel_trials must be 1 or more.")
    # A trial that fails leaves the others to go on, as in a group of workloads.
    options = Options(**given, same_seed=True, resume_last_run=True, in_group=True)
    if file.metric == "seconds" and options.parallel_trials > 1:
        raise UsageError(
            "trials that run at once slow each other. To time them, run one at a time."
        )
    framework = file.framework or _framework(file, options)
    registry.check_framework(framework)
    options = dataclasses.replace(options, framework=framework, save_intermediate_checkpoints=False)
    if session.is_one_of_several(options):
        raise UsageError("timetrial paper is for one process. Start it without a launcher.")
    return options


def _framework(file: Paper, options: Options) -> str:
    """As `timetrial run` would choose it."""
    lists = {
        "submission_path": dict.fromkeys(each.path for each in file.optimizers),
        "workload": dict.fromkeys(each.workload for each in file.settings),
    }
    joined: dict[str, Any] = {flag: ",".join(items) for flag, items in lists.items()}
    return frameworks.choose(dataclasses.replace(options, **joined), default="pytorch")


def _described(file: Paper, cells: Sequence[Cell], argv: Sequence[str]) -> inputs.ReportInput:
    """In the terms of the report."""
    settings = [
        inputs.Setting(
            setting.task.name,
            setting.varied,
            [_entry(cell) for cell in cells if cell.setting is setting],
            setting.is_for_fit,
            setting.is_built_in,
        )
        for setting in file.settings
    ]
    return inputs.ReportInput(
        title=file.title,
        command=shlex.join(["timetrial", "paper", *argv]),
        file_name=file.path.name,
        file_text=file.text,
        root=Folder.at(cells[0].job.options.experiment_dir),
        metric=file.metric,
        method=file.method,
        budget=file.trials,
        seeds=file.seeds,
        settings=settings,
    )


def _entry(cell: Cell) -> inputs.Tuned:
    found, optimizer = cell.tuning(), cell.optimizer

    def tried(point: Point, value: float) -> inputs.Tried:
        job = cell.tuning_job(point)
        status = (cell.result(job) or {}).get("status", "failed")
        return inputs.Tried(point, value, status, str(job.folder))

    return inputs.Tuned(
        name=optimizer.name,
        label=optimizer.label,
        fixed=optimizer.fixed,
        space=optimizer.axes,
        tried=[tried(point, cost[0]) for point, cost in found.tried],
        best=found.best if optimizer.axes else {},
        edges=found.edges(),
        was_cut_short=found.was_cut_short,
        confirming=[job.folder for job in cell.confirming_jobs(found)],
    )


def _report(described: inputs.ReportInput, output: Folder) -> dict[str, Any]:
    # Matplotlib and pandas are slow to import, and neither --help nor a mistake should wait.
    from timetrial.scoring.paper_report import report

    made = report.make(described)
    written = output_folder.write(output, made.files)
    console.say(f"\n{made.printed}\n")
    for warning in (*made.warnings, *output_folder.kept(written)):
        console.warn(warning)
    location = str(output / written["report.html"])
    console.say(f"Report: {text.printable(location)}")
    return {"results": made.results, "report": location}
