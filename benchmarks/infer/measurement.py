"""The child process's work: load the model, warm it up, run LoadGen and judge the replies."""

import dataclasses
import gc
import importlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.benchmarks.infer import accuracy, loadgen, trained
from timetrial.benchmarks.infer.engine import Decoder, Engine, Lengths
from timetrial.benchmarks.infer.loadgen_logs import Logs
from timetrial.benchmarks.infer.report import Measurement
from timetrial.benchmarks.infer.settings import Settings
from timetrial.benchmarks.infer.supervisor import Pulse
from timetrial.runners.backends import session
from timetrial.runners.base import console
from timetrial.runners.base.options import Options
from timetrial.runners.trials import provenance
from timetrial.runners.trials.checks import precision_check
from timetrial.workloads.execution import Execution

_REFERENCE = Execution(precision="fp32", attention="reference", torch_compile=False)


def measure(
    pulse: Pulse, trial: trained.Trial, settings: Settings, pool: list[np.ndarray], folder: Path
) -> Measurement:
    """LoadGen's logs go to `folder`."""
    task, lengths = trial.task, Lengths.of(trial.task.config.context)
    pulse.begin("the loading of the checkpoint")
    weights = trained.read_weights(trial)
    options = Options(submission_path="", workload=task.name, framework=settings.framework)
    with session.open_backend(options) as backend:
        pulse.begin("the building of the model")
        decoding = importlib.import_module(f"{task.family.package}.{settings.framework}_decoding")
        execution = Execution(settings.precision, eval_precision="fp32", torch_compile=False)
        workload = decoding.workload_on_one_device(task, execution)
        backend.attach(workload)
        precision = precision_check.measure(workload)
        decoder = decoding.Cached(workload, weights, settings.batch_size)
        described = provenance.of_run(
            settings.framework,
            workload,
            precision=precision | {"attention_kernel": decoder.attention_kernel},
            devices=backend.devices(),
            batch_size=settings.batch_size,
        )
        logs = timed_test(pulse, decoder, lengths, settings, pool, folder)
        peak_memory_bytes = backend.peak_memory_bytes()
        del decoder
        gc.collect()  # The cache makes room for the uncached model.

        uncached_rate = None
        if settings.uncached_baseline:
            pulse.begin("the uncached baseline")
            next_token = _pulsing(pulse, decoding.Uncached(workload, weights).next_token)
            uncached_rate = uncached_tokens_per_sec(
                next_token, lengths, pool, settings.min_duration_sec
            )

        pulse.begin("the accuracy check")
        reference = decoding.Uncached(decoding.workload_on_one_device(task, _REFERENCE), weights)
        judged = accuracy.judge(
            logs, pool, lengths.reply, settings.precision, _pulsing(pulse, reference.logits)
        )
    logs = dataclasses.replace(logs, replies=[])
    return Measurement(logs, judged, peak_memory_bytes, uncached_rate, described)


def timed_test(
    pulse: Pulse,
    decoder: Decoder,
    lengths: Lengths,
    settings: Settings,
    pool: Sequence[np.ndarray],
    folder: Path,
) -> Logs:
    pulse.begin("the warm-up")
    load = settings.load
    engine = Engine(decoder, lengths, settings.batch_size, load is None, pulse.beat)
    engine.warm_up()
    capacity = loadgen.samples_per_sec(engine, pool)
    if load and load.target_qps > capacity:
        console.warn(
            f"in the warm-up the model answered {capacity:.3g} queries a second, and "
            f"--target_qps is {load.target_qps:g}. Expect it to fall behind."
        )
    pulse.begin("the timed test")
    replies = accuracy.replies_to_judge(lengths.reply)
    duration_ms = math.ceil(1000 * settings.min_duration_sec)
    test = loadgen.TimedTest(engine, pool, folder, duration_ms, replies, pulse.report)
    return test.server(load) if load else test.offline(capacity)


def uncached_tokens_per_sec(
    next_token: Callable[[np.ndarray], int],
    lengths: Lengths,
    pool: Sequence[np.ndarray],
    min_duration_sec: float,
) -> float:
    """Whole replies, one at a time, with a full pass of the model for each token."""
    for length in range(lengths.shortest_prompt, lengths.longest_prompt + lengths.reply):
        next_token(np.zeros(length, np.int32))  # Every shape is warmed up, as with the cache.
    start, tokens = time.perf_counter(), 0
    for sequence in itertools.cycle(pool):
        for _ in range(lengths.reply):
            sequence = np.append(sequence, next_token(sequence))
        tokens += lengths.reply
        if time.perf_counter() - start >= min_duration_sec:
            break
    return tokens / (time.perf_counter() - start)


def _pulsing(pulse: Pulse, function: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
    def call(tokens: np.ndarray) -> Any:
        pulse.beat()
        return function(tokens)

    return call
