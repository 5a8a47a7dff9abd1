"""`timetrial score`."""

import sys

from absl import flags

from timetrial.common import flags as flag_parsing
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.scoring import caveats, discovery, scores, speedups, tables, targets, text, trials
from timetrial.scoring.board import build_board

_USAGE = """
Usage: timetrial score --submission_directory=DIR --output_dir=OUT

Scores the trials under DIR by AlgoPerf's rules. Prints a table, and writes scores.csv,
time_to_targets.csv and report.html to OUT.
"""


def main(argv: list[str]) -> int:
    values = _parse(argv)
    output = Folder.at(values.output_dir)
    given = targets.TargetsFile()
    if values.workload_targets is not None:
        given = targets.read_targets(values.workload_targets)
    places, strays = discovery.find_trials(Folder.at(values.submission_directory))
    judged, left_out = trials.load_trials(places, given)
    board = build_board(judged, given.base_workloads)
    baseline = speedups.choose_baseline(board, values.baseline)
    profiles = scores.profiles(board)
    warnings = [text.printable(w) for w in (*strays, *left_out, *caveats.find_caveats(board))]

    # Matplotlib is slow to import, and neither --help nor a mistake should wait for it.
    from timetrial.scoring import report

    outputs = {
        "scores.csv": tables.scores_csv(profiles),
        "time_to_targets.csv": tables.times_csv(board),
        "report.html": report.render(board, profiles, baseline, warnings),
    }
    for name, content in outputs.items():
        try:
            output.write_bytes(name, content.encode(errors="backslashreplace"))
        except OSError as error:
            raise UsageError(f"can't write {output / name}: {error.strerror or error}.") from None
    print(tables.terminal_table(board, profiles, baseline), end="\n\n", flush=True)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(f"Report: {text.printable(str(output / 'report.html'))}")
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
    }
    for name, description in descriptions.items():
        flags.DEFINE_string(name, None, description, flag_values=values)
    flag_parsing.parse(values, argv, _USAGE)
    flag_parsing.require_flags(values, "submission_directory", "output_dir")
    return values
