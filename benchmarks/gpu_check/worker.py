"""Trains one case on made-up batches, and again from the checkpoint half-way.

`python -m timetrial.benchmarks.gpu_check.worker CASE FOLDER`, with the case as JSON. It leaves
the folders `unbroken` and `resumed`, each with the plug-in's files, `scores.npz` and `result.json`.
"""

import contextlib
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.benchmarks.gpu_check import cases
from timetrial.benchmarks.gpu_check.cases import Case
from timetrial.common import patching, trees
from timetrial.datasets.examples import Data
from timetrial.runners.backends import session
from timetrial.runners.base.clock import Clock
from timetrial.runners.base.job import Job
from timetrial.runners.base.options import Options
from timetrial.runners.trials import rules, trial
from timetrial.workloads.family import EvalOutputs
from timetrial.workloads.task import Task

_PLUGIN = Path(__file__).resolve().with_name("recording_plugin.py")
_EXAMPLES = 64
# The epsilon keeps Adam from blowing a gradient that is only rounding noise up to a full step.
_POINT = {"learning_rate": 1e-4, "warmup_factor": 0.0, "epsilon": 1e-4}


def run(case: Case, folder: Path) -> None:
    variables = {"TIMETRIAL_BASELINE": case.baseline, "TIMETRIAL_FRAMEWORK": case.framework}
    unbroken, resumed = folder / "unbroken", folder / "resumed"
    unbroken.mkdir(parents=True)
    with patching.environment(variables):
        _train(case, unbroken)
        if case.is_reference:
            return
        # What a kill after the checkpoint would have left.
        lost = shutil.ignore_patterns(f"checkpoint_{cases.STEPS}", "result.json")
        shutil.copytree(unbroken / "run", resumed / "run", ignore=lost)
        _train(case, resumed)


def _train(case: Case, folder: Path) -> None:
    task = case.task()
    options = Options(
        str(_PLUGIN),
        task.name,
        case.framework,
        experiment_dir=str(folder),
        resume_last_run=True,
        precision=case.mode,
        # With dropout, evals are in the workload's own mode, as they are by default.
        eval_precision=None if case.dropout else case.mode,
        attention="reference" if case.is_reference else "fused",
        torch_compile=not case.is_reference,
        reuse_compile_cache=True,
    )
    job = Job(options, task, _PLUGIN, "", "run", rng_seed=0, point=_POINT)
    with (
        contextlib.chdir(folder),
        session.open_backend(options) as backend,
        _recording_evals() as missing,
    ):
        data = task.synthetic(_EXAMPLES) or job.open_data()
        result = trial.run_on(backend, job, Clock(), data).result
    expected = rules.departures(rules.in_force(task, options), task, options)
    marks = [mark for mark in result["non_standard"] if mark not in expected]
    found = result | {"unexpected_marks": marks, "missing_for_metrics": sorted(missing)}
    (folder / "result.json").write_text(json.dumps(found, indent=2))


@contextlib.contextmanager
def _recording_evals() -> Iterator[set[str]]:
    """Keeps the last eval's outputs. Yields the missing libraries that a metric needs."""
    stock, missing = Task.compute_metrics, set[str]()

    def compute_metrics(task: Task, data: Data, outputs: EvalOutputs) -> dict[str, float]:
        arrays: dict[str, Any] = dict(trees.named_leaves(outputs))
        np.savez("scores", **arrays)
        try:
            return stock(task, data, outputs)
        except ModuleNotFoundError as error:
            missing.add(str(error.name).partition(".")[0])
            return {"loss": float(outputs["loss"].mean())}

    with patching.attributes(Task, compute_metrics=compute_metrics):
        yield missing


if __name__ == "__main__":
    run(Case(**json.loads(sys.argv[1])), Path(sys.argv[2]).resolve())
