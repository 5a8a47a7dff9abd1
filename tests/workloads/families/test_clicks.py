"""Criteo's text, and a user's rows."""

import os
import threading

import click_speed
import decoded_samples
import family_samples as samples
import numpy as np
import pytest
from family_samples import write
from hypothesis import given
from hypothesis import strategies as st

from timetrial.common.errors import UsageError
from timetrial.datasets import shuffle
from timetrial.datasets.clicks import cache, parsing, rows
from timetrial.datasets.loader import TrainBatches


def converted(*files):
    return cache.converted({"train": [*map(parsing.Criteo, files)]})["train"]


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
        ("2,1,1,a,b", "clicked is '2'"),
        ("-1,1,1,a,b", "clicked is '-1'"),
        ("1,x,1,a,b", "age is 'x'"),
        ("1,1,inf,a,b", "price is 'inf'"),
        ("1,1,1,a", "the header has 5 cells and this row 4"),
        (",1,1,a,b", "Every row needs a label"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    file, train = samples.workload(tmp_path, "dlrm"), tmp_path / "own/train.csv"
    train.write_text(f"{train.read_text()}{row}\n")
    with pytest.raises(UsageError, match=f"train.csv, line 66: .*{message}"):
        samples.opened(file)


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("", "", "has no examples for the split"),
        ("label,age,price,colour,shop", "1,2,({n}.5),a,7", r"'price' has '\(0.5\)'"),
        ("label,age,price,colour,shop", "1,2,{n} kg,a,7", "'price' has '0 kg'"),
        ("0,1,2,3,4", "1,2,3,a,b", "may be a row or the columns' numbers"),
        ("member,age,bought,colour,shop", "{odd},2,{odd},a,b", "isn't clear which column"),
        ("id,label,age,price,colour,shop", "{n},1,2,3,a,b", r"list columns in `data\.ignore`"),
        ("label;age;price;colour;shop", "1;2;1.234;a;b", r"may be 1.234 or 1234.*`data\.decimal`"),
    ],
)
def test_columns_that_leave_a_doubt_are_refused(tmp_path, header, row, message):
    samples.tables(tmp_path / "own", header, lambda n: row.format(n=n, odd=n % 2))
    with pytest.raises(UsageError, match=message):
        samples.opened(samples.workload(tmp_path, "dlrm"))


def test_a_category_has_one_id_however_it_is_spelled(tmp_path):
    spellings = [("3", "caf\u00e9s"), ("3.0", "cafe\u0301s")]
    samples.tables(
        tmp_path / "own", "label,a,b,c,d", lambda n: "1,2,3,{},{}".format(*spellings[n % 2])
    )
    inputs = everything(samples.opened(samples.workload(tmp_path, "dlrm")).data.train)["inputs"]
    assert (inputs == inputs[0]).all()


def test_keys_choose_the_columns(tmp_path):
    header = "id,shop,member,bought,colour,age"
    samples.tables(tmp_path / "own", header, lambda n: f"{n},7,{n % 2},{n % 3 == 0},red,{n}")
    file = samples.workload(tmp_path, "dlrm")
    keys = 'label = "bought"\nignore = "id"\nnumbers = ["age", "member"]\n'
    file.write_text(file.read_text() + keys)
    data = samples.opened(file).data
    batch = data.train.read_fixed(range(4))
    assert batch["targets"].tolist() == [1, 0, 0, 1] and data.left_out == ("1 column: 'id'.",)
    assert np.expm1(batch["inputs"][:, :2]).round().tolist() == [[0, 0], [1, 1], [2, 0], [3, 1]]


def test_the_fingerprint_covers_every_row_however_files_divide_them(tmp_path):
    lines = [line(0, n) for n in range(9000)]
    whole = converted(write(tmp_path / "whole", "".join(lines)))
    parts = write(tmp_path / "a", "".join(lines[:77])), write(tmp_path / "b", "".join(lines[77:]))
    assert converted(*parts).fingerprint == whole.fingerprint
    lines[1] = line(1, 1)
    flipped = converted(write(tmp_path / "flipped", "".join(lines)))
    assert flipped.fingerprint != whole.fingerprint
    assert flipped.sampled_fingerprint == whole.sampled_fingerprint


def test_the_cache_outlasts_an_edit_under_a_trial_and_is_made_again_if_cut_short(tmp_path):
    file = write(tmp_path / "day_0_00", line(1, 1) * 9)
    running = converted(file)
    write(file, line(0, 2) * 5)
    edited = converted(file)
    assert everything(running)["targets"].tolist() == [1] * 9
    os.truncate(edited._uses[0].folder / parsing.ROWS, 2 * parsing.Criteo.columns.row.itemsize)
    assert everything(converted(file))["targets"].tolist() == [0] * 5


@pytest.mark.parametrize("in_processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_conversion_goes_on_where_it_stopped(tmp_path, monkeypatch, in_processes):
    monkeypatch.setenv("TIMETRIAL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_PARALLEL_FROM_BYTES", 0 if in_processes else 2**30)
    files = [write(tmp_path / f"day_0_0{n}", line(1, n) * 5) for n in range(3)]
    files[2].write_text("broken\n")
    with pytest.raises(UsageError, match="day_0_02"):
        converted(*files)
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob(f"cache/**/{parsing.ROWS}")}
    files[2].write_text(line(0, 2) * 4)
    train = converted(*files)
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
    train = converted(file)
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
    read = converted(*files).read_fixed(order)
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
