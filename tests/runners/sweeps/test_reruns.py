"""A command that meets earlier trials: which seeds it takes, and what it keeps or removes."""

import json
import shutil

import own_workloads
import plugin_kit
import pytest
import trials

import timetrial

pytestmark = pytest.mark.usefixtures("started")
TUNED = {"tuning_ruleset": None, "max_global_steps": 1}


def seed_of(trial):
    return trials.result(trial)["provenance"]["seed"]["rng_seed"]


def numbers(lab):
    return sorted(path.name for path in lab.path.glob("run/**/trial_*"))


@pytest.fixture
def call(lab):
    places = {"data_dir": lab.data_dir, "experiment_dir": lab.path / "runs"}
    flags = places | {"framework": "pytorch", "submission_path": "adamw", "max_global_steps": 1}
    return lambda **more: timetrial.run(workload=lab.workload(), **flags | more)


def test_calls_without_a_seed_share_one(call):
    seeds = [call(hparams={"learning_rate": rate})["provenance"]["seed"] for rate in (0.1, 0.2)]
    assert seeds[0]["trial_seed"] == seeds[1]["trial_seed"]


def test_calls_with_their_own_seeds_are_replicates(lab, call):
    for seed in range(3):
        call(hparams={"learning_rate": 0.1}, rng_seed=seed)
    assert timetrial.load(lab.path / "runs").trials.replicate.tolist() == [0, 1, 2]


def test_the_seed_that_chose_a_point_never_judges_it(lab):
    assert lab.run("pytorch", grid="learning_rate=[0.01,0.1]", rng_seed=7, **TUNED) == 0
    best, copy = lab.path / "run/best.json", lab.path / "mine.json"
    shutil.copy(best, copy)
    (point,) = json.loads(best.read_text())
    best.write_text(json.dumps([{"learning_rate": point["learning_rate"]}]))  # As stored earlier.
    for name, file, seed in (("a", best, 7), ("b", copy, 7), ("c", copy, 8)):
        flags = {"tuning_search_space": file, "experiment_name": name, "rng_seed": seed}
        assert lab.run("pytorch", **flags, **TUNED) == 0
    first, second, third = (seed_of(lab.trial("pytorch", name)) for name in "abc")
    assert first == second != 7 and third == 8


def test_overwrite_leaves_nothing_of_the_old_sweep_but_a_users_own_files(lab):
    assert lab.run("pytorch", grid="learning_rate=[0.1,0.2,0.3]", num_studies=2, **TUNED) == 0
    notes = lab.trial("pytorch", "run/study_1", number=3) / "notes.txt"
    notes.write_text("mine")
    assert lab.run("pytorch", hparams="learning_rate=0.4", overwrite=True, **TUNED) == 0
    assert timetrial.load(lab.path / "run").trials.learning_rate.tolist() == [0.4]
    assert [*notes.parent.iterdir()] == [notes] and not (lab.path / "run/best.json").exists()


def test_a_smaller_grid_replaces_a_larger_one_but_a_broken_plugin_replaces_nothing(lab):
    assert lab.run("pytorch", grid="learning_rate=[0.1,0.2,0.3]", **TUNED) == 0
    flags = TUNED | {"grid": "learning_rate=[0.4,0.5]", "overwrite": True}
    broken = plugin_kit.write(lab.path, "pytorch", "del update_params")
    assert lab.run("pytorch", submission_path=broken, **flags) != 0
    assert timetrial.load(lab.path / "run").trials.learning_rate.tolist() == [0.1, 0.2, 0.3]
    assert lab.run("pytorch", **flags) == 0
    assert timetrial.load(lab.path / "run").trials.learning_rate.tolist() == [0.4, 0.5]


def test_a_slice_overwrites_only_its_own_trials(lab):
    flags = TUNED | {"grid": "learning_rate=[0.1,0.2,0.3]", "overwrite": True}
    for start, end in ((2, 3), (0, 2)):
        assert lab.run("pytorch", hparam_start_index=start, hparam_end_index=end, **flags) == 0
    assert numbers(lab) == ["trial_1", "trial_2", "trial_3"]


def test_points_with_different_keys_take_the_defaults_for_the_rest(lab, capsys):
    points = lab.path / "points.json"
    points.write_text(json.dumps([{"learning_rate": 0.1}, {"weight_decay": 0.5}]))
    assert lab.run("pytorch", tuning_search_space=points, num_tuning_trials=2, **TUNED) == 0
    assert capsys.readouterr().out.partition("rank")[2].count("default") == 2


FROM_DISK = """
import json, pathlib

def setting(name):
    return json.loads(pathlib.Path(__file__).with_name("settings.json").read_text())[name]

def split(rows, seed):
    x, y = arrays(rows, seed)
    y[2] = setting("label")
    return task.Items(list(zip(x, y)), processes=False)

def pytorch_model():
    return nn.Sequential(nn.Linear(6, setting("width")), nn.Linear(setting("width"), 3))

def data():
    return {"train": split(500, 0), "validation": split(500, 1)}
"""


@pytest.mark.parametrize(
    ("edit", "what"), [({"label": 1}, "data's checksum"), ({"width": 9}, "model's structure")]
)
def test_finished_trials_of_other_data_or_another_model_are_neither_skipped_nor_pooled(
    lab, capsys, edit, what
):
    def run(settings, **more):
        (lab.path / "settings.json").write_text(json.dumps({"label": 0, "width": 4} | settings))
        return lab.run("pytorch", workload=path, max_global_steps=1, **more)

    path = own_workloads.write(lab.path, "pytorch", FROM_DISK, num_validation_examples=8)
    assert run({}, num_studies=2) == 0
    assert run(edit, num_studies=2, resume_last_run=True) != 0
    assert f"its {what} was" in capsys.readouterr().err
    assert run(edit, experiment_name="run/study_2") == 0
    assert timetrial.load(lab.path / "run").trials.workload.nunique() == 2
