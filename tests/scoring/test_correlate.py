"""`timetrial correlate`, on synthetic logs whose rankings are known."""

import csv
import math
import os
from pathlib import Path

import numpy as np
import pytest
import synthetic_runs as runs

from timetrial.runners import dispatch
from timetrial.scoring import outputs, proxies
from timetrial.scoring.verdicts import correlation
from timetrial.workloads import families

#: Best first. The longer name must not be taken for the shorter.
NAMES = ("lion", "nadamw", "nadamw_resnet", "=muon", "soap")


def write_real(root, name, *studies, workload="finewebedu_lm"):
    """A study is its seconds to the target, or the perplexities of a run that missed."""
    for number, study in enumerate(studies):
        evals = [*enumerate(study, 1)] if isinstance(study, list) else [(1, 99), (study, 20)]
        runs.write_bare_log(root / "logs" / name, runs.log_text(evals), number, workload)


def write_small(root, name, *steps, workload="sotu_lm", **changes):
    """Evals are 100 steps apart, so only the interpolation tells most entries apart."""
    for study, each in enumerate(steps):
        evals = runs.learning_curve(each, 400, every=100)
        changes = {"rules__budget_steps": 400, "framework": "pytorch"} | changes
        runs.write_trial(root / "runs" / name, evals, study, workload=workload, **changes)


@pytest.fixture
def root(tmp_path):
    for place, name in enumerate(NAMES):
        write_real(tmp_path, name, 10 + place)
    return tmp_path


def run(root, *flags):
    folders = {"submission_directory": "runs", "reference_directory": "logs", "output_dir": "out"}
    return dispatch.main(["correlate", *(f"--{k}={root / v}" for k, v in folders.items()), *flags])


def correlate(root, *flags, file="correlations.csv"):
    assert run(root, *flags) == 0
    with open(root / "out" / file, newline="") as opened:
        return list(csv.DictReader(opened))


def test_entries_match_by_the_names_that_run_gives(root, capsys):
    folders = ("lion", "a/nadamw_fp32", "nadamw_resnet_reference", "=muon_bf16_state_8bit")
    for folder, steps in zip(folders, (210, 230, 220, 240), strict=True):
        write_small(root, folder, steps)
    write_small(root, "nadamw_mine_fp32", 200)
    write_small(root, "soap_fp32", 900, status="interrupted")
    write_real(root, "shampoo", 5)
    (row,) = correlate(root, "--show_rankings")
    assert (row["stands_for"], row["entries"]) == ("finewebedu_lm", "4")
    assert float(row["correlation"]) == pytest.approx(0.8)
    out, err = capsys.readouterr()
    assert "nadamw_resnet 3 12.0 seconds 2 " in " ".join(out.split())
    assert err.splitlines() == [
        "warning: left out, as not in the reference: nadamw_mine.",
        "warning: left out, as not in the runs: shampoo.",
        "warning: left out, as no complete study in the runs (interrupted): soap.",
    ]
    assert ",'=muon," in (root / "out/rankings.csv").read_text()


def test_misses_rank_by_their_best_metric_and_divergence_comes_last(tmp_path):
    real = [(90, 80, [23]), ([30, 25, 90], 5, [26]), ([27], 5), ([23, math.nan],)]
    for place, (name, studies) in enumerate(zip(NAMES, real, strict=False)):
        write_real(tmp_path, name, *studies)
        status = "diverged" if place == 0 else None
        write_small(tmp_path, name, 200 + place, rules__target=None, status=status)
    rows = correlate(tmp_path, file="rankings.csv")
    assert [(r["real_outcome"], r["real_value"], r["small_rank"]) for r in rows] == [
        ("reached", "90.0", "4.0"),
        ("missed", "25.0", "1.0"),
        ("missed", "27.0", "2.0"),
        ("diverged", "", "3.0"),
    ]


def test_unequal_batches_are_compared_by_their_data(root, capsys):
    for name, steps, size in zip(NAMES, (390, 210, 220, 120, 900), (8, 16, 16, 32, 8), strict=True):
        write_small(root, name, steps, execution__batch_size=size)
    rows = correlate(root, file="rankings.csv")
    assert [float(row["small_rank"]) for row in rows] == [1, 2, 3, 4, 5]
    assert rows[0]["small_measure"] == "tokens"
    assert "an entry missed with less data" in capsys.readouterr().err


def test_each_group_has_its_mean_and_each_side_its_agreement(tmp_path, capsys):
    custom = {"workload": "mine", "workload__family": "user"}
    for place, name in enumerate(NAMES):
        write_real(tmp_path, name, 10 + place, 10 + (1, 0, 2, 3, 4)[place] / 2)
        write_small(tmp_path, name, 210 + 10 * place, 230 - place)
        write_small(tmp_path, name, 290 - place, workload="mnist_vit", workload__family="vit")
        write_small(tmp_path, name, 210 + place, **custom)
    rows = correlate(tmp_path)
    assert [row["workload"] for row in rows] == ["sotu_lm"]
    assert [float(rows[0][key]) for key in ("ceiling", "repeatability")] == pytest.approx([0.9, -1])
    err = capsys.readouterr().err
    assert "--stands_for=mine=" in err and "the reference has no imagenet_vit" in err

    rows = correlate(tmp_path, "--stands_for=mine=finewebedu_lm,mnist_vit=finewebedu_lm")
    found = {row["workload"]: float(row["correlation"]) for row in rows}
    assert found == pytest.approx(
        {"mine": 1, "mnist_vit": -1, "sotu_lm": 1, "mean of 2 (laptop)": 0}
    )
    assert float(rows[-1]["low"]) < 0 < float(rows[-1]["high"])


@pytest.mark.parametrize(
    ("folders", "flag", "message"),
    [
        (NAMES[:3], "--show_rankings", "it has 3 matching entries, and needs 4"),
        (NAMES[:4], "--show_rankings", "all of its entries tie in the runs"),
        (("lion_bf16", "lion_fp32"), "--show_rankings", "lion_bf16 and lion_fp32 in the runs"),
        (NAMES[:1], "--stands_for=wmt", "one pair for each workload"),
        (NAMES[:1], "--stands_for=sotu_lm=fineweb_lm", "Did you mean 'finewebedu_lm'"),
    ],
)
def test_what_has_no_correlation_is_refused(root, capsys, folders, flag, message):
    for folder in folders:
        write_small(root, folder, 250)
    assert run(root, flag) == 2
    assert message in capsys.readouterr().err


def test_each_figure_is_of_a_built_in_workload_and_its_familys_real_one():
    known = families.built_in()
    for name, (real, entries, value) in proxies.MEASURED.items():
        assert (known[real].group, known[real].family) == ("algoperf", known[name].family)
        assert entries >= correlation.MIN_ENTRIES and abs(value) <= 1


def test_score_gives_the_figure_only_for_the_unchanged_workload(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(proxies.MEASURED, "lm", ("wmt", 13, 0.46))
    note = "lm ranks 13 AlgoPerf entries with a correlation of 0.46 (-0.16 to 0.82, 95%) to wmt."
    runs.write_trial(tmp_path / "own", runs.hit_at(5))
    runs.score(tmp_path / "own", tmp_path / "out")
    assert note in capsys.readouterr().out
    for name in ("report.html", "tables.md"):
        assert note in (tmp_path / "out" / name).read_text()
    assert "AlgoPerf entries" not in outputs.printed(runs.find(tmp_path / "own", value=9.9))
    runs.write_trial(tmp_path / "other", runs.hit_at(5), non_standard=["lm is a custom workload"])
    assert "AlgoPerf entries" not in outputs.printed(runs.find(tmp_path / "other"))


def test_the_interval_covers_the_true_correlation_and_never_closes():
    draws = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], (1000, 13))
    ranks = draws.argsort(axis=1).argsort(axis=1)
    found = (correlation.interval(np.corrcoef(one.T)[0, 1], 13) for one in ranks)
    truth = 6 / math.pi * math.asin(0.6 / 2)
    assert 0.93 < np.mean([one.low < truth < one.high for one in found]) < 0.98
    assert correlation.interval(1.0, 4).low < 0


def test_copies_of_one_workload_do_not_narrow_the_mean():
    ranks = {str(place): pair for place, pair in enumerate(enumerate((2, 0, 5, 1, 7, 3, 4, 6)))}
    few, many = (correlation.mean_interval([ranks] * count) for count in (3, 9))
    assert many.low == pytest.approx(few.low) and many.low < 0


@pytest.mark.skipif(
    not os.environ.get("TIMETRIAL_LEADERBOARD"), reason="TIMETRIAL_LEADERBOARD is not set"
)
def test_the_leaderboard_is_ranked_by_its_published_times(tmp_path):
    folder = Path(os.environ["TIMETRIAL_LEADERBOARD"])
    published = runs.read_table(folder / "time_to_targets.csv")
    for place, name in enumerate(published):
        write_small(tmp_path, f"{name}_fp32", 210 + place, workload__family="translation")
    rows = correlate(tmp_path, f"--reference_directory={folder / 'logs'}", file="rankings.csv")
    times = [published[row["entry"]]["wmt"] for row in rows]
    assert len(times) == 17 and times == sorted(times)
