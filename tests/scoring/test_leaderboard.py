import pytest
import synthetic_runs as runs
from synthetic_runs import hit_at, load, only_result, warnings_of, write_trial

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.scoring import discovery, scores


def times(board):
    return {e.name: {c: r.time_sec for c, r in e.results.items()} for e in board.entries}


@pytest.mark.parametrize(
    ("change", "label"),
    [
        ({"framework": "pytorch"}, "framework: pytorch"),
        ({"precision__mode": "bf16", "precision__realisation": "bf16"}, "precision: bf16"),
        ({"precision__realisation": "emulated"}, "realisation: emulated"),
        ({"devices__kind": "H100"}, "device: 1 x H100"),
        ({"devices__count": 4}, "device: 4 x cpu"),
        ({"submission__sha256": "b" * 64}, "plug-in: bbbbbbbb"),
        ({"rules__tuning_ruleset": "external"}, "tuning_ruleset: external"),
        ({"rules__budget_sec": 50}, "budget_sec: 50"),
        ({"rules__eval_every_steps": 5}, "eval_every_steps: 5"),
        ({"rules__reuse_compile_cache": True}, "reuse_compile_cache: true"),
        ({"execution__batch_size": 32}, "batch_size: 32"),
        ({"packages__jax": "0.11.0"}, "version: 0.11.0"),
    ],
)
def test_unlike_runs_are_separate_labelled_entries(tmp_path, change, label):
    write_trial(tmp_path / "a", hit_at(10), study=0)
    write_trial(tmp_path / "a", hit_at(20), study=1, **change)
    found = times(load(tmp_path))
    assert found.pop(f"a [{label}]") == {"lm": 20}
    assert list(found.values()) == [{"lm": 10}]


@pytest.mark.parametrize(
    ("change", "label"),
    [
        ({"rules__target": 9.75}, "target: ppl <= 9.75"),
        ({"data__fingerprint": "e" * 64}, "data: eeeeeeee"),
        ({"workload__model": {"width": 128, "layers": 4}}, "model: layers=4"),
        ({"workload__num_validation_examples": 8}, "validation windows: 8"),
    ],
)
def test_unlike_problems_under_one_name_are_not_compared(tmp_path, change, label):
    write_trial(tmp_path / "a", hit_at(10))
    write_trial(tmp_path / "b", hit_at(20), **change)
    board = load(tmp_path)
    assert times(board)["b"] == {f"lm [{label}]": 20}
    assert [len(board.on(column)) for column in board.columns] == [1, 1]
    assert "counts as 2 workloads" in warnings_of(board)


def test_hashes_that_start_alike_stay_apart(tmp_path):
    write_trial(tmp_path, hit_at(10), study=0)
    write_trial(tmp_path, hit_at(20), study=1, submission__sha256="a" * 63 + "b")
    assert len(load(tmp_path).entries) == 2


def test_an_entry_spans_workloads_that_have_their_own_settings(tmp_path):
    write_trial(tmp_path / "a", hit_at(10))
    write_trial(tmp_path / "a", hit_at(20), workload="big", execution__batch_size=64)
    assert times(load(tmp_path)) == {"a": {"lm": 10, "big": 20}}


def test_like_runs_pool_without_a_warning(tmp_path):
    runs.write_studies(tmp_path, [10, 20])
    write_trial(tmp_path, hit_at(30), study=2, rules__budget_sec=100.0, hyperparameters={"lr": 1})
    board = load(tmp_path)
    assert (only_result(board).time_sec, warnings_of(board)) == (20, "")


def test_lesser_differences_pool_with_a_warning(tmp_path):
    write_trial(
        tmp_path / "a", hit_at(10), study=0, packages__numpy="2.0", hyperparameters={"lr": 2}
    )
    write_trial(tmp_path / "a", hit_at(20), study=1, trial=1, non_standard=["Odd."])
    write_trial(tmp_path / "a", hit_at(30), study=1, trial=2, hyperparameters={"lr": 1})
    write_trial(tmp_path / "b", hit_at(30), devices__kind="H100")
    warnings = warnings_of(load(tmp_path))
    assert "pooled although they differ in numpy" in warnings
    assert "non-standard in 1 of 3 trials: Odd." in warnings
    assert "its studies have from 1 to 2 trials" in warnings
    assert "from 1 to 2 trials per study" in warnings
    assert "Others have 2 studies on lm, but not b (1)" in warnings
    assert "differ in device: 1 x H100, 1 x cpu" in warnings


def test_scores_count_misses_and_only_base_workloads(tmp_path):
    write_trial(tmp_path / "fast", hit_at(10))
    write_trial(tmp_path / "half", hit_at(25))
    write_trial(tmp_path / "half", hit_at(10), workload="extra")
    write_trial(tmp_path / "slow", hit_at(41))
    write_trial(tmp_path / "none", runs.miss_until(99))
    found = scores.profiles(load(tmp_path, base_workloads=["lm", "never_run"]))
    # A ratio of 2.5 lies midway between two grid points, where the trapezoid rule is exact.
    expected = {"fast": 0.5, "half": 0.25, "none": 0, "slow": 0}
    assert {name: one.score for name, one in found.items()} == pytest.approx(expected)


@pytest.mark.parametrize("inside", ["", "study_0", "study_0/lm_jax", "study_0/lm_jax/trial_1"])
def test_any_level_of_one_experiment_can_be_scored(tmp_path, inside):
    write_trial(tmp_path / "adamw", hit_at(10))
    assert times(load(tmp_path / "adamw" / inside)) == {"adamw": {"lm": 10}}


def test_experiment_names_may_hold_anything(tmp_path):
    names = ["top", "top/2026-01-01", "x_jax/trial_1", "lr=[1e-3]*", ".hidden"]
    for name in names:
        write_trial(tmp_path / name, hit_at(10), study=None)
    assert sorted(times(load(tmp_path))) == sorted(names)


def test_an_experiment_is_not_pooled_with_a_child_of_its_name(tmp_path):
    write_trial(tmp_path / "a", hit_at(10))
    write_trial(tmp_path / "a/a", hit_at(20), study=1)
    assert times(load(tmp_path / "a")) == {".": {"lm": 10}, "a": {"lm": 20}}


def test_a_log_outside_the_layout_is_reported(tmp_path):
    write_trial(tmp_path, hit_at(10))
    write_trial(tmp_path, hit_at(5), trial="1 copy")
    places, (warning,) = discovery.find_trials(Folder.at(tmp_path))
    assert len(places) == 1
    assert "trial_1 copy is left out" in warning


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(UsageError, match="24 folders deep"):
        load(tmp_path)
