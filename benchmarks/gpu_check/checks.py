"""The checks beside the families' trials."""

import csv
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

from timetrial.benchmarks import result_files
from timetrial.benchmarks.gpu_check.bed import SHARING, Bed, Unfinished
from timetrial.benchmarks.gpu_check.verdict import Outcome
from timetrial.common import nvidia
from timetrial.common.errors import CommandError
from timetrial.common.storage import Folder
from timetrial.workloads import families

_TESTS = Path(__file__).resolve().parents[2] / "tests"
_TIMETRIAL = "timetrial.runners.dispatch"
#: For `bench` to end its last process and print.
_BENCH_MARGIN_SEC = 15
_REHEARSED_BENCH = ("--layers=1", "--steps=1", "--repeats=1", "--precision=bf16")


def gpu() -> Outcome:
    try:
        count, driver = nvidia.count_gpus(), nvidia.driver_version()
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


def tests(bed: Bed, file: Path) -> Outcome:
    """A rehearsal only imports them, since they assert what a GPU does."""
    log = f"tests/{file.stem}"
    options = ["-v", "-m", "gpu and not slow", "-p", "no:cacheprovider", file]
    options += [f"--basetemp={bed.scratch / file.stem}"]
    if bed.platform == "cpu":
        failure = bed.run(log, "pytest", "--collect-only", *options)
        return Outcome("failed", failure) if failure else Outcome("skipped", "imported, not run")
    report = bed.folder / f"{log}.xml"
    failure = bed.run(log, "pytest", "--gpu", f"--junitxml={report}", *options, **SHARING)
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


def probe(bed: Bed, framework: str) -> Outcome:
    file = f"probe_{framework}"
    if failure := bed.run(file, f"{__package__}.probe", framework, **SHARING):
        return Outcome("failed", failure)
    record = Folder.at(bed.folder).read_json(file + result_files.SUFFIX)
    if record["dimensions"]["platform"] != bed.platform:
        return Outcome("failed", record["idle_gpu"] or f"{framework} is not on the GPU")
    errors = (
        f"{mode} {block['matmul_error']:.1e}{'' if block['in_band'] else ' (outside its band)'}"
        for mode, block in record["modes"].items()
    )
    in_band = all(block["in_band"] for block in record["modes"].values())
    return Outcome("passed" if in_band else "failed", f"matmul errors: {', '.join(errors)}")


def kill_and_resume(bed: Bed, framework: str) -> Outcome:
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
        env["TORCHINDUCTOR_CACHE_DIR"] = str(bed.scratch / home)
        return bed.run(f"{home}/{log}", _TIMETRIAL, "run", *flags, **env)

    def evals(experiment: str) -> list[dict[str, str]]:
        (file,) = (bed.folder / home / experiment).glob("*/trial_1/eval_measurements.csv")
        return list(csv.DictReader(file.read_text().splitlines()))

    if failure := bed.run(f"{home}/data", f"{__package__}.synthetic"):
        return Outcome("failed", failure)
    shutil.copy(Path(__file__).with_name("synthetic.toml"), bed.folder / home)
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
    trial_folder = Folder.at(bed.folder / home / "resumed" / f"synthetic_{framework}" / "trial_1")
    if trial_folder.read_json("result.json")["provenance"]["devices"]["platform"] != bed.platform:
        return Outcome("failed", f"{detail}, but on the CPU")
    return Outcome("passed", detail)


def bench(bed: Bed) -> Outcome:
    flags = [f"--workload={families.default_for_bench(bed.platform).name}", "--output_dir=bench"]
    if bed.platform == "cpu":
        flags += _REHEARSED_BENCH
    elif (seconds := int(bed.seconds_left() - _BENCH_MARGIN_SEC)) > 0:
        flags.append(f"--time_limit_sec={seconds}")
    else:
        raise Unfinished("it didn't get its turn")
    if failure := bed.run("bench", _TIMETRIAL, "bench", *flags):
        return Outcome("failed", failure)
    rows = result_files.read_all(Folder.at(bed.folder / "bench"))
    left_out = [f"{name}: {row['reason']}" for name, row in rows.items() if row["status"] != "ok"]
    measured = f"{len(rows) - len(left_out)} of {len(rows)} rows. See bench.log"
    return Outcome("passed", measured, tuple(left_out))
