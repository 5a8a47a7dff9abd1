import concurrent.futures
import contextlib
import threading
import time

import numpy as np
import pytest

from timetrial.runners.plugins.input_queue import MAX_QUEUED_BYTES, InputQueue


@pytest.mark.parametrize(("size", "most_ahead"), [(8, 33), (MAX_QUEUED_BYTES // 4, 5), (2**32, 3)])
@pytest.mark.parametrize("overlaps", [False, True])
def test_what_is_read_ahead_is_bounded_by_its_bytes(size, most_ahead, overlaps):
    read = []

    def batch(number):
        read.append(number)
        return {"inputs": np.broadcast_to(np.uint8(number), size)}

    with contextlib.closing(InputQueue(batch, lambda batch: batch, overlaps=overlaps)) as queue:
        for number in range(40):
            assert next(queue)["inputs"][0] == number
            concurrent.futures.wait(queue._reading)
            assert 1 <= max(read) - number <= most_ahead
    assert sorted(read) == list(range(len(read)))


def test_data_that_draws_from_the_global_generators_is_read_by_the_drawer():
    def batch(number):
        return {"inputs": np.array([number, threading.get_ident()])}

    with contextlib.closing(InputQueue(batch, lambda batch: batch, reads_ahead=False)) as queue:
        queue.seek(5)
        drawn = [next(queue)["inputs"].tolist() for _ in range(3)]
    assert drawn == [[number, threading.get_ident()] for number in (5, 6, 7)]


def test_overlapping_reads_run_two_at_once_and_come_in_order():
    both = threading.Barrier(2, timeout=60)

    def batch(number):
        if number in (1, 2):
            both.wait()
        return {"inputs": np.array([number])}

    with contextlib.closing(InputQueue(batch, lambda batch: batch, overlaps=True)) as queue:
        assert [next(queue)["inputs"][0] for _ in range(50)] == list(range(50))
        queue.seek(7)
        assert [next(queue)["inputs"][0] for _ in range(50)] == list(range(7, 57))


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_late_batch_is_a_stall_only_while_the_device_is_idle(is_busy):
    asked = threading.Event()

    def batch(number):
        if number == 1:
            asked.wait(60)
            time.sleep(0.2)
        return {"inputs": np.array([number])}

    queue = InputQueue(batch, lambda batch: batch, is_device_busy=lambda: asked.set() or is_busy)
    with contextlib.closing(queue):
        next(queue)
    assert queue.wait_sec >= 0.2
    assert (queue.take_stall_sec() == 0) == is_busy and queue.take_stall_sec() == 0


def test_a_batch_is_sent_a_draw_before_it_is_received():
    sent = []
    queue = InputQueue(
        lambda number: {"inputs": np.array([number])},
        lambda batch: sent.append(batch) or len(sent) - 1,
        receive=lambda place: (sent[place]["inputs"][0], len(sent)),
    )
    with contextlib.closing(queue):
        assert [next(queue) for _ in range(3)] == [(0, 1), (1, 2), (2, 3)]
