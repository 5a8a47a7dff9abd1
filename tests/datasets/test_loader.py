from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from timetrial.datasets.loader import TrainBatches
from timetrial.datasets.shuffle import permute
from timetrial.datasets.text.shards import TokenStream
from timetrial.datasets.text.windows import TokenWindows


def numbered(num_windows):
    """A stream whose window i, at context 1, is [i, i]."""
    return TokenStream([np.arange(num_windows).repeat(2)])


def batches_of(size, batch_size, seed):
    batches = TrainBatches(TokenWindows(numbered(size), 1), batch_size, seed)
    return lambda *arguments: batches.batch(*arguments)["inputs"][:, 0]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.integers(1, 20))
def test_windows_ignore_shard_borders(sizes, context):
    tokens = np.arange(60_000, 60_000 + sum(sizes), dtype=np.uint16)
    stream = TokenStream(np.split(tokens, np.cumsum(sizes)[:-1]))
    count = len(tokens) // (context + 1)
    windows = stream.windows(np.arange(count)[::-1], context)
    assert (stream.num_windows(context), windows.dtype) == (count, np.int32)
    assert np.array_equal(windows[::-1], tokens[: windows.size].reshape(count, context + 1))


@pytest.mark.parametrize("index", [-1, 3])
def test_a_window_outside_the_stream_is_an_error(index):
    with pytest.raises(IndexError):
        numbered(3).windows(np.array([index]), 1)


@given(st.integers(1, 10_000), st.integers(1, 700), st.integers(0, 2**64 - 1))
def test_each_epoch_visits_every_window_once(size, batch_size, seed):
    batch = batches_of(size, batch_size, seed)
    order = np.concatenate([batch(n) for n in range(2 * size // batch_size + 1)])
    first, second = order[:size], order[size : 2 * size]
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 20 or not np.array_equal(first, second)


def test_the_order_is_pinned():
    assert permute(np.arange(10), 10, seed=0, epoch=0).tolist() == [6, 9, 4, 5, 0, 7, 2, 8, 1, 3]
    assert permute(np.arange(3), 8_749_870, seed=2**64 - 1, epoch=3).tolist() == [
        1369888,
        6678499,
        7120695,
    ]
    assert batches_of(5000, 4, seed=7)(70_000).tolist() == [
        413,
        1088,
        2862,
        444,
    ]


def test_the_shuffle_is_global_and_seeds_are_unrelated():
    size, positions = 8_749_870, np.arange(20_000)
    first, second = (permute(positions, size, seed, epoch=0) for seed in (0, 1))
    counts = np.bincount(first * 20 // size)
    assert counts.min() > 880 and counts.max() < 1120  # Four standard deviations around 1000.
    for a, b in ((first, second), (first, positions), (first[1:], first[:-1])):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.03


def test_ranks_and_threads_see_the_same_batches():
    batch = batches_of(9001, 12, seed=3)
    numbers = list(range(0, 40_000, 333))
    with ThreadPoolExecutor(4) as pool:
        backwards = list(pool.map(batch, numbers[::-1]))
    for n, whole in zip(numbers, backwards[::-1], strict=True):
        shares = [batch(n, rows) for rows in np.split(np.arange(12), 3)]
        assert np.array_equal(np.concatenate(shares), whole)
