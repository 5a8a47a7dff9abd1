"""Stand-ins for a served model, and work for the supervisor's child, which imports this by name."""

import os
import signal
import time

import numpy as np

from timetrial.benchmarks.infer import loadgen, measurement
from timetrial.benchmarks.infer.engine import Lengths
from timetrial.benchmarks.infer.settings import Load, Settings

LENGTHS = Lengths.of(8)
POOL = [np.arange(n, n + 1 + n % 4, dtype=np.int32) for n in range(20)]
VOCAB_SIZE = 32
#: Limits that no machine is slow enough to miss.
EASY_LOAD = Load(target_qps=5000, ttft_limit_ms=600_000, tpot_limit_ms=600_000)


class Counter:
    """Counts on from a prompt's last token, and notes the shapes that it is called in."""

    def __init__(self, step_sec=0.0):
        self.step_sec, self.shapes = step_sec, set()

    def prefill(self, slots, tokens, lengths):
        self.shapes.add(tokens.shape)
        return tokens[np.arange(len(slots)), lengths - 1] + 1

    def step(self, tokens, positions):
        self.shapes.add(tokens.shape)
        time.sleep(self.step_sec)
        return tokens + 1


def counter_logits(tokens):
    return np.eye(VOCAB_SIZE, dtype=np.float32)[tokens + 1]


def settings(scenario, load=None):
    return Settings(scenario, "stand-in", "fp32", 64, min_duration_sec=0.05, load=load)


def serve(pulse, folder, fault):
    """A real Server test, in which `fault` strikes at the first replies."""
    send = loadgen._send

    def faulty(complete, ids, tokens):
        if tokens.shape[1] == 1:
            return send(complete, ids, tokens)
        loadgen._send = send
        if fault == "error":
            raise RuntimeError("the device fell off the bus\nand a second line")
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        return send(complete, ids[1:], tokens[1:])

    loadgen._send = faulty
    load = settings("server", EASY_LOAD)
    return measurement.timed_test(pulse, Counter(), LENGTHS, load, POOL, folder)
