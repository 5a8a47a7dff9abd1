"""Lists, points on the command line, grids, and how a sweep runs and ends."""

import json
import os
import signal
import subprocess
import time

import plugin_kit
import pytest
import trials

from timetrial.common.errors import UsageError
from timetrial.runners import dispatch
from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps import assignments, request, scheduling, shares

TUNED = {"tuning_ruleset": None}


def jobs(lab, **flags):
    return scheduling.jobs_of(*request.requests_of(run_flags.parse(lab.flags("pytorch", **flags))))


def test_lists_give_every_combination_the_same_drawn_seeds_study_by_study(lab):
    workloads = f"{lab.workload()}, {lab.workload('other')}"
    flags = {"precision": "FP32,bf16,nudged", "submission_path": "adamw,muon", "rng_seed": None}
    found = jobs(lab, workload=workloads, num_studies=2, experiment_name=None, **flags)
    assert [job.study for job in found] == [0] * 12 + [1] * 12
    assert len({job.folder.path for job in found}) == 24
    assert {job.experiment for job in found[:12]} == {
        f"{name}_{mode}/study_0"
        for name in ("adamw", "muon")
        for mode in ("fp32", "bf16", "nudged")
    }
    assert [len({job.trial_seed for job in part}) for part in (found[:12], found)] == [1, 2]


def test_a_given_name_holds_the_entries_above_its_study(lab):
    found = jobs(lab, precision="fp32,bf16", experiment_name="paper/study_3")
    assert [job.experiment for job in found] == [
        f"paper/adamw_{m}/study_3" for m in ("fp32", "bf16")
    ]


def test_a_file_with_a_comma_in_its_name_is_one_file(lab):
    plugin = plugin_kit.write(lab.path, "pytorch", name="a,b.py")
    assert [job.plugin_path for job in jobs(lab, submission_path=plugin)] == [plugin]


def test_two_plugins_of_one_name_are_refused(lab):
    paths = [plugin_kit.write(lab.path, "pytorch", name=f"{n}/mine.py") for n in "ab"]
    with pytest.raises(UsageError, match="would share the folder mine_fp32"):
        jobs(lab, submission_path=",".join(map(str, paths)))


def test_hparams_are_typed_as_people_write_them():
    text = "lr=1e-2, n=3,betas=(.9,0.99), on=True,clip=null,kind=cosine,note='a,b=1',"
    assert assignments.parse("hparams", text) == {
        **{"lr": 0.01, "n": 3, "betas": [0.9, 0.99], "on": True},
        **{"clip": None, "kind": "cosine", "note": "a,b=1"},
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"hparams": "lr=0,01"}, "'01' is not name=value"),
        ({"hparams": "lr=1e-3x"}, "is not a number"),
        ({"hparams": "lr=1,lr=2"}, "given twice"),
        ({"hparams": "lr=nan"}, "finite"),
        ({"hparams": "lr=[1,2"}, "brackets"),
        ({"hparams": "batch_size=2.5", "batch_size": None}, "batch_size must be a whole number"),
        ({"hparams": "lr=1", "tuning_ruleset": "self"}, "self takes no --hparams"),
        ({"grid": "lr=1"}, "needs a list"),
        ({"grid": "lr=[1]", "hparams": "lr=2"}, "in both"),
        ({"grid": "beta2=[0.9]", "tuning_search_space": "adamw"}, "is a range"),
        ({"grid": ",".join(f"{name}=[1,2,3,4,5,6,7,8,9,0]" for name in "abcdef")}, "1,000,000"),
        ({"hparams": "lr=1", "precision": "bf16,bf16"}, "each of its values once"),
        ({"hparams": "lr=1", "precision": "bf16,fp64"}, "unknown --precision 'fp64'"),
        ({"hparams": "lr=1", "budget_steps": 1, "budget_tokens": 1}, "not both"),
    ],
)
def test_a_mistake_is_named(lab, flags, message):
    with pytest.raises(UsageError, match=message):
        jobs(lab, **TUNED | flags)


def test_a_grid_runs_whole_and_its_points_can_share_a_seed(lab):
    (lab.path / "grid.json").write_text(json.dumps({"a": {"grid": [1, 2]}, "c": "x"}))
    flags = TUNED | {"tuning_search_space": lab.path / "grid.json", "grid": "b=[3,4]"}
    found = jobs(lab, hparams="c=5", same_seed=True, num_studies=2, **flags)
    assert [job.point for job in found[:4]] == [
        {"a": a, "b": b, "c": 5} for a in (1, 2) for b in (3, 4)
    ]
    assert [len({job.trial_seed for job in part}) for part in (found[:4], found)] == [1, 2]
    assert len({job.trial_seed for job in jobs(lab, **flags)}) == 4


def test_hparams_fix_a_value_in_a_search_space(lab):
    flags = {"tuning_search_space": "adamw", "num_tuning_trials": 3, "hparams": "learning_rate=0.5"}
    points = [job.point for job in jobs(lab, **TUNED, **flags)]
    assert {point["learning_rate"] for point in points} == {0.5}
    assert len({point["weight_decay"] for point in points}) == 3


@pytest.mark.slow
def test_a_sweep_ranks_its_points_and_the_best_runs_again(lab, started, capsys):
    flags = TUNED | {"budget_tokens": 1280, "max_global_steps": None, "batch_size": None}
    grid = "learning_rate=[1e-5,0.03,1e30],batch_size=[4,8]"
    assert lab.run("pytorch", grid=grid, same_seed=True, **flags) == 0
    results = [trials.result(lab.trial("pytorch", number=n)) for n in range(1, 7)]
    assert [result["steps"] for result in results[:4]] == [20, 10, 20, 10]
    assert results[0]["non_standard"] == ["tiny is a custom workload"]
    shown = capsys.readouterr()
    table = shown.out.partition("by final validation ppl:\n")[2].splitlines()[1:7]
    assert [line.split()[1] for line in table[:2]] == ["3", "4"] and "diverged" in table[-1]
    assert "best batch_size, 4, is at the lower edge" in shown.err
    assert "best learning_rate" not in shown.err
    assert (
        "the 6 trials will take" in shown.out and "--nosave_intermediate_checkpoints" in shown.out
    )

    best = lab.path / "run" / "best.json"
    assert lab.run("pytorch", tuning_search_space=best, experiment_name="again", **flags) == 0
    again, chosen = trials.result(lab.trial("pytorch", "again"))["provenance"], results[2]
    assert again["hyperparameters"] == chosen["provenance"]["hyperparameters"]
    assert again["seed"]["trial_seed"] != chosen["provenance"]["seed"]["trial_seed"]


@pytest.mark.slow
def test_the_best_of_a_range_is_on_its_edge_within_a_tenth_of_it(lab, started, capsys):
    (lab.path / "space.json").write_text(
        json.dumps({"learning_rate": {"min": 1e-5, "max": 1e-3, "scaling": "log"}})
    )
    flags = {"tuning_search_space": lab.path / "space.json", "num_tuning_trials": 16}
    assert (
        lab.run(
            "pytorch", max_global_steps=4, same_seed=True, save_checkpoints=False, **TUNED, **flags
        )
        == 0
    )
    assert "is at the upper edge of 1e-05 to 0.001" in capsys.readouterr().err


def test_a_resumed_sweep_starts_only_what_is_unfinished_or_in_doubt(lab, started, capsys):
    plugin = plugin_kit.write(lab.path, "pytorch")
    flags = {
        "num_studies": 3,
        "submission_path": plugin,
        "max_global_steps": 2,
        "resume_last_run": True,
    }
    assert lab.run("pytorch", **flags) == 0
    (lab.trial("pytorch", "run/study_1") / "result.json").unlink()
    started.clear()
    assert lab.run("pytorch", **flags) == 0
    assert [job.study for job in started] == [1]

    assert lab.run("pytorch", precision="bf16", **flags) == 2
    assert "its precision was 'fp32'" in capsys.readouterr().err
    plugin.write_text(plugin.read_text() + "# Edited.")
    assert lab.run("pytorch", **flags) == 0
    assert len(started) == 4 and "the plug-in changed" in capsys.readouterr().err


def test_shares_are_equal_and_apart(monkeypatch, nvidia_smi):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(7)))
    nvidia_smi(gpus=4)
    assert [(s.cores, s.variables["CUDA_VISIBLE_DEVICES"]) for s in shares.divide(2)] == [
        ([0, 1, 2], "GPU-0,GPU-1"),
        ([3, 4, 5], "GPU-2,GPU-3"),
    ]
    crowded = shares.divide(8)
    assert [s.variables["CUDA_VISIBLE_DEVICES"][-1] for s in crowded] == list("01230123")
    assert {s.variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] for s in crowded} == {"0.45"}


MEETING = """
import os, pathlib, time
def on_step(workload, global_step):
    here = pathlib.Path(__file__).parent
    (here / f"{os.getpid()}.here").touch()
    while len(list(here.glob("*.here"))) < 2:
        time.sleep(0.05)
"""


@pytest.mark.slow
def test_parallel_trials_overlap_and_only_their_seconds_are_marked(lab):
    flags = {"num_studies": 2, "parallel_trials": 2}
    plugin = plugin_kit.write(lab.path, "pytorch", MEETING)
    done = trials.timetrial(
        "run", *lab.flags("pytorch", submission_path=plugin, **flags), timeout=200
    )
    assert done.returncode == 0 and "eval  step" not in done.stdout
    result = trials.result(lab.trial("pytorch", "run/study_1"))
    assert "seconds are shared, as 2 trials ran at once" in result["non_standard"]
    assert result["provenance"]["devices"]["threads"] == max(1, len(os.sched_getaffinity(0)) // 2)
    assert lab.run("pytorch", submission_path=plugin, experiment_name="alone/study_1") == 0
    alone = trials.losses(lab.trial("pytorch", "alone/study_1"))
    assert trials.losses(lab.trial("pytorch", "run/study_1")) == pytest.approx(alone, rel=1e-6)


@pytest.mark.slow
def test_sigterm_reaches_every_parallel_trial_and_starts_no_more(lab):
    flags = {
        "num_studies": 3,
        "parallel_trials": 2,
        "max_global_steps": None,
        "save_checkpoints": False,
    }
    flags["submission_path"] = plugin_kit.write(lab.path, "pytorch", MEETING)
    with subprocess.Popen(trials.command("run", *lab.flags("pytorch", **flags))) as sweep:
        while len(list(lab.path.glob("*.here"))) < 2 and sweep.poll() is None:
            time.sleep(0.1)
        sweep.terminate()
    assert sweep.returncode == 128 + signal.SIGTERM
    statuses = [trials.result(trial)["status"] for trial in lab.path.glob("run/*/*/trial_1")]
    assert statuses == ["interrupted"] * 2


@pytest.mark.slow
def test_a_precision_study_is_one_command_and_is_scored(lab, started, capsys):
    flags = {"precision": "fp32,bf16,nudged", "submission_path": "adamw,nadamw", "num_studies": 2}
    flags |= {"budget_steps": 10, "save_checkpoints": False, "workload": lab.workload(target=252)}
    assert lab.run("pytorch", **flags) == 0
    report = lab.path / "report"
    assert (
        dispatch.main(["score", f"--submission_directory={lab.path}/run", f"--output_dir={report}"])
        == 0
    )
    rows = trials.rows(report, "trials.csv")
    assert len({(row["optimizer"], row["precision"]) for row in rows}) == 6
    for row in rows:
        result = trials.result(lab.path / row["folder"])
        assert float(row["final_validation_loss"]) == result["final"]["validation/loss"]
    assert list((report / "figures").glob("*precision*"))


def test_calibrate_starts_from_a_tuned_point(lab, started):
    path, point = lab.workload(step_hint=40), "learning_rate=0.02,batch_size=4"
    flags = [f"--workload={path}", f"--data_dir={lab.data_dir}", f"--experiment_dir={lab.path}"]
    assert dispatch.main(["calibrate", *flags, f"--hparams={point}", "--num_seeds=2"]) == 0
    assert [(job.point["learning_rate"], job.batch_size) for job in started] == [(0.02, 4)] * 2
    written = (lab.path / "tiny_calibrated.toml").read_text()
    assert "batch_size = 4" in written and "0.02" in written
