"""`timetrial suite`: one run's folder, its records, and the running of each case."""

import collections
import contextlib
import shlex
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from timetrial.benchmarks import result_files
from timetrial.benchmarks.suite import case_results, launching, toml_file
from timetrial.benchmarks.suite.case import Case
from timetrial.benchmarks.suite.toml_file import Suite
from timetrial.common import flags as common_flags
from timetrial.common import processes
from timetrial.common.errors import CommandError, UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.records.ownership import storage_errors
from timetrial.runners.trials import provenance

Record = dict[str, Any]
_RECORD_KEYS = {"created", "dimensions", "metrics", "status", "case", "results", "provenance"}
_USAGE = """
Usage: timetrial suite FILE.toml [--output_dir=OUT] [--run_id=ID] [--dry_run]

Runs each case of the file in a process of its own, and keeps a record of each in OUT/<suite>/ID.
The same call again retries the cases that didn't pass. The exit status is 1 if a case failed.
"""
_OUTPUT_DIR = "experiments/suites"


class Run:
    """A case has one record in `folder`, under its id, so a retry can only replace it."""

    def __init__(self, suite: Suite, output: Folder, run_id: str) -> None:
        self.suite, self.id = suite, run_id
        self.folder = output / suite.name / run_id
        self.provenance = provenance.of_machine()
        with storage_errors(f"can't read {self.folder}", error_type=UsageError):
            found = result_files.read_all(self.folder)
        self.records = {case.id: found[case.id] for case in suite.cases if case.id in found}
        for case in (case for case in suite.cases if case.id in found):
            self._check_earlier(case, found[case.id])

    def has_passed(self, case: Case) -> bool:
        return case.id in self.records and self.records[case.id]["status"] == "ok"

    def command_line(self, case: Case, parent: str | None = None) -> list[str]:
        python = launching.python_of(case, self.suite.folder) or str(case.python)
        trial_dir = case.trial_dir
        if case.trial:
            trial_dir = str(self.folder / case.trial)
            # Of several trials, the first.
            for result in self.records.get(case.trial, {}).get("results", [])[:1]:
                trial_dir += f"/{result['path']}"
        return case.command_line(python, parent or str(self.folder), trial_dir)

    def execute(self, case: Case, stop: processes.Stop) -> Record:
        """Runs or skips the case, and brings its record and the export up to date."""
        start = time.monotonic()
        status, reason = self._obstacle(case)
        results: list[case_results.Result] = []
        log = None if reason else f"{case.id}.log"
        with storage_errors(f"can't write to {self.folder}"):
            if log:
                self._forget(case)
                reason, results = self._launch(case, log, stop)
                status = "failed" if reason else "ok"
            record = self._record(
                case, status, time.monotonic() - start, reason=reason, log=log, results=results
            )
            result_files.write(self.folder, case.id, record)
            self.records[case.id] = record
            self.export()
        return record

    def export(self) -> None:
        kept = (self.records[case.id] for case in self.suite.cases if case.id in self.records)
        self.folder.write_bytes(case_results.EXPORT, case_results.export(kept))

    def _check_earlier(self, case: Case, record: Record) -> None:
        path = f"{self.folder}/{case.id}{result_files.SUFFIX}"
        if record.get("kind") != "suite" or _RECORD_KEYS - record.keys():
            raise UsageError(f"{path} is not a whole record of a suite. Remove it.")
        if record["status"] == "ok" and record["case"] != case.task:
            raise UsageError(
                f"{case.id} has changed since it passed in run {self.id}. Give another --run_id, "
                f"or remove {path} to replace that result."
            )

    def _obstacle(self, case: Case) -> tuple[str, str | None]:
        """The status and the reason of a case that can't start."""
        try:
            reason = launching.lacking(case, self.suite.folder)
        except CommandError as error:
            return "failed", str(error)
        if not reason and case.trial and (status := self.records[case.trial]["status"]) != "ok":
            return status, f"it serves the trial of {case.trial} ({status})"
        return "skipped", reason

    def _forget(self, case: Case) -> None:
        """Clears what an earlier attempt left, and the records of the cases that served it."""
        before = self.records.get(case.id, {}).get("case", case.task)
        for stale in (other for other in self.suite.cases if case.id in (other.id, other.trial)):
            self.records.pop(stale.id, None)
            self.folder.remove(stale.id + result_files.SUFFIX)
        if not (case.flags.get("resume_last_run") and before == case.task):
            self.folder.remove(case.id)

    def _launch(
        self, case: Case, log: str, stop: processes.Stop
    ) -> tuple[str | None, list[case_results.Result]]:
        with self._on_disk() as local:
            # A trial's checkpoints must reach the bucket as it goes.
            command = self.command_line(case, None if case.command == "run" else str(local))
            reason = launching.run(
                command, self.suite.folder, case.env, local / log, case.time_limit_sec, stop
            )
        try:
            results = case_results.collect(case, self.folder / case.id)
        except (UsageError, KeyError, TypeError) as error:
            return reason or f"its results can't be read: {error}", []
        return reason or case_results.problem(case, results), results

    @contextlib.contextmanager
    def _on_disk(self) -> Iterator[Path]:
        """The run's folder, or a stand-in that is copied there afterwards: a bucket can't append
        to a log, and a case's own Python may have no client for it."""
        if self.folder.is_disk:
            yield Path(self.folder.path)
            return
        with tempfile.TemporaryDirectory(prefix="timetrial-") as name:
            yield Path(name)
            for file in (path for path in Path(name).rglob("*") if path.is_file()):
                self.folder.write_bytes(file.relative_to(name).as_posix(), file.read_bytes())

    def _record(self, case: Case, status: str, duration_sec: float, **details: Any) -> Record:
        names = {"suite": self.suite.name, "run_id": self.id, "case": case.id, "name": case.name}
        return result_files.make(
            "suite",
            dimensions=names | {"command": case.command, "status": status} | case.point,
            metrics={
                "case_ok": None if status == "skipped" else int(status == "ok"),
                "case_duration_sec": round(duration_sec, 1),
            },
            provenance=self.provenance,
            status=status,
            **details,
            case=case.task,
        )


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
        lack = launching.lacking(case, run.suite.folder)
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
