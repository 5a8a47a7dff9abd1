"""The checks: each family's trial against the CPU, the GPU tests, a kill, and `bench`."""

import csv
import dataclasses
import json
import os
import re
import shutil
import threading
from pathlib import Path
from xml.etree import ElementTree

from timetrial.benchmarks import result_files
from timetrial.benchmarks.bench.environments import default_task
from timetrial.benchmarks.gpu_check import comparison
from timetrial.benchmarks.gpu_check.cases import Case
from timetrial.benchmarks.gpu_check.harness import ON_THE_CPU, SHARING, Harness, Outcome, Unfinished
from timetrial.common import machine
from timetrial.common.errors import CommandError
from timetrial.common.storage import Folder

_TESTS = Path(__file__).resolve().parents[2] / "tests"
_TIMETRIAL = "timetrial.runners.dispatch"
#: For `bench` to end its last process and print.
_BENCH_MARGIN_SEC = 15
_REHEARSED_BENCH = ("--layers=1", "--steps=1", "--repeats=1", "--precision=bf16")


class Training:
    """Checks a case's compiled step, evals and resume against the CPU's values.

    Call it from any thread. Cases that have one reference share its run.
    """

    def __init__(self) -> None:
        self._locks: dict[Case, threading.Lock] = {}
        self._failures: dict[Case, str | None] = {}

    def check(self, harness: Harness, case: Case) -> Outcome:
        folder, reference = harness.scratch / case.name, case.reference
        if failure := _train(harness, case):
            return Outcome("failed", failure)
        if reference and (failure := self._train_once(harness, reference)):
            return Outcome("failed", f"the CPU's reference failed: {failure}")
        shutil.copy(
            folder / "unbroken" / "result.json", harness.folder / "trials" / f"{case.name}.json"
        )
        on_the_cpu = harness.scratch / reference.name if reference else None
        found = comparison.judge(case, folder, on_the_cpu, harness.platform)
        result = comparison.result(folder / "unbroken")
        precision = result["provenance"]["precision"]
        facts = [f"{name} {distance:.0e}" for name, distance in found.distances.items()]
        facts += filter(None, [f"{precision['share_in_mode']:.0%}", precision["attention_kernel"]])
        left_out = [f"the metric, for lack of {name}" for name in result["missing_for_metrics"]]
        shutil.rmtree(folder)
        detail = "; ".join([*found.faults, ", ".join(facts)])
        return Outcome("failed" if found.faults else "passed", detail, tuple(left_out))

    def _train_once(self, harness: Harness, reference: Case) -> str | None:
        with self._locks.setdefault(reference, threading.Lock()):
            if reference not in self._failures:
                self._failures[reference] = _train(harness, reference)
            return self._failures[reference]


def _train(harness: Harness, case: Case) -> str | None:
    """On one device, since batch statistics, mixup and padding depend on their number."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    env = SHARING | {
        "CUDA_VISIBLE_DEVICES": first_gpu,
        "JAX_NUM_CPU_DEVICES": "1",
        # So that a resume, which starts as a new process would, needn't compile it all again.
        "TORCHINDUCTOR_CACHE_DIR": str(harness.scratch / "inductor"),
        "JAX_COMPILATION_CACHE_DIR": str(harness.scratch / case.name / "xla"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    env |= ON_THE_CPU if case.is_reference else {}
    shutil.rmtree(harness.scratch / case.name, ignore_errors=True)  # An earlier part's, cut short.
    arguments = (json.dumps(dataclasses.asdict(case)), harness.scratch / case.name)
    return harness.run(f"trials/{case.name}", f"{__package__}.worker", *arguments, **env)


def gpu() -> Outcome:
    try:
        count, driver = machine.count_gpus(), machine.driver_version()
    except CommandError as error:
        return Outcome("failed", str(error))
    if not count:
        return Outcome("failed", "none is visible. To rehearse on the CPU, add REHEARSE=1")
    return Outcome("passed", f"{count} visible, driver {driver}")


def test_files() -> list[Path]:
    """Those with GPU tests. The others import what a GPU machine may not have."""
    files = sorted(_TESTS.rglob("test_*.py"))
    return [file for file in files if "mark.gpu\n" in file.read_text()]


def modules_of(test_file: Path) -> list[str]:
    """Those that may be missing: pytest's, and a framework that the whole file is about."""
    imported = re.findall(r"^import (torch|jax)\b", test_file.read_text(), re.MULTILINE)
    return ["pytest", "hypothesis", *dict.fromkeys(imported)]


def tests(harness: Harness, file: Path) -> Outcome:
    """A rehearsal only imports them, since they assert what a GPU does."""
    log = f"tests/{file.stem}"
    options = ["-v", "-m", "gpu and not slow", "-p", "no:cacheprovider", file]
    options += [f"--basetemp={harness.scratch / file.stem}"]
    if harness.platform == "cpu":
        failure = harness.run(log, "pytest", "--collect-only", *options)
        return Outcome("failed", failure) if failure else Outcome("skipped", "imported, not run")
    report = harness.folder / f"{log}.xml"
    failure = harness.run(log, "pytest", "--gpu", f"--junitxml={report}", *options, **SHARING)
    if not report.exists():
        return Outcome("failed", failure or "pytest wrote no report")
    root = ElementTree.parse(report)
    cases, skips = list(root.iter("testcase")), [s.get("message", "") for s in root.iter("skipped")]
    failed = sum(any(part.tag in ("failure", "error") for part in case) for case in cases)
    passed = len(cases) - len(skips) - failed
    counts = f"{passed} passed, {failed} failed, {len(skips)} skipped"
    if failure or not passed:
        return Outcome("failed", f"{counts}. See {log}.log")
    return Outcome("passed", counts, tuple(f"a test: {why}" for why in dict.fromkeys(skips)))


def probe(harness: Harness, framework: str) -> Outcome:
    file = f"probe_{framework}"
    if failure := harness.run(file, f"{__package__}.probe", framework, **SHARING):
        return Outcome("failed", failure)
    record = Folder.at(harness.folder).read_json(file + result_files.SUFFIX)
    if record["dimensions"]["platform"] != harness.platform:
        return Outcome("failed", record["idle_gpu"] or f"{framework} is not on the GPU")
    errors = (
        f"{mode} {block['matmul_error']:.1e}{'' if block['in_band'] else ' (outside its band)'}"
        for mode, block in record["modes"].items()
    )
    in_band = all(block["in_band"] for block in record["modes"].values())
    return Outcome("passed" if in_band else "failed", f"matmul errors: {', '.join(errors)}")


def kill_and_resume(harness: Harness, framework: str) -> Outcome:
    home = f"kill_{framework}"

    def trial(log: str, experiment: str, **env: str) -> str | None:
        flags = (
            *(f"--framework={framework}", "--workload=synthetic.toml", "--precision=bf16"),
            f"--submission_path={Path(__file__).with_name('killed_plugin.py')}",
            *("--tuning_ruleset=self", "--rng_seed=0", "--max_global_steps=15", "--deterministic"),
            *("--experiment_dir=.", f"--experiment_name={experiment}", "--resume_last_run"),
            *["--torch_compile", "--reuse_compile_cache"] * (framework == "pytorch"),
        )
        env |= SHARING | {"TIMETRIAL_FRAMEWORK": framework}
        env["TORCHINDUCTOR_CACHE_DIR"] = str(harness.scratch / home)
        return harness.run(f"{home}/{log}", _TIMETRIAL, "run", *flags, **env)

    def evals(experiment: str) -> list[dict[str, str]]:
        (file,) = (harness.folder / home / experiment).glob("*/trial_1/eval_measurements.csv")
        return list(csv.DictReader(file.read_text().splitlines()))

    if failure := harness.run(f"{home}/data", f"{__package__}.synthetic"):
        return Outcome("failed", failure)
    shutil.copy(Path(__file__).with_name("synthetic.toml"), harness.folder / home)
    ending = trial("killed", "resumed", TIMETRIAL_KILL_AFTER="resumed/*/*/checkpoint_5/commit_*")
    if not (ending or "").startswith("killed by signal 9"):
        return Outcome("failed", ending or "the trial was not killed")
    if failure := trial("resumed", "resumed") or trial("unbroken", "unbroken"):
        return Outcome("failed", failure)
    resumed, unbroken = evals("resumed"), evals("unbroken")
    if [row["preemption_count"] for row in resumed] != ["0", "0", "1", "1"]:
        return Outcome("failed", "it didn't go on from the checkpoint of step 5")
    ours, theirs = ([row["validation/loss"] for row in rows] for rows in (resumed, unbroken))
    if ours != theirs:
        return Outcome("failed", f"its losses are {ours}, and an unbroken run's {theirs}")
    detail = "killed after step 5, it has an unbroken run's losses bit for bit"
    result = comparison.result(harness.folder / home / f"resumed/synthetic_{framework}/trial_1")
    if result["provenance"]["devices"]["platform"] != harness.platform:
        return Outcome("failed", f"{detail}, but on the CPU")
    return Outcome("passed", detail)


def bench(harness: Harness) -> Outcome:
    flags = [
        f"--workload={default_task(harness.platform).name}",
        "--output_dir=bench",
    ]
    if harness.platform == "cpu":
        flags += _REHEARSED_BENCH
    elif (seconds := int(harness.seconds_left() - _BENCH_MARGIN_SEC)) > 0:
        flags.append(f"--time_limit_sec={seconds}")
    else:
        raise Unfinished("it didn't get its turn")
    if failure := harness.run("bench", _TIMETRIAL, "bench", *flags):
        return Outcome("failed", failure)
    rows = result_files.read_all(Folder.at(harness.folder / "bench"))
    left_out = [f"{name}: {row['reason']}" for name, row in rows.items() if row["status"] != "ok"]
    measured = f"{len(rows) - len(left_out)} of {len(rows)} rows. See bench.log"
    return Outcome("passed", measured, tuple(left_out))
