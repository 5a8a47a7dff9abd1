import math

import pytest
import synthetic_runs as runs
from synthetic_runs import HEADER, TARGET, load, log_text, only_result, warnings_of, write_bare_log

from timetrial.common.errors import UsageError
from timetrial.scoring import files

CLEAN = log_text([(1.5, 200.0), (10.25, 22.375), (20.5, 9.875)])
LINES = CLEAN.splitlines()


def result_of(root, content):
    write_bare_log(root, content)
    return only_result(load(root, TARGET))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n") + ",,,,\n",
        CLEAN.upper(),
        CLEAN.replace("global_step", "Global Step"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.rstrip(),
        "".join('"' + line.replace(",", '","') + '"\n' for line in LINES),
        "".join(",".join(reversed(line.split(","))) + "\n" for line in LINES),
        CLEAN.replace("20.5,", "2.05E+01,"),
    ],
)
def test_a_resaved_log_gives_the_same_result(tmp_path, content):
    result = result_of(tmp_path, content)
    assert runs.brackets(result) == [(10.25, 20.5)]
    assert (result.trials[-1].hit.step, result.trials[-1].hit.tokens) == (205, 20500)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), "not separated by commas"),
        (CLEAN.replace(",", "\t"), "not separated by commas"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("My run\n" + CLEAN, "no column 'score'"),
        (CLEAN.replace("/ppl", "/wer"), "no column 'validation/ppl'"),
        (CLEAN.replace("tokens", "Score"), "'score' twice"),
        (CLEAN.replace("10.25,", '"10,25",'), "line 3: 'score' is '10,25'"),
        (CLEAN.replace("10.25,", "10,25,"), "line 3 has 6 values"),
        (CLEAN.replace("10.25,", ""), "line 3 has 4 values"),
        (CLEAN.replace("10.25,", ","), "line 3: 'score' is ''"),
        (CLEAN.replace("10.25,", '"10.25,'), "not comma-separated"),
        (HEADER + "\n".join(reversed(LINES[1:])) + "\n", "line 3: 'score' goes back"),
    ],
)
def test_an_ambiguous_log_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause) as error:
        result_of(tmp_path, content)
    assert "eval_measurements.csv" in str(error.value)


@pytest.mark.parametrize("value", ["nan", "", "inf", "-inf"])
def test_a_value_that_is_not_finite_never_meets_the_target(tmp_path, value):
    assert result_of(tmp_path, CLEAN.replace("22.375", value)).time_sec == 20.5


@pytest.mark.parametrize("content", ["", HEADER, HEADER[:9]])
def test_an_empty_log_is_an_unfinished_miss(tmp_path, content):
    result = result_of(tmp_path, content)
    assert (result.time_sec, result.misses) == (math.inf, {"unfinished": 1})


def test_an_emptied_column_is_a_miss_with_a_warning(tmp_path):
    write_bare_log(tmp_path, HEADER + "1,1.5,100,5.3,\n")
    board = load(tmp_path, TARGET)
    assert only_result(board).time_sec == math.inf
    assert "no number under validation/ppl" in warnings_of(board)


def test_a_row_cut_at_any_byte_is_never_a_hit(tmp_path):
    whole = log_text([(1.5, 200.0), (10.25, 22.375)])
    for end in range(whole.rindex("\n", 0, -1) + 2, len(whole) - 1):
        write_bare_log(tmp_path / str(end), whole[:end])
        board = load(tmp_path / str(end), TARGET)
        assert runs.brackets(only_result(board)) == [(1.5, math.inf)]
        assert "line 3 of" in warnings_of(board)


def test_a_hit_before_a_cut_row_stands(tmp_path):
    assert result_of(tmp_path, CLEAN + "300,30.").time_sec == 20.5


def test_the_size_limit_is_stated(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_MIB", 1)
    with pytest.raises(UsageError, match="limit of 1 MiB"):
        result_of(tmp_path, CLEAN + "\n" * 2**20)
