"""Trials whose attempts ran on different numbers of devices."""

import json

import synthetic_runs as runs

from timetrial.scoring import wording

FOUR = {"devices__count": 4, "devices__processes": 4}
MIXED = "seconds are mixed, as the trial moved from 4 devices to 2 devices"


def add_attempt(trial, marks, **devices):
    """A later attempt, which wrote the result."""
    result = json.loads((trial / "result.json").read_text())
    result["provenance"]["devices"] |= devices
    result["non_standard"] = marks
    result["preemption_count"] += 1
    for name in ("result.json", f"meta_data_{result['preemption_count']}.json"):
        (trial / name).write_text(json.dumps(result))


def test_a_moved_trial_keeps_its_entry_and_costs_only_the_verdict_on_seconds(tmp_path):
    runs.write_budget_studies(tmp_path / "base", [300, 305, 310, 315], **FOUR)
    runs.write_budget_studies(tmp_path / "new", [170, 175, 180, 185], **FOUR)
    add_attempt(tmp_path / "new/study_1/lm_jax/trial_1", [MIXED], count=2, processes=2, kind="b")
    assert wording.full_verdict(runs.compare(tmp_path)) == "not resolved: seconds are mixed"
    assert wording.summary(runs.compare(tmp_path, "steps")) == "1.73x faster (1.61 to 1.86, 97%)"
    samples = runs.find(tmp_path).workloads[0].samples
    assert [samples[key]["new"].is_standard for key in ("seconds", "loss")] == [False, True]


def test_an_attempt_on_other_devices_that_saved_nothing_leaves_no_mark(tmp_path):
    trial = runs.write_trial(tmp_path, runs.hit_at(50), **FOUR)
    add_attempt(trial, [MIXED], count=2, processes=2)
    add_attempt(trial, [], count=4, processes=4)
    assert runs.only_result(runs.load(tmp_path)).is_standard
