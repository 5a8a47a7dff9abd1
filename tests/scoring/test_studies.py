"""Seeds are replicates, and a seed that chose a point doesn't judge it."""

import pytest
import synthetic_runs as runs
from synthetic_runs import load, only_result, warnings_of

from timetrial.scoring import frames, wording


def write_calls(experiment, *calls, study=None, **options):
    """A trial in one folder for each rate, seed and time, as calls of `timetrial.run` leave."""
    for trial, (rate, seed, seconds) in enumerate(calls, 1):
        evals = runs.hit_at(seconds, value=runs.TARGET)
        own = {"hyperparameters": {"lr": rate}, "seed__trial_seed": seed}
        runs.write_trial(experiment, evals, study=study, trial=trial, **own, **options)


def times(result):
    return sorted(study.best.time_sec for study in result.studies)


def test_four_seeds_in_one_folder_are_four_studies_in_every_output(tmp_path, capsys):
    write_calls(tmp_path / "runs/a", *((1, seed, t) for seed, t in enumerate((6, 7, 4, 5))))
    runs.score(tmp_path / "runs", tmp_path, "--metric=steps")
    assert "4 of 4   55 " in capsys.readouterr().out
    assert "4 of 4 & 55 " in (tmp_path / "tables.tex").read_text()
    assert runs.read_table(tmp_path / "time_to_targets.csv") == {"a": {"lm": 5.5}}
    assert list(frames.load(tmp_path / "runs").trials.replicate) == [0, 1, 2, 3]


SWEEP = [(1, 0, 30), (2, 0, 10), (3, 0, 50)]


@pytest.mark.parametrize(
    ("calls", "expected", "left_out"),
    [
        pytest.param([(1, 0, 30), (2, 1, 10), (3, 2, 50)], [10], 0, id="AlgoPerf's study"),
        pytest.param([*SWEEP, (1, 1, 20), (2, 1, 40), (3, 1, 60)], [10, 20], 0, id="grid by seeds"),
        pytest.param([(1, 0, 30), (1, 1, 20), (2, 2, 10), (2, 3, 40)], [10, 20], 0, id="own seeds"),
        pytest.param([*SWEEP, (4, 1, 20), (5, 1, 40)], [10, 20], 0, id="a search on each seed"),
        pytest.param([(1, 0, 30), (1, 0, 20)], [30], 1, id="one run twice"),
        pytest.param([*SWEEP, (2, 0, 9), (2, 1, 20), (2, 2, 22)], [20, 22], 4, id="confirmed"),
        pytest.param([*SWEEP, (2, 1, 20)], [20], 3, id="confirmed once"),
        pytest.param([*SWEEP, (3, 1, 5), (3, 2, 60)], [10], 2, id="more seeds for a loser"),
    ],
)
def test_points_are_rivals_and_seeds_are_replicates(tmp_path, calls, expected, left_out):
    write_calls(tmp_path, *calls)
    board = load(tmp_path)
    assert times(only_result(board)) == expected
    assert frames.of_board(board).trials.replicate.isna().sum() == left_out
    assert ("is not counted" in warnings_of(board)) == bool(left_out)


def test_a_search_that_drew_one_point_twice_stays_one_study(tmp_path):
    write_calls(tmp_path, (1, 0, 10), (2, 1, 30), (1, 2, 5), (1, 3, 40), seed__rng_seed=7)
    assert times(only_result(load(tmp_path))) == [10]


def test_a_study_that_has_just_begun_confirms_nothing(tmp_path):
    write_calls(tmp_path, (1, 0, 10), (2, 1, 30), study=0, seed__rng_seed=7)
    write_calls(tmp_path, (1, 2, 20), study=1, seed__rng_seed=7)
    assert times(only_result(load(tmp_path))) == [10, 20]


def test_a_replicate_that_died_without_a_record_is_a_study(tmp_path):
    write_calls(tmp_path, (1, 0, 10), (1, 1, 20))
    (tmp_path / "lm_jax/trial_3").mkdir()
    assert [study.is_complete for study in only_result(load(tmp_path)).studies] == [1, 1, 0]


@pytest.mark.parametrize("sweep", ["tuning", "new"])
@pytest.mark.parametrize(("rate", "expected"), [(2, [21, 22, 23]), (1, [20, 21, 22, 23])])
def test_the_seed_that_picked_a_point_is_left_out_of_its_runs(tmp_path, sweep, rate, expected):
    write_calls(tmp_path / sweep, *SWEEP, rules__budget_sec=100 if rate == 2 else 90)
    for seed in range(4):
        write_calls(tmp_path / "new", (rate, seed, 20 + seed), study=seed)
    results = (entry.results["lm"] for entry in load(tmp_path).entries)
    (confirming,) = (result for result in results if result.tuning == 1)
    assert (times(confirming), confirming.is_standard) == (expected, True)


def test_with_only_such_seeds_it_is_marked_and_gets_no_verdict(tmp_path):
    for seed in range(4):
        write_calls(tmp_path / "tuning", (1, seed, 30), (2, seed, 10), study=seed)
        write_calls(tmp_path / "new", (2, seed, 10), study=seed, precision__mode="bf16")
        write_calls(tmp_path / "base", (9, seed, 40), study=seed)
    assert wording.full_verdict(runs.compare(tmp_path)) == "not resolved: its seed chose its point"
    marked = frames.load(tmp_path).trials.dropna(subset="non_standard")
    assert set(zip(marked.entry, marked.non_standard, strict=True)) == {
        ("new", "its seed chose its point, in tuning")
    }


def test_a_sweep_to_a_budget_picks_by_the_final_figure(tmp_path):
    options = {"rules__target": None, "rules__budget_steps": 100, "seed__trial_seed": 0}
    for trial, (early, final) in enumerate([(5.0, 30.0), (40.0, 20.0)], 1):
        evals, point = [(1, early), (10, final)], {"lr": trial}
        runs.write_trial(tmp_path / "tuning", evals, trial=trial, hyperparameters=point, **options)
    runs.write_trial(tmp_path / "best", evals, hyperparameters=point, **options)
    assert [entry.name for entry in load(tmp_path).entries if not entry.is_standard] == ["best"]
