"""One timed LoadGen test of an engine.

LoadGen turns an exception in a callback into a segfault. So it runs on a thread of its own, its
callbacks only fill a queue, and the model runs on the calling thread, where it was warmed up.
"""

import concurrent.futures
import dataclasses
import gc
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mlperf_loadgen as lg
import numpy as np

from timetrial.benchmarks.infer import loadgen_logs
from timetrial.benchmarks.infer.engine import Engine, Request
from timetrial.benchmarks.infer.settings import Load

#: The fewest queries with which LoadGen can pass a 99th percentile.
MIN_SERVER_QUERIES = 459
# LoadGen makes an Offline query 1.1 times what it is told to expect.
_LOADGEN_SLACK = 1.1
# How far past the minimum duration each attempt aims.
_OFFLINE_MARGINS = (1.2, 1.5, 3.0, 10.0)
_RATE_PROBE_SEC = 0.5


def samples_per_sec(engine: Engine, pool: Sequence[np.ndarray]) -> float:
    """The engine's rate on full batches."""
    batch = [pool[n % len(pool)] for n in range(engine.slots)]
    start, samples = time.perf_counter(), 0
    while not samples or time.perf_counter() - start < _RATE_PROBE_SEC:
        samples += len(engine.generate(batch))
    return samples / (time.perf_counter() - start)


@dataclasses.dataclass(frozen=True)
class TimedTest:
    engine: Engine
    pool: Sequence[np.ndarray]
    folder: Path
    min_duration_ms: int
    #: About how many replies, drawn at random, go to the accuracy log.
    logged_replies: int
    report: Callable[[str], None]

    def offline(self, expected_rate: float) -> loadgen_logs.Logs:
        """A query that ends too soon is invalid, so a larger one follows, sized by its rate."""
        duration_sec, slots = self.min_duration_ms / 1000, self.engine.slots
        for margin in _OFFLINE_MARGINS:
            settings = self._settings(lg.TestScenario.Offline)
            # Whole batches, since a last one that is nearly empty would lower a short run's rate.
            samples = slots * math.ceil(margin * expected_rate * duration_sec / slots)
            settings.min_query_count = samples
            settings.offline_expected_qps = samples / duration_sec / _LOADGEN_SLACK
            logs = self._run(settings)
            if logs.errors or not logs.ended_too_soon:
                break
            expected_rate = logs.metrics["samples_per_sec"] or expected_rate
        return logs

    def server(self, load: Load) -> loadgen_logs.Logs:
        settings = self._settings(lg.TestScenario.Server)
        settings.min_query_count = MIN_SERVER_QUERIES
        settings.server_target_qps = load.target_qps
        settings.ttft_latency = round(load.ttft_limit_ms * 1e6)
        settings.tpot_latency = round(load.tpot_limit_ms * 1e6)
        # With a backlog like this the test has failed, and working through more could take hours.
        backlog = math.ceil(4 * load.target_qps * load.ttft_limit_ms / 1000)
        settings.server_max_async_queries = self.engine.slots + MIN_SERVER_QUERIES + backlog
        return self._run(settings)

    def _settings(self, scenario: lg.TestScenario) -> lg.TestSettings:
        settings = lg.TestSettings()
        settings.scenario, settings.mode = scenario, lg.TestMode.PerformanceOnly
        settings.use_token_latencies = True
        settings.min_duration_ms = self.min_duration_ms
        settings.accuracy_log_sampling_target = self.logged_replies
        # Distinct, so that which replies are logged doesn't follow the prompts or the arrivals.
        settings.sample_index_rng_seed, settings.schedule_rng_seed = 1, 2
        settings.accuracy_log_rng_seed = 3
        return settings

    def _run(self, settings: lg.TestSettings) -> loadgen_logs.Logs:
        self.folder.mkdir(parents=True, exist_ok=True)
        log_settings = lg.LogSettings()
        log_settings.log_output.outdir = str(self.folder)
        log_settings.enable_trace = False
        arrivals: queue.SimpleQueue[list[lg.QuerySample] | None] = queue.SimpleQueue()
        sut = lg.ConstructSUT(arrivals.put, lambda: None)
        qsl = lg.ConstructQSL(len(self.pool), len(self.pool), lambda _: None, lambda _: None)
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

        def test() -> None:
            try:
                # No audit file: by default one in the working folder would override the settings.
                outcome.set_result(
                    lg.StartTestWithLogSettings(sut, qsl, settings, log_settings, "")
                )
            except Exception as error:
                outcome.set_exception(error)
            arrivals.put(None)

        # A full collection over a framework's objects would stall replies for a tenth of a second.
        gc.freeze()
        try:
            # A daemon, since after an error in the model LoadGen waits for ever.
            threading.Thread(target=test, daemon=True).start()
            self._serve(arrivals)
        finally:
            gc.unfreeze()
        outcome.result()
        lg.DestroyQSL(qsl)
        lg.DestroySUT(sut)
        return loadgen_logs.read(self.folder)

    def _serve(self, arrivals: "queue.SimpleQueue[list[lg.QuerySample] | None]") -> None:
        """Answers LoadGen's samples until None arrives. It waits only while the engine is idle."""
        issued = answered = 0
        while True:
            if arrivals.empty() and not self.engine.is_idle:
                ids, replies_BR = self.engine.advance(_send_first_tokens)
                if not ids:
                    continue
                answered += _send(lg.QuerySamplesComplete, ids, replies_BR)
            elif (samples := arrivals.get()) is not None:
                self.engine.waiting.extend(Request(s.id, self.pool[s.index]) for s in samples)
                issued += len(samples)
            else:
                return
            left = issued - answered
            self.report(f"the timed test, with {left:,} of {issued:,} samples unanswered")


def _send_first_tokens(ids: list[int], first_tokens_B: np.ndarray) -> None:
    _send(lg.FirstTokenComplete, ids, first_tokens_B[:, None])


def _send(complete: Callable[[list[Any]], None], ids: list[int], tokens: np.ndarray) -> int:
    """LoadGen reads each row through a bare pointer, and has its copy when the call returns."""
    rows = np.ascontiguousarray(tokens, loadgen_logs.TOKEN_DTYPE)
    responses = [
        lg.QuerySampleResponse(id_, row.ctypes.data, row.nbytes, len(row))
        for id_, row in zip(ids, rows, strict=True)
    ]
    complete(responses)
    return len(responses)
