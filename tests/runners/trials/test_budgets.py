"""Budgets of steps and tokens are rules of their own."""

import json

import own_workloads
import plugin_kit
import pytest
import resume_kit
import trials

HINTS = (
    "def on_step(workload, step): seen.append((workload.step_hint, workload.step_hint_batch_size))"
)


def run(lab, framework="pytorch", **flags):
    assert lab.run(framework, **{"max_global_steps": None} | flags) == 0
    (trial,) = lab.path.glob("run/*/trial_1")
    return trials.result(trial), trials.rows(trial)


def test_a_run_goes_on_past_its_target_and_its_time_to_its_budget(lab):
    workload = lab.workload(target=250, budget_sec=1e-4)
    result, rows = run(lab, workload=workload, budget_steps=23)
    first = next(row for row in rows if float(row["validation/ppl"]) <= 250)
    assert (result["status"], result["steps"]) == ("reached", 23)
    assert 1 < result["steps_to_target"] == int(first["global_step"]) < 20
    assert result["last_miss_sec"] < result["time_to_target_sec"] == float(first["score"])
    assert result["final"]["validation/loss"] == float(rows[-1]["validation/loss"])
    assert result["final"]["global_step"] == result["provenance"]["workload"]["step_hint"] == 23


def test_a_budget_leaves_a_built_in_workload_standard(lab, capsys):
    result, _ = run(lab, workload="sotu_lm", budget_steps=2)
    assert (result["status"], result["non_standard"]) == ("completed", [])
    shown = capsys.readouterr().out
    assert "budget 2 steps" in shown and "Final validation loss" in shown


@pytest.mark.parametrize(
    ("keys", "flags", "steps", "hints"),
    [
        ({}, {"budget_tokens": 1000}, 8, (8, 8)),
        ({}, {"budget_tokens": 1024, "batch_size": 4}, 16, (16, 4)),
        ({}, {"budget_steps": 3, "step_hint": 7}, 3, (7, 8)),
        ({"budget_steps": 4}, {}, 4, (100, 8)),
        ({"budget_steps": 4, "step_hint": None}, {}, 4, (4, 8)),
        ({"budget_steps": 4}, {"budget_tokens": 256}, 2, (2, 8)),
    ],
)
def test_the_step_hint_follows_the_budget_unless_it_is_set(lab, keys, flags, steps, hints):
    plugin = plugin_kit.write(lab.path, "pytorch", HINTS)
    result, _ = run(lab, workload=lab.workload(**keys), submission_path=plugin, **flags)
    assert plugin_kit.seen == [hints] * steps
    assert (result["status"], result["non_standard"]) == (
        "completed",
        ["tiny is a custom workload"],
    )


def test_outside_text_tokens_are_examples_and_the_best_follows_the_metric(lab):
    path = own_workloads.write(lab.path, "pytorch", step_hint=None, budget_tokens=400)
    result, rows = run(lab, workload=path)
    assert (result["steps"], result["tokens"]) == (50, 400)
    assert result["best"]["validation/accuracy"] == max(
        float(r["validation/accuracy"]) for r in rows
    )
    assert result["best"]["validation/accuracy"] > float(rows[0]["validation/accuracy"])


def test_a_run_that_is_cut_short_resumes_to_its_budget_and_no_other(lab, capsys):
    flags = {"budget_steps": 12, "workload": lab.workload(target=250)}
    run(lab, **flags)
    unbroken = resume_kit.ending(lab.trial("pytorch"))
    assert run(lab, max_global_steps=10, overwrite=True, **flags)[0]["status"] == "stopped"
    assert run(lab, resume_last_run=True, **flags)[0]["status"] == "reached"
    assert resume_kit.ending(lab.trial("pytorch")) == unbroken
    assert (
        lab.run("pytorch", resume_last_run=True, **flags | {"budget_steps": 13, "step_hint": 12})
        == 2
    )
    assert "budget_steps" in capsys.readouterr().err


@pytest.mark.parametrize("framework", trials.SLOW_IN_JAX)
def test_the_control_starts_one_rounding_away(tmp_path, framework):
    plain, nudged = (
        own_workloads.by_name(
            own_workloads.build(own_workloads.DIGITS, framework, nudged=nudged).init_model_fn(
                [1, 2]
            )[0]
        )
        for nudged in (False, True)
    )
    for name, weights in plain.items():
        steps = nudged[name].view("i4") - weights.view("i4")
        assert (abs(steps) == (weights != 0)).all()
    assert 0.4 < (nudged["3.weight"] > plain["3.weight"]).mean() < 0.6


def test_the_control_is_marked_and_is_not_resumed_as_fp32(lab, capsys):
    result, _ = run(lab, precision="nudged", max_global_steps=1)
    assert result["provenance"]["precision"]["mode"] == "fp32"
    assert "the initial weights were nudged, as a control" in result["non_standard"]
    assert json.loads((lab.trial("pytorch") / "flags_0.json").read_text())["nudged"]
    assert lab.run("pytorch", precision="fp32", resume_last_run=True) == 2
    assert "nudged" in capsys.readouterr().err
