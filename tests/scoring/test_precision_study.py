"""Pairing, "the same", and the precision study that rests on them."""

import math

import pytest
import synthetic_runs as runs
from synthetic_runs import compare, find, load, write_budget_studies

from timetrial.scoring import optimizers, wording

SEEDS = [240, 260, 280, 300, 320, 340]
COSTS = {"adamw": (300, 1.0), "mine": (200, 1.1)}


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    root = tmp_path_factory.mktemp("grid")
    runs.write_grid(root, COSTS)
    return root


@pytest.mark.parametrize(
    ("count", "change", "is_paired"),
    [
        (6, {"precision__mode": "bf16"}, True),
        (5, {"precision__mode": "bf16"}, False),
        (6, {"submission__sha256": "b" * 64}, False),
        (6, {"hyperparameters": {"learning_rate": 1}}, False),
        (6, {"execution__batch_size": 32}, False),
        (6, {"trial": 2}, False),  # Which has other seeds.
    ],
)
def test_only_one_optimizer_on_six_shared_seeds_is_paired(tmp_path, count, change, is_paired):
    write_budget_studies(tmp_path / "base", SEEDS[:count])
    write_budget_studies(tmp_path / "new", [1.02 * steps for steps in SEEDS[:count]], **change)
    found = compare(tmp_path, "steps")
    assert found.is_paired == is_paired
    assert wording.verdict(found) == ("slower" if is_paired else "not resolved")


def test_pairs_go_by_seed_and_not_by_folder(tmp_path):
    write_budget_studies(tmp_path / "base", SEEDS)
    for study, steps in enumerate(SEEDS):
        options = {"seed__trial_seed": f"{study}-1", "rules__budget_steps": 400}
        evals = runs.learning_curve(1.02 * steps, 400)
        runs.write_trial(tmp_path / "new", evals, study=5 - study, **options)
    assert wording.effect(compare(tmp_path, "steps"), as_change=True) == "+2.0%"


def test_the_same_needs_an_interval_inside_the_margin(tmp_path, capsys):
    write_budget_studies(tmp_path / "runs/base", [300, 302, 304, 306])
    write_budget_studies(tmp_path / "runs/new", [301, 303, 305, 307])
    assert wording.verdict(compare(tmp_path / "runs", "steps")) == "the same within 2.7%"
    runs.score(tmp_path / "runs", tmp_path, "--metric=steps", "--same_within=2")
    assert "not resolved (0.97 to 1.03, 97%; about" in capsys.readouterr().out


def test_three_studies_are_never_called_the_same(tmp_path):
    write_budget_studies(tmp_path / "base", [300, 301, 302])
    write_budget_studies(tmp_path / "new", [300.5, 301.5, 302.5])
    assert wording.full_verdict(compare(tmp_path, "steps")) == "not resolved: about 1 more study"


@pytest.mark.parametrize(
    ("new", "advice"),
    [([10.1, 10.2, 10.3, 10.4], "needs closer evals"), ([None] * 4, "too many misses")],
)
def test_more_studies_are_not_advised_where_they_cannot_help(tmp_path, new, advice):
    runs.write_studies(tmp_path / "base", new)
    runs.write_studies(tmp_path / "new", new)
    assert compare(tmp_path).advice == advice


def test_the_study_finds_the_cost_the_gain_and_the_interaction(grid):
    effects = {one.entry.name: one for one in find(grid).workloads[0].effects}
    assert list(effects) == ["adamw_bf16", "adamw_nudged", "mine_bf16", "mine_nudged"]
    mine = effects["mine_bf16"]
    for found in (mine.changes["steps"], mine.interactions["steps"]):
        assert 0 < found.interval.low < math.log(1.1) < found.interval.high < 0.125
    assert wording.verdict(mine.interactions["loss"], is_interaction=True) == "costs more"
    assert mine.changes["pace"].speedup == pytest.approx(2)
    for name in ("adamw_bf16", "mine_nudged"):
        assert wording.verdict(effects[name].changes["steps"]).startswith("the same within")
        assert not effects[name].interactions
    assert effects["mine_nudged"].per_seed["steps"] < 0.02 < mine.per_seed["steps"]


def test_the_study_is_in_every_output(grid, tmp_path, capsys):
    runs.score(grid, tmp_path, "--baseline=adamw")
    pages = [(tmp_path / name).read_text() for name in ("report.html", "tables.md", "tables.tex")]
    for page in (capsys.readouterr().out, *pages):
        for part in ("what each mode costs", "than it costs adamw?", "costs more", "the control"):
            assert part in page
    assert (tmp_path / "figures/lm_precision.pdf").exists()


def test_a_mode_is_not_credited_with_the_loss_that_its_speed_bought(tmp_path):
    for mode, pace in (("fp32", 2), ("bf16", 4)):
        evals = runs.learning_curve(900, 100 * pace, steps_per_sec=pace)
        runs.write_trial(tmp_path / mode, evals, steps_per_sec=pace, precision__mode=mode)
    (workload,) = find(tmp_path).workloads
    assert workload.compared["loss"]["bf16"].effect < -0.1
    assert workload.effects[0].changes["loss"].effect == 0


def test_the_record_and_not_the_folder_names_the_optimizer(tmp_path):
    for name, changes in {
        "a_fp32": {},
        "a_bf16": {"precision__mode": "bf16", "submission__sha256": "b" * 64},
        "a_tf32": {"precision__mode": "tf32", "hyperparameters": {"learning_rate": 1}},
        "other": {"precision__mode": "bf16"},
    }.items():
        runs.write_trial(tmp_path / name, runs.hit_at(10), **changes)
    found = optimizers.find_optimizers(load(tmp_path))
    groups = [[entry.name for entry in one.entries] for one in found]
    assert groups == [["a_fp32", "other"], ["a_tf32"], ["a_bf16"]]
    assert len({one.name for one in found}) == 3
