"""One timed LoadGen test of an engine.

LoadGen turns an exception in a callback into a segfault. So it runs on a thread of its own, its
callbacks only fill a queue, and the model runs on the calling thread, where it was warmed up.
"""

import concurrent.futures
import contextlib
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


class Test:
    """`logged_replies` is about how many replies, drawn at random, go to the accuracy log."""

    __test__ = False  # Not one of pytest's.

    def __init__(
        self,
        engine: Engine,
        pool: Sequence[np.ndarray],
        folder: Path,
        min_duration_sec: float,
        logged_replies: int,
        report: Callable[[str], None] = lambda status: None,
    ) -> None:
        self._engine, self._pool, self._folder = engine, pool, folder
        self._min_duration_ms = math.ceil(1000 * min_duration_sec)
        self._logged_replies, self._report = logged_replies, report

    def offline(self, expected_rate: float) -> loadgen_logs.Logs:
        """A query that ends too soon is invalid, so a larger one follows, sized by its rate."""
        duration_sec, slots = self._min_duration_ms / 1000, self._engine.slots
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
        settings.server_max_async_queries = self._engine.slots + MIN_SERVER_QUERIES + backlog
        return self._run(settings)

    def _settings(self, scenario: Any) -> Any:
        settings = lg.TestSettings()
        settings.scenario, settings.mode = scenario, lg.TestMode.PerformanceOnly
        settings.use_token_latencies = True
        settings.min_duration_ms = self._min_duration_ms
        settings.accuracy_log_sampling_target = self._logged_replies
        # Distinct, so that which replies are logged doesn't follow the prompts or the arrivals.
        settings.sample_index_rng_seed, settings.schedule_rng_seed = 1, 2
        settings.accuracy_log_rng_seed = 3
        return settings

    def _run(self, settings: Any) -> loadgen_logs.Logs:
        self._folder.mkdir(parents=True, exist_ok=True)
        log_settings = lg.LogSettings()
        log_settings.log_output.outdir = str(self._folder)
        log_settings.enable_trace = False
        system = _System(self._engine, self._pool, self._report)
        sut = lg.ConstructSUT(system.arrivals.put, lambda: None)
        qsl = lg.ConstructQSL(len(self._pool), len(self._pool), lambda _: None, lambda _: None)
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

        def test() -> None:
            try:
                # No audit file: by default one in the working folder would override the settings.
                outcome.set_result(
                    lg.StartTestWithLogSettings(sut, qsl, settings, log_settings, "")
                )
            except Exception as error:
                outcome.set_exception(error)
            system.arrivals.put(None)

        # A full collection over a framework's objects would stall replies for a tenth of a second.
        gc.freeze()
        try:
            # A daemon, since after an error in the model LoadGen waits for ever.
            threading.Thread(target=test, daemon=True).start()
            system.serve()
        finally:
            gc.unfreeze()
        outcome.result()
        lg.DestroyQSL(qsl)
        lg.DestroySUT(sut)
        return loadgen_logs.read(self._folder)


class _System:
    """LoadGen's system under test."""

    def __init__(
        self, engine: Engine, pool: Sequence[np.ndarray], report: Callable[[str], None]
    ) -> None:
        #: Lists of LoadGen's samples, and None once the test has ended.
        self.arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._engine, self._pool, self._report = engine, pool, report
        self._issued = self._answered = 0

    def serve(self) -> None:
        while self._take_arrivals():
            self._engine.advance(self)

    def _take_arrivals(self) -> bool:
        """Waits only if there is nothing else to do. Returns whether the test goes on."""
        with contextlib.suppress(queue.Empty):
            while (samples := self.arrivals.get(block=self._engine.is_idle)) is not None:
                self._engine.waiting.extend(Request(s.id, self._pool[s.index]) for s in samples)
                self._issued += len(samples)
                self._report_count()
            return False
        return True

    def started(self, ids: list[int], first_tokens_B: np.ndarray) -> None:
        _send(lg.FirstTokenComplete, ids, first_tokens_B[:, None])

    def finished(self, ids: list[int], replies_BR: np.ndarray) -> None:
        self._answered += _send(lg.QuerySamplesComplete, ids, replies_BR)
        self._report_count()

    def _report_count(self) -> None:
        left = self._issued - self._answered
        self._report(f"the timed test, with {left:,} of {self._issued:,} samples unanswered")


def _send(complete: Callable[[list[Any]], None], ids: list[int], tokens: np.ndarray) -> int:
    """LoadGen reads each row through a bare pointer, and has its copy when the call returns."""
    rows = np.ascontiguousarray(tokens, loadgen_logs.TOKEN_DTYPE)
    responses = [
        lg.QuerySampleResponse(id_, row.ctypes.data, row.nbytes, len(row))
        for id_, row in zip(ids, rows, strict=True)
    ]
    complete(responses)
    return len(responses)
