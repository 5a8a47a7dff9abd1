import json
import math

import numpy as np
import pytest
from scipy import stats

from timetrial.benchmarks import result_files
from timetrial.benchmarks.compare.command import Ratio, speed_ratio, verdict
from timetrial.common.storage import Folder
from timetrial.runners import dispatch

STEADY = [1.0, 1.01, 0.99, 1.0]


def draws(seed, ratio, sizes=(5, 5), spreads=(0.03, 0.03), count=400):
    random = np.random.RandomState(seed)
    for _ in range(count):
        a, b = (random.lognormal(0, spread, n) for spread, n in zip(spreads, sizes, strict=True))
        yield a, ratio * b


def test_the_intervals_are_scipys():
    a, b = next(draws(0, 0.9, spreads=(0.02, 0.2)))
    logs = np.log(b), np.log(a)
    for paired, test in (
        (False, stats.ttest_ind(*logs, equal_var=False)),
        (True, stats.ttest_rel(*logs)),
    ):
        ratio = speed_ratio(a, b, 0.9, paired)
        assert [ratio.low, ratio.high] == pytest.approx(np.exp(test.confidence_interval(0.9)))


@pytest.mark.parametrize(("sizes", "spreads"), [((3, 3), (0.1, 0.1)), ((4, 10), (0.3, 0.02))])
def test_the_interval_covers_the_true_ratio_as_often_as_it_says(sizes, spreads):
    ratios = (speed_ratio(a, b, 0.95) for a, b in draws(1, 0.8, sizes, spreads))
    assert 0.92 < np.mean([ratio.low <= 0.8 <= ratio.high for ratio in ratios]) < 0.99


@pytest.mark.parametrize(
    ("ratio", "spread", "expected"),
    [
        (0.85, 0.03, "slower"),
        (1.2, 0.03, "faster"),
        (1, 0.005, "the same"),
        (1, 0.3, "inconclusive"),
    ],
)
def test_the_usual_verdict_on_synthetic_samples(ratio, spread, expected):
    samples = draws(2, ratio, spreads=(spread, spread))
    verdicts = [verdict(speed_ratio(a, b, 0.95), 0.03) for a, b in samples]
    assert verdicts.count(expected) > 0.93 * len(verdicts)


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        (Ratio(0.99, 0.985, 0.995), "the same"),
        (Ratio(0.98, 0.96, 0.999), "inconclusive"),
        (Ratio(0.9, 0.7, 1.01), "inconclusive"),
        (Ratio(0.5, 0, math.inf), "inconclusive"),
    ],
)
def test_slower_needs_a_loss_that_is_both_clear_and_large(ratio, expected):
    assert verdict(ratio, 0.03) == expected


def write(folder, speeds, call=None, status="ok", flops=1e9, changes=(), **dimensions):
    provenance = {
        "workload": {"model": {"width": 16}},
        "data": {"fingerprint": "synthetic"},
        "precision": {"realisation": "bf16", "attention_kernel": "xla", "environment": {}},
        "devices": {"platform": "cpu", "kind": "Some CPU", "count": 1},
        "execution": {"remat": False},
        "submission": {"sha256": "ab" * 32},
        "packages": {"jax": "0.10.2"},
        "git": {"commit": None, "dirty": None},
    }
    row = {"framework": "jax", "precision": "bf16", "contender": "ours"}
    size = {"workload": "w", "layers": 1, "batch_size": 8, "devices": 1, "data": "synthetic"}
    collective = {"kind": "all-reduce", "dtype": "f32", "count": int(flops / 1e9), "bytes": 4}
    record = result_files.make(
        "bench",
        dimensions=row | size | dimensions,
        metrics={},
        provenance=provenance | dict(changes),
        status=status,
        reason=None,
        call=call or folder.name,
        samples=[{"round": n, "step_sec": 1 / speed} for n, speed in enumerate(speeds)],
        fingerprint={"flops": flops, "bytes_accessed": 5e6, "collectives": [collective]},
    )
    return result_files.write(Folder.at(folder), str(len(Folder.at(folder).names())), record)


@pytest.fixture
def compare(tmp_path, capsys):
    def run(*flags, a="a", b="b"):
        status = dispatch.main(["compare", str(tmp_path / a), str(tmp_path / b), *flags])
        return status, "".join(capsys.readouterr())

    return run


def test_a_slowdown_exits_1_and_names_what_changed(tmp_path, compare):
    write(tmp_path / "a", STEADY)
    changes = {"packages": {"jax": "0.11.0\x1b[2J"}, "execution": {"remat": True}}
    write(tmp_path / "b" / "night" / "case", np.multiply(STEADY, 0.8), flops=4e9, changes=changes)
    status, text = compare()
    assert status == 1
    for part in (
        *("0.800", "slower", r"package jax: 0.10.2 -> 0.11.0\x1b", "flag remat: False -> True"),
        *("flops: 1,000,000,000 -> 4,000,000,000 (+300.00%)", "all-reduce in f32, count: 1 -> 4"),
        "didn't take turns",
    ):
        assert part in text
    assert compare(a="b", b="a")[0] == 0
    assert compare("--tolerance=0.5")[0] == 0


def test_rounds_of_one_call_are_paired_so_drift_cancels(tmp_path, compare):
    drifting = np.array([1.0, 2.0, 0.5, 1.5])
    write(tmp_path / "a", drifting, call="one")
    write(tmp_path / "b", 0.9 * drifting * STEADY, call="one")
    write(tmp_path / "c", 0.9 * drifting * STEADY, call="another")
    assert compare()[0] == 1
    status, text = compare(b="c")
    assert (status, "inconclusive" in text) == (0, True)


def test_calls_are_pooled_and_a_copied_record_counts_once(tmp_path, compare):
    write(tmp_path / "a", [1.0])
    for call in ("monday", "tuesday", "tuesday"):
        write(tmp_path / "b", [0.5, 0.5], call)
    status, text = compare(a="a/0.record.json")
    assert status == 0
    assert all(part in text for part in ("1 + 4", "inconclusive", "raise bench's --repeats"))
    write(tmp_path / "b", [0.5], "friday", changes={"packages": {"jax": "0.11.0"}})
    status, text = compare()
    assert (status, "B holds unlike records" in text) == (2, True)


def test_more_rows_widen_each_interval(tmp_path, compare):
    def add(precision):
        write(tmp_path / "a", [1.0, 1.04, 0.96], precision=precision)
        write(tmp_path / "b", [0.9, 0.93, 0.87], precision=precision)

    add("bf16")
    assert compare()[0] == 1
    add("tf32"), add("fp32")
    assert compare()[0] == 0


def test_a_row_that_stopped_working_exits_1_and_a_missing_one_does_not(tmp_path, compare):
    write(tmp_path / "a", STEADY), write(tmp_path / "a", STEADY, precision="fp32")
    write(tmp_path / "b", STEADY)
    status, text = compare()
    assert (status, "not measured in B" in text) == (0, True)
    write(tmp_path / "b", [], status="out_of_memory", precision="fp32")
    status, text = compare()
    assert (status, "failed in B" in text) == (1, True)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            {"changes": {"devices": {"platform": "cpu", "kind": "New", "count": 1}}},
            "Some CPU -> New",
        ),
        ({"changes": {"workload": {"model": {"width": 32}}}}, "model width: 16 -> 32"),
        (
            {"changes": {"workload": {"model": {"width": 16}, "file": {"sha256": "f" * 64}}}},
            "workload file: none -> ffff",
        ),
        ({"batch_size": 16}, "batch_size: 8 -> 16"),
        ({"precision": "fp32"}, "no row was measured in both"),
        ({"changes": {"packages": None, "git": 3}}, "is damaged"),
    ],
)
def test_unlike_records_are_refused(tmp_path, compare, other, message):
    write(tmp_path / "a", STEADY), write(tmp_path / "b", STEADY, **other)
    status, text = compare()
    assert (status, message in text, text.count("\n")) == (2, True, 1)


def test_threads_must_match_only_where_both_sides_record_them(tmp_path, compare):
    write(tmp_path / "a", STEADY)
    for side, threads in (("b", 2), ("c", 4)):
        devices = {"platform": "cpu", "kind": "Some CPU", "count": 1, "threads": threads}
        write(tmp_path / side, STEADY, changes={"devices": devices})
    status, text = compare()
    assert (status, "recorded threads: none -> 2" in text) == (0, True)
    status, text = compare(a="b", b="c")
    assert (status, "hardware threads: 2 -> 4" in text) == (2, True)


def test_what_only_one_release_records_is_no_change(tmp_path, compare):
    write(tmp_path / "a", STEADY)
    data = {"fingerprint": "whole", "sampled_fingerprint": "synthetic"}
    for side, model, version in (("b", "narrow", "1"), ("c", "narrow", "2"), ("d", "wide", "1")):
        changes = {"data": data, "model_structure": model, "workload_packages": {"timm": version}}
        write(tmp_path / side, STEADY, changes=changes)
    assert "no version, flag or variable" in compare()[1]
    assert "library timm: 1 -> 2" in compare(a="b", b="c")[1]
    assert (
        "not alike, in jax bf16 ours: model structure: narrow -> wide" in compare(a="b", b="d")[1]
    )


def test_what_is_no_set_of_records_is_refused(tmp_path, compare):
    write(tmp_path / "a", STEADY)
    assert "neither a folder nor" in compare()[1]
    (tmp_path / "b").mkdir()
    assert "holds no record" in compare()[1]
    (tmp_path / "b" / "x.record.json").write_text(
        json.dumps({"format_version": 1, "kind": "bench"})
    )
    assert "is damaged" in compare()[1]
    assert "such as 0.03" in compare("--tolerance=3")[1]
