"""Everything that a rank needs to continue a trial, to and from a checkpoint's files."""

import dataclasses
import json
import random
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners import console
from timetrial.runners.algorithm import Algorithm
from timetrial.runners.backends.interface import Backend
from timetrial.runners.backends.peers import Peers
from timetrial.runners.checkpoints import store
from timetrial.runners.progress import Progress

_RUNNER_FILE = "runner.json"


@dataclasses.dataclass
class RunnerState:
    progress: Progress
    time_buckets_sec: dict[str, float]
    #: The log segments so far, as a count for each attempt's tag.
    segments: dict[str, int]


def capture(algorithm: Algorithm, backend: Backend, runner: RunnerState) -> dict[str, bytes]:
    files = backend.dump(algorithm.params, _state(algorithm), _known(algorithm))
    saved = dataclasses.asdict(runner)
    # Strict JSON has no NaN, and a diverged eval must come back as it was.
    for row in saved["progress"]["evals"]:
        row |= {key: str(value) for key, value in row.items() if not np.isfinite(value)}
    return files | {_RUNNER_FILE: json.dumps(saved, allow_nan=False).encode()}


def restore(files: dict[str, bytes], algorithm: Algorithm, backend: Backend) -> RunnerState:
    saved = json.loads(files[_RUNNER_FILE])
    progress = Progress(**saved.pop("progress"))
    for row in progress.evals:
        row |= {key: float(value) for key, value in row.items() if isinstance(value, str)}
    algorithm.eval_results[:] = [(row["global_step"], dict(row)) for row in progress.evals]
    algorithm.queue.seek(progress.batches_drawn)
    algorithm.queue.wait_sec = progress.data_wait_sec

    algorithm.params, state = backend.load(
        files, algorithm.params, _state(algorithm), _known(algorithm)
    )
    algorithm.optimizer_state = state["optimizer_state"]
    algorithm.model_state = state["model_state"]
    random.setstate(state["python_rng"])
    np.random.set_state(state["numpy_rng"])
    return RunnerState(progress, **saved)


def read_newest(trial: Folder, peers: Peers) -> dict[str, bytes] | None:
    """This rank's files of the newest checkpoint that is whole on every rank, if there is any."""
    checkpoints = peers.from_leader(lambda: store.committed(trial))
    for checkpoint in checkpoints:
        files, problem = {}, ""
        try:
            files = checkpoint.read(peers.rank)
        except store.Damaged as damage:
            problem = str(damage)
        if not (problem := max(peers.gather(problem))):
            return files
        if peers.is_leader:
            console.warn(f"{checkpoint.folder} is damaged: {problem}. Trying the one before.")
    if checkpoints:
        raise UsageError(f"every checkpoint in {trial} is damaged. Start again with --overwrite.")
    return None


def _state(algorithm: Algorithm) -> dict[str, Any]:
    return {
        "optimizer_state": algorithm.optimizer_state,
        "model_state": algorithm.model_state,
        "python_rng": random.getstate(),
        "numpy_rng": np.random.get_state(),
    }


def _known(algorithm: Algorithm) -> dict[str, Any]:
    return {
        "workload": algorithm.workload,
        "metrics_logger": algorithm.workload.metrics_logger,
        "input_queue": algorithm.queue,
        "hyperparameters": algorithm.hyperparameters,
        "eval_results": algorithm.eval_results,
    }
