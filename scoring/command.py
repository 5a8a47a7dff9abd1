"""`timetrial score`."""

import sys

from absl import flags

from timetrial.common import flags as flag_parsing
from timetrial.common.errors import UsageError, unknown
from timetrial.common.storage import Folder
from timetrial.scoring import (
    caveats,
    discovery,
    findings,
    optimizers,
    output_folder,
    targets,
    text,
    trials,
)
from timetrial.scoring.leaderboard import build_leaderboard
from timetrial.scoring.verdicts import comparisons, measures

_USAGE = """
Usage: timetrial score --submission_directory=DIR --output_dir=OUT

Compares the entries under DIR in seconds, steps, tokens or loss, and scores them by AlgoPerf's
rules. Prints a table, and writes report.html, CSV files, and a paper's tables and figures to OUT.
"""


def main(argv: list[str]) -> int:
    values = _parse(argv)
    output = Folder.at(values.output_dir)
    given = targets.read_targets(values.workload_targets)
    places, strays = discovery.find_trials(Folder.at(values.submission_directory))
    judged, left_out = trials.load_trials(places, given, need_targets=values.metric != "loss")
    board = build_leaderboard(judged, given.base_workloads)
    baseline = optimizers.choose_baseline(board, values.baseline)
    margin = None if values.same_within is None else values.same_within / 100
    found = findings.find(board, baseline, values.metric, margin)
    warnings = [text.printable(w) for w in (*strays, *left_out, *caveats.find_caveats(board))]

    # Matplotlib and pandas are slow to import, and neither --help nor a mistake should wait.
    from timetrial.scoring import outputs

    written = output_folder.write(output, outputs.files(found, warnings))
    warnings += output_folder.kept(written)
    print(outputs.printed(found), end="\n\n", flush=True)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(f"Report: {text.printable(str(output / written['report.html']))}")
    return 0


def _parse(argv: list[str]) -> flags.FlagValues:
    values = flags.FlagValues()
    descriptions = {
        "submission_directory": "A folder of experiments, or one experiment: a path or a URL.",
        "output_dir": "Where to write the results: a path or a URL.",
        "workload_targets": "AlgoPerf's workload_targets.json, for logs that don't record their "
        "target. A target in it replaces a run's own. A metric that neither AlgoPerf nor the "
        "workload's records know needs higher_is_better beside its name.",
        "baseline": "The entry that speedups are measured against. By default a name that starts "
        "with nadamw, else adamw, else any, in the highest precision.",
        "metric": "What the tables and figures compare: seconds, steps or tokens to the target, or "
        "loss, the validation loss. By default seconds, or loss where there is no target.",
    }
    for name, description in descriptions.items():
        flags.DEFINE_string(name, None, description, flag_values=values)
    flags.DEFINE_float(
        "same_within",
        None,
        "The largest change in --metric that is called 'the same', in percent. By default "
        f"{100 * comparisons.RATIO_MARGIN:g}, or {100 * comparisons.LOSS_MARGIN:g} for the loss.",
        flag_values=values,
    )
    flag_parsing.parse(values, argv, _USAGE)
    flag_parsing.require_flags(values, "submission_directory", "output_dir")
    if values.metric not in (None, *measures.CHOICES):
        raise UsageError(unknown("--metric", values.metric, measures.CHOICES))
    if values.same_within is not None and not 0 <= values.same_within < 100:
        raise UsageError(f"--same_within is a percentage under 100, not {values.same_within:g}.")
    return values
