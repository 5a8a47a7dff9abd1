"""Times the planning, the queueing and the status of a sweep of 2,000 trials.

Usage: MAX_ARRAY_SIZE=1001 .ci/slurm-server python scripts/sweep_speed.py [DATA_DIR]

The jobs are held, so none runs, and are cancelled at the end. The status is then timed again, with
a copy of one real trial in each folder.
"""

import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import goals

import timetrial
from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps import request, scheduling

_TRIALS = 2000
_COMMAND = [sys.executable, "-m", "timetrial.runners.dispatch"]


def status_sec(folder: str, expected: str) -> float:
    start = time.perf_counter()
    shown = subprocess.run([*_COMMAND, "status", folder], capture_output=True, text=True).stdout
    assert shown.endswith(f"{_TRIALS:,} {expected}.\n"), shown[-200:]
    return time.perf_counter() - start


def measure(folder: str, data_dir: str) -> Iterator[goals.Result]:
    common = {"workload": "sotu_lm", "submission_path": "adamw", "framework": "pytorch"}
    common |= {"data_dir": data_dir}
    flags = run_flags.as_argv(
        common
        | {"tuning_search_space": "adamw", "num_tuning_trials": _TRIALS, "experiment_dir": folder}
        | {"executor": "slurm", "slurm_options": "--hold"}
    )
    start = time.perf_counter()
    jobs = scheduling.jobs_of(*request.requests_of(run_flags.parse(flags)))
    yield goals.Result("seconds to plan the trials", time.perf_counter() - start, below=10)

    start = time.perf_counter()
    with subprocess.Popen(
        [*_COMMAND, "run", *flags], stdout=subprocess.PIPE, text=True
    ) as submitter:
        next(line for line in submitter.stdout or () if line.startswith("Jobs:"))
        yield goals.Result("seconds to plan, check and queue them", time.perf_counter() - start)
        yield goals.Result("seconds for the status, queued", status_sec(folder, "queued"), below=10)
        subprocess.run([*_COMMAND, "cancel", folder], check=True, stdout=subprocess.DEVNULL)

    with tempfile.TemporaryDirectory() as other, contextlib.redirect_stdout(io.StringIO()):
        real = timetrial.run(**common, budget_steps=2, save_checkpoints=False, experiment_dir=other)
        for job in jobs:
            shutil.copytree(real["folder"], job.folder.path, dirs_exist_ok=True)
    yield goals.Result("seconds for the status, finished", status_sec(folder, "finished"), below=10)


def main(argv: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        return goals.report(measure(folder, argv[0] if argv else "~/data"))


if __name__ == "__main__":
    goals.run_script(main)
