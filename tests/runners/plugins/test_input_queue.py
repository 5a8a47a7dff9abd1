import contextlib
import threading

import numpy as np
import pytest

from timetrial.runners.plugins.input_queue import MAX_QUEUED_BYTES, InputQueue


@pytest.mark.parametrize(("size", "most_ahead"), [(8, 33), (MAX_QUEUED_BYTES // 4, 5), (2**32, 3)])
def test_what_is_read_ahead_is_bounded_by_its_bytes(size, most_ahead):
    read = []

    def batch(number):
        read.append(number)
        return {"inputs": np.broadcast_to(np.uint8(number), size)}

    with contextlib.closing(InputQueue(batch, lambda batch: batch)) as queue:
        for number in range(40):
            assert next(queue)["inputs"][0] == number
            queue._reading.result()
            assert 1 <= max(read) - number <= most_ahead
    assert read == list(range(len(read)))


def test_data_that_draws_from_the_global_generators_is_read_by_the_drawer():
    def batch(number):
        return {"inputs": np.array([number, threading.get_ident()])}

    with contextlib.closing(InputQueue(batch, lambda batch: batch, reads_ahead=False)) as queue:
        queue.seek(5)
        drawn = [next(queue)["inputs"].tolist() for _ in range(3)]
    assert drawn == [[number, threading.get_ident()] for number in (5, 6, 7)]
