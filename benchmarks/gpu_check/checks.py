"""The checks. Each runs in processes of its own, within the time that is left."""

import csv
import dataclasses
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import tomli_w

from timetrial.benchmarks import result_files
from timetrial.benchmarks.gpu_check.verdict import Outcome
from timetrial.benchmarks.suite import launching
from timetrial.common import nvidia, processes
from timetrial.common.errors import CommandError
from timetrial.common.storage import Folder

_TESTS = Path(__file__).resolve().parents[2] / "tests"
_TIMETRIAL = "timetrial.runners.dispatch"
# JAX would otherwise take most of the GPU from the checks beside it.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_MOST_TEST_WORKERS = 8
#: For `bench` to end its last process and print.
_BENCH_MARGIN_SEC = 15
_WORKLOAD = {
    "base": "sotu_lm",
    "name": "synthetic",
    "target": 1.01,  # Out of reach.
    "budget_sec": 600,
    "eval_every_steps": 5,
    "num_validation_examples": 16,
    "data": {"dir": "data"},
    "model": {"layers": 1},
}


@dataclasses.dataclass(frozen=True)
class Bed:
    """Where the checks run."""

    folder: Path
    seconds_left: Callable[[], float]
    stop: processes.Stop

    def run(self, log: str, module: str, *arguments: object, **env: str) -> str | None:
        """Runs a module in the folder of its log. Returns why it failed, or None."""
        path = self.folder / f"{log}.log"
        command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
        path.parent.mkdir(exist_ok=True)
        seconds = round(max(self.seconds_left(), 0))
        return launching.run(command, path.parent, env, path, seconds, self.stop)


def gpu() -> Outcome:
    try:
        count, driver = nvidia.count_gpus(), nvidia.driver_version()
    except CommandError as error:
        return Outcome("GPU", False, str(error))
    detail = f"{count} visible, driver {driver}" if count else "none is visible, so no test ran"
    return Outcome("GPU", count > 0, detail)


def tests(bed: Bed) -> Outcome:
    # Only these files, since the others import what a GPU machine may not have.
    files = [file for file in sorted(_TESTS.rglob("test_*.py")) if "mark.gpu\n" in file.read_text()]
    options = [
        "--gpu",
        "-v",
        "-m",
        "gpu and not slow",
        "--junitxml=tests.xml",
        "-p",
        "no:cacheprovider",
    ]
    if importlib.util.find_spec("xdist"):
        workers = min(max((os.cpu_count() or 1) // 2, 1), _MOST_TEST_WORKERS)
        options += [f"--numprocesses={workers}", "--dist=worksteal"]
    failure = bed.run("tests", "pytest", *options, *files)
    if not (bed.folder / "tests.xml").exists():
        return Outcome("tests", False, f"{failure}. See tests.log")
    cases = list(ElementTree.parse(bed.folder / "tests.xml").iter("testcase"))
    skipped = sum(case.find("skipped") is not None for case in cases)
    failed = sum(any(part.tag in ("failure", "error") for part in case) for case in cases)
    passed = len(cases) - skipped - failed
    counts = f"{passed} passed, {failed} failed, {skipped} skipped"
    is_good = passed > 0 and failure is None
    return Outcome("tests", is_good, counts if is_good else f"{counts}. See tests.log")


def probe(bed: Bed, framework: str) -> Outcome:
    name, file = f"probe {framework}", f"probe_{framework}"
    if failure := bed.run(file, f"{__package__}.probe", framework, **_SHARING):
        return Outcome(name, False, failure)
    record = Folder.at(bed.folder).read_json(file + result_files.SUFFIX)
    if record["dimensions"]["platform"] != "gpu":
        return Outcome(name, False, record["idle_gpu"] or f"{framework} is not on the GPU")
    errors = (
        f"{mode} {block['matmul_error']:.1e}{'' if block['in_band'] else ' (outside its band)'}"
        for mode, block in record["modes"].items()
    )
    in_band = all(block["in_band"] for block in record["modes"].values())
    return Outcome(name, in_band, f"matmul errors: {', '.join(errors)}")


def kill_and_resume(bed: Bed, framework: str) -> Outcome:
    name, home = f"resume {framework}", f"resume_{framework}"

    def trial(log: str, experiment: str, **env: str) -> str | None:
        flags = (
            *(f"--framework={framework}", "--workload=synthetic.toml", "--precision=bf16"),
            f"--submission_path={Path(__file__).with_name('killed_plugin.py')}",
            *("--tuning_ruleset=self", "--rng_seed=0", "--max_global_steps=15", "--deterministic"),
            *("--experiment_dir=.", f"--experiment_name={experiment}", "--resume_last_run"),
        )
        env |= _SHARING | {"TIMETRIAL_FRAMEWORK": framework}
        return bed.run(f"{home}/{log}", _TIMETRIAL, "run", *flags, **env)

    def evals(experiment: str) -> list[dict[str, str]]:
        (file,) = (bed.folder / home / experiment).glob("*/trial_1/eval_measurements.csv")
        return list(csv.DictReader(file.read_text().splitlines()))

    if failure := bed.run(f"{home}/data", f"{__package__}.synthetic"):
        return Outcome(name, False, failure)
    (bed.folder / home / "synthetic.toml").write_text(tomli_w.dumps(_WORKLOAD))
    ending = trial("killed", "resumed", TIMETRIAL_KILL_AFTER="resumed/*/*/checkpoint_5/commit_*")
    if not (ending or "").startswith("killed by signal 9"):
        return Outcome(name, False, ending or "the trial was not killed")
    if failure := trial("resumed", "resumed") or trial("unbroken", "unbroken"):
        return Outcome(name, False, failure)
    resumed, unbroken = evals("resumed"), evals("unbroken")
    if [row["preemption_count"] for row in resumed] != ["0", "0", "1", "1"]:
        return Outcome(name, False, "it didn't go on from the checkpoint of step 5")
    ours, theirs = ([row["validation/loss"] for row in rows] for rows in (resumed, unbroken))
    if ours != theirs:
        return Outcome(name, False, f"its losses are {ours}, and an unbroken run's {theirs}")
    return Outcome(name, True, "killed after step 5, it has an unbroken run's losses bit for bit")


def bench(bed: Bed) -> Outcome:
    seconds = int(bed.seconds_left() - _BENCH_MARGIN_SEC)
    if seconds <= 0 or bed.stop.signal:
        return Outcome("bench", False, "no time was left for it")
    flags = ("--workload=finewebedu_lm", "--output_dir=bench", f"--time_limit_sec={seconds}")
    if failure := bed.run("bench", _TIMETRIAL, "bench", *flags):
        return Outcome("bench", False, failure)
    rows = result_files.read_all(Folder.at(bed.folder / "bench")).values()
    measured = sum(row["status"] == "ok" for row in rows)
    return Outcome("bench", True, f"{measured} of {len(rows)} rows in {seconds} s. See bench.log")
