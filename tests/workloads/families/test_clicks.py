"""Criteo's text, and a user's rows."""

import os
import threading

import decoded_samples
import family_samples as samples
import numpy as np
import pytest
from family_samples import write
from hypothesis import given
from hypothesis import strategies as st

from timetrial.benchmarks import click_speed
from timetrial.common.errors import UsageError
from timetrial.datasets import shuffle
from timetrial.datasets.clicks import parsing, rows
from timetrial.datasets.loader import TrainBatches

CRITEO = parsing.Columns(13, 26, is_criteo=True)


def line(label, first_number, first_category="00000001"):
    return (
        "\t".join(
            [
                str(label),
                str(first_number),
                "",
                "-1",
                *["3"] * 10,
                first_category,
                *["", "-1"] * 12,
                "ab",
            ]
        )
        + "\n"
    )


def everything(examples):
    return examples.read_fixed(range(len(examples)))


def test_criteo_is_split_and_hashed_as_algoperf_does(tmp_path):
    for number, name in enumerate(("day_2_00", "day_10_00", "day_23_18", "day_23_19")):
        write(
            tmp_path / "criteo1tb" / name,
            line(number % 2, number) + line(1, -5, "") + line(0, 0, "00000000"),
        )
    model = {"dense_features": 13, "categorical_features": 26}
    data = samples.opened(samples.workload(tmp_path, "dlrm", model, data=None), tmp_path).data
    splits = [everything(each) for each in (data.train, data.test, data.validation)]
    assert [np.expm1(s["inputs"][::3, 0]).round().tolist() for s in splits] == [[0, 1], [2], [3]]
    inputs = splits[0]["inputs"]
    assert splits[0]["targets"].tolist() == [0, 1, 0, 1, 1, 0]
    assert inputs[1, :4].tolist() == [0, 0, 0, np.float32(np.log(4))]
    assert inputs[0, 13] == 39_793_524  # FarmHash gives 39,793,523.
    assert inputs[1, 13] == inputs[2, 13]
    assert (inputs[:, 13:] < parsing.CRITEO_RANGES).all()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n\n") + "  \n",
        lambda text: "\ufeff" + text.partition("\n")[2].rstrip(),
        lambda text: text.replace(",red,", ',"red",').replace(",blue,", ", blue ,"),
    ],
    ids=["BOM and CRLF", "blank lines", "no header", "quotes and spaces"],
)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, save):
    file = samples.workload(tmp_path, "dlrm")
    clean, train = everything(samples.opened(file).data.train), tmp_path / "own/train.csv"
    write(train.with_name("Train.CSV"), save(train.read_text()))
    train.unlink()
    np.testing.assert_equal(everything(samples.opened(file).data.train), clean)
    assert clean["inputs"][8, 1] == np.float32(-np.log(2))
    assert len(set(clean["inputs"][:, 2])) == 6 and clean["inputs"].max() < 2**24


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,1,1,a,b", "the label 2"),
        ("1,x,1,a,b", "'x'"),
        ("1,1,1,a", "Expected 5 columns"),
        (",1,1,a,b", "label nan"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    file, train = samples.workload(tmp_path, "dlrm"), tmp_path / "own/train.csv"
    train.write_text(f"{train.read_text()}{row}\n")
    with pytest.raises(UsageError, match=f"train.csv: .*{message}"):
        samples.opened(file)


@pytest.mark.parametrize("in_processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_conversion_goes_on_where_it_stopped(tmp_path, monkeypatch, in_processes):
    monkeypatch.setenv("TIMETRIAL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(rows, "_PARALLEL_FROM_BYTES", 0 if in_processes else 2**30)
    files = [write(tmp_path / f"day_0_0{n}", line(1, n) * 5) for n in range(3)]
    files[2].write_text("broken\n")
    with pytest.raises(UsageError, match="day_0_02"):
        rows.converted({"train": files}, CRITEO)
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*/*")}
    files[2].write_text(line(0, 2) * 4)
    train = rows.converted({"train": files}, CRITEO)["train"]
    assert len(done) == 2 and all(path.stat().st_mtime_ns == at for path, at in done.items())
    assert np.expm1(train.read_fixed([13, 0, 5, 4])["inputs"][:, 0]).round().tolist() == [
        2,
        0,
        1,
        0,
    ]


def test_a_large_log_is_shuffled_in_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MOST_SHUFFLED_SINGLY", 1000)
    file = write(tmp_path / "day_0_00", "".join(line(0, n) for n in range(2100)))
    train = rows.converted({"train": [file]}, CRITEO)["train"]
    order = np.expm1(TrainBatches(train, 2100, seed=1).batch(0)["inputs"][:, 0]).round()
    assert sorted(order) == list(range(2100)) != order.tolist()
    assert (np.diff(order[:2048].reshape(8, 256)) == 1).all()


def test_a_large_file_is_mapped_a_piece_at_a_time(tmp_path, monkeypatch):
    mapped, memmap = [], np.memmap
    monkeypatch.setattr(rows, "_MOST_MAPPED_ROWS", 64)
    monkeypatch.setattr(np, "memmap", lambda *args: mapped.append(memmap(*args)) or mapped[-1])
    parts = {"day_0_00": range(150), "day_0_01": range(150, 278)}
    files = [write(tmp_path / name, "".join(line(0, n) for n in parts[name])) for name in parts]
    order = np.random.RandomState(0).permutation(278)
    read = rows.converted({"train": files}, CRITEO)["train"].read_fixed(order)
    assert np.expm1(read["inputs"][:, 0]).round().tolist() == order.tolist()
    assert [len(piece) for piece in mapped] == [64, 64, 22, 64, 64]


@pytest.mark.parametrize(
    "indices",
    [range(10_301), [999, 1000, 1001, 5, 5, 6, 1299, 1300, 10_300], range(4000, 900, -1)],
)
def test_runs_are_read_across_files_and_pieces(tmp_path, monkeypatch, indices):
    monkeypatch.setattr(rows, "_MOST_MAPPED_ROWS", 700)
    read = decoded_samples.clicks(tmp_path).read_fixed(indices)
    assert read["inputs"][:, 0].tolist() == read["inputs"][:, 3].tolist() == list(indices)


def test_a_batch_of_runs_asks_for_its_own_bytes_from_several_threads(tmp_path, monkeypatch):
    counts, both, preadv = [], threading.Barrier(2, timeout=60), os.preadv

    def counted(*arguments):
        both.wait()
        counts.append(preadv(*arguments))
        return counts[-1]

    train = decoded_samples.clicks(tmp_path, sizes=[2560] * 4)
    monkeypatch.setattr(os, "preadv", counted)
    train.read_fixed(np.add.outer(np.arange(8) * 1280, np.arange(256)).ravel())
    assert counts == [256 * decoded_samples.CLICK_ROW.itemsize] * 8


def test_a_cold_batch_reads_little_more_than_itself_from_the_disk(tmp_path):
    try:
        ratio = next(click_speed.measure_reading(tmp_path, [5_000_000] * 3, batch_size=1024))
    except UsageError as error:
        pytest.skip(str(error))
    assert 1 <= ratio.value < 1.2


def test_a_file_that_was_cut_short_is_named(tmp_path):
    train = decoded_samples.clicks(tmp_path)
    os.truncate(tmp_path / "1", 100)
    with pytest.raises(UsageError, match="/1 has been cut short"):
        train.read_fixed(range(990, 1010))


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 99))
def test_runs_visit_each_row_once(size, run, seed):
    assert sorted(shuffle.permute_runs(np.arange(size), size, run, seed, 0)) == list(range(size))
