"""One fresh process, one sample: `python -m timetrial.benchmarks.bench.worker FOLDER`.

It reads FOLDER/measurement.json, drives the runner's own loop, and writes FOLDER/sample.json.
"""

import contextlib
import dataclasses
import importlib
import math
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.benchmarks.bench import contenders, exit_status
from timetrial.benchmarks.bench.launching import Measurement
from timetrial.common.errors import CommandError
from timetrial.common.storage import Folder
from timetrial.runners.backends import session
from timetrial.runners.base.progress import Progress
from timetrial.runners.records import ownership
from timetrial.runners.trials.loop import Loop
from timetrial.runners.trials.recorder import TrialRecorder
from timetrial.runners.trials.setup import Setup

_WARM_UP_SEC = 0.5
_TRAINING_SEC = 3.0
_EVAL_SEC = 1.0
_EMPTY_STEPS = 100_000
_TRACED_STEPS = 5
# The side of the square that each device multiplies. A smaller one would leave it partly idle.
_CPU_SIDE, _ACCELERATOR_SIDE = 2048, 8192
_MATMUL_TRIES = 5


class _Trial:
    """A trial with no evals and no budget, which goes on for some steps at a time."""

    def __init__(self, setup: Setup) -> None:
        self.progress = Progress()
        claim = setup.backend.ranks.from_leader(lambda: ownership.claim(setup.job.folder, 0))
        self._recorder = TrialRecorder(setup, claim)
        self._recorder.open(self.progress)
        rules = dataclasses.replace(
            setup.rules,
            budget_sec=math.inf,
            budget_steps=None,
            budget_tokens=None,
            eval_period_sec=math.inf,
            eval_every_steps=None,
            skip_evals=True,
        )
        self._loop = Loop(
            setup.algorithm,
            setup.backend,
            setup.evaluator,
            self._recorder,
            rules,
            setup.clock,
            self.progress,
            setup.tokens_per_batch,
        )

    def run(self, steps: int) -> float:
        """The time that the trial's clock charges for them, the same on every rank."""
        before = self.progress.training_sec
        self._loop.max_steps = self.progress.step + steps
        self._loop.run()
        return self.progress.training_sec - before

    def close(self) -> None:
        self._recorder.close({})


def measure(measurement: Measurement, folder: Path) -> None:
    options = measurement.options(str(folder))
    with session.open_backend(options) as backend, exit_status.noted(folder):
        setup = contenders.set_up(measurement, options, backend)
        sample = {"provenance": setup.provenance}

        def keep(metrics: dict[str, Any]) -> None:
            """At once, so that a failure in a later part doesn't cost the earlier ones."""
            setup.update_provenance()
            sample.update(metrics)
            if backend.ranks.is_leader:
                Folder.at(folder).write_json("sample.json", sample)

        with contextlib.closing(setup.algorithm.queue), contextlib.closing(_Trial(setup)) as trial:
            if measurement.contender == "empty":
                keep(_overhead(trial, measurement.steps or _EMPTY_STEPS))
            else:
                keep(_training(setup, trial, measurement.steps))
                keep({"matmul_flops_per_sec": _matmul_flops_per_sec(setup, measurement.steps)})
            if measurement.evaluates:
                keep(_evaluation(setup, measurement.steps))
            # Last, since a profiler can leave a process slower than it found it.
            if measurement.fingerprints:
                module = importlib.import_module(f"{__package__}.costs_{options.framework}")
                keep({"fingerprint": module.of_step(setup, lambda: trial.run(1))})
            if measurement.traces:
                _trace(setup, trial, folder)


def _training(setup: Setup, trial: _Trial, steps: int | None) -> dict[str, Any]:
    first_step_sec = trial.run(1)
    if setup.job.options.framework == "pytorch" and setup.workload.platform == "gpu":
        # The first step's peak includes the scratch space of the compiler's autotuning.
        importlib.import_module("torch").cuda.reset_peak_memory_stats()
    step_sec = _warm_up(trial.run, steps)
    steps = steps or max(2, math.ceil(_TRAINING_SEC / step_sec))
    waited_sec = trial.progress.data_wait_sec
    seconds = trial.run(steps)
    return {
        "steps": steps,
        "tokens_per_sec": steps * setup.tokens_per_batch / seconds,
        "step_sec": seconds / steps,
        "first_step_sec": first_step_sec,
        "data_wait_share": (trial.progress.data_wait_sec - waited_sec) / seconds,
        "peak_memory_bytes": max(setup.backend.ranks.gather(setup.backend.peak_memory_bytes())),
        "flops_per_token": contenders.flops_per_token(setup),
    }


def _overhead(trial: _Trial, steps: int) -> dict[str, Any]:
    tenth = math.ceil(steps / 10)
    trial.run(1)
    waited_sec = trial.progress.data_wait_sec
    step_secs = [trial.run(tenth) / tenth for _ in range(10)]
    return {
        "steps": 10 * tenth,
        "step_sec": sum(step_secs) / 10,
        "first_tenth_step_sec": step_secs[0],
        "last_tenth_step_sec": step_secs[-1],
        "data_step_sec": (trial.progress.data_wait_sec - waited_sec) / (10 * tenth),
    }


def _evaluation(setup: Setup, limit: int | None) -> dict[str, Any]:
    workload, examples = setup.workload, setup.data.validation
    per_pass = workload.eval_rows_per_pass(workload.eval_batch_size)

    def seconds_per_example(passes: int) -> float:
        count, start = min(passes * per_pass, len(examples)), time.monotonic()
        # It returns arrays on the host, so the device has finished.
        setup.evaluator.outputs(setup.algorithm.model, examples, np.arange(count))
        return setup.backend.ranks.gather(time.monotonic() - start)[0] / count

    seconds_per_example(1)  # Compiles.
    example_sec = seconds_per_example(1)
    passes = min(math.ceil(_EVAL_SEC / (example_sec * per_pass)), limit or sys.maxsize)
    if passes > 1:
        example_sec = seconds_per_example(passes)
    return {"eval_tokens_per_sec": workload.task.tokens_per_example / example_sec}


def _warm_up(run: Callable[[int], float], limit: int | None) -> float:
    """Runs ever longer stretches, and returns the time of a step in the last."""
    steps = 1
    while (seconds := run(steps)) < _WARM_UP_SEC and steps < (limit or math.inf):
        steps *= 2
    return seconds / steps


def _trace(setup: Setup, trial: _Trial, folder: Path) -> None:
    scratch = folder / f"trace_{setup.backend.ranks.rank}"
    scratch.mkdir()
    setup.backend.start_trace(scratch)
    trial.run(_TRACED_STEPS)
    trace = setup.backend.stop_trace(scratch)
    if setup.backend.ranks.is_leader:
        shutil.move(trace, folder / "trace.json.gz")


def _matmul_flops_per_sec(setup: Setup, limit: int | None) -> float:
    """The most that the row's devices multiply in its mode, as a yardstick for the step."""
    workload, ranks = setup.workload, setup.backend.ranks
    side = _CPU_SIDE if workload.platform == "cpu" else _ACCELERATOR_SIDE
    module = importlib.import_module(f"{__package__}.costs_{setup.job.options.framework}")

    def seconds(multiply: Callable[[], object]) -> float:
        ranks.gather(None)  # They may share cores, so they work at the same time.
        start = time.perf_counter()
        multiply()
        return max(ranks.gather(time.perf_counter() - start))

    tries = 1 + min(_MATMUL_TRIES, limit or _MATMUL_TRIES)  # The first may compile.
    best = min(seconds(way) for way in module.matmuls(workload, side) for _ in range(tries))
    return 2 * math.pow(side, 3) * workload.device_count / best


def main(argv: list[str]) -> int:
    folder = Path(argv[0])
    try:
        with exit_status.noted(folder):
            measure(Measurement.loads((folder / "measurement.json").read_text()), folder)
    except (CommandError, KeyboardInterrupt) as error:
        return session.report(error)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
