"""`timetrial suite`."""

import collections
import shlex
import time
from collections.abc import Sequence

from absl import flags

from timetrial.benchmarks.suite import case_results, needs, toml_file
from timetrial.benchmarks.suite.run import Record, Run
from timetrial.common import flags as common_flags
from timetrial.common import processes
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.records.ownership import storage_errors

_USAGE = """
Usage: timetrial suite FILE.toml [--output_dir=OUT] [--run_id=ID] [--dry_run]

Runs each case of the file in a process of its own, and keeps a record of each in OUT/<suite>/ID.
The same call again retries the cases that didn't pass. The exit status is 1 if a case failed.
"""
_OUTPUT_DIR = "experiments/suites"


def main(argv: Sequence[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_string("output_dir", _OUTPUT_DIR, "A path or a URL.", flag_values=values)
    flags.DEFINE_string("run_id", None, "Default: today's date in UTC.", flag_values=values)
    flags.DEFINE_bool("dry_run", False, "Check the file, and list its cases.", flag_values=values)
    (location,) = common_flags.parse(values, argv, _USAGE, ["FILE.toml"])
    run_id = values.run_id or time.strftime("%Y-%m-%d", time.gmtime())
    if not toml_file.NAME.fullmatch(run_id):
        raise UsageError(f"--run_id takes up to 60 letters, digits, _ and -, not {run_id!r}.")
    run = Run(toml_file.read(location), Folder.at(values.output_dir or _OUTPUT_DIR), run_id)
    if values.dry_run:
        _list(run)
        return 0
    with storage_errors(f"can't write to {run.folder}", error_type=UsageError):
        run.export()
    return _execute(run)


def _list(run: Run) -> None:
    console.say(f"cd {shlex.quote(str(run.suite.folder))}")
    for case in run.suite.cases:
        lack = needs.lacking(case, run.suite.folder)
        note = ": passed already" if run.has_passed(case) else f": skipped, {lack}" if lack else ""
        variables = [f"{name}={shlex.quote(value)}" for name, value in case.env.items()]
        console.say(f"# {case.id}{note}")
        console.say(" ".join([*variables, shlex.join(run.command_line(case))]))


def _execute(run: Run) -> int:
    cases, stop = run.suite.cases, processes.Stop()
    counts: collections.Counter[str] = collections.Counter()
    kept = []
    console.say(f"{run.suite.name}, run {run.id}, in {run.folder}")
    with stop.listening():
        for number, case in enumerate(cases, 1):
            if stop.signal:
                break
            print(f"[{number}/{len(cases)}] {case.id}: ", end="", flush=True)
            if run.has_passed(case):
                kept.append(run.records[case.id])
                console.say("ok, from an earlier call")
            else:
                console.say(_outcome(run, run.execute(case, stop)))
            counts[run.records[case.id]["status"]] += 1
    tally = [f"{counts[status]} {status}" for status in ("ok", "failed", "skipped")]
    if left := len(cases) - counts.total():
        tally.append(f"{left} not started")
    console.say(f"{', '.join(tally)}. Export: {run.folder}/{case_results.EXPORT}")
    if any(record["provenance"] != run.provenance for record in kept):
        console.warn(
            "the packages or the commit have changed since some of these cases passed. "
            "Another --run_id runs them all again."
        )
    return 128 + stop.signal if stop.signal else int(counts["failed"] > 0)


def _outcome(run: Run, record: Record) -> str:
    if record["status"] == "ok":
        return f"ok in {record['metrics']['case_duration_sec']:,.0f} s"
    where = f"\n  Log: {run.folder}/{record['log']}" if record["log"] else ""
    return f"{record['status']}: {record['reason']}{where}"
