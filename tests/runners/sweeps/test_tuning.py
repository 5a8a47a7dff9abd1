import json
import re

import plugin_kit
import pytest
import trials

from timetrial.common.errors import UsageError
from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps import scheduling
from timetrial.runners.sweeps.request import Request

EXTERNAL = {"tuning_ruleset": "external", "tuning_search_space": "adamw", "num_tuning_trials": 5}


def plan(lab, **flags):
    return scheduling.jobs_of(Request.of(run_flags.parse(lab.flags("pytorch", **flags))))


def test_every_trial_of_every_study_has_its_own_folder_seed_and_point(lab):
    jobs = plan(lab, num_studies=3, **EXTERNAL)
    assert [job.folder.path for job in jobs] == [
        str(lab.trial("pytorch", f"run/study_{k}", n)) for k in range(3) for n in range(1, 6)
    ]
    assert len({job.trial_seed for job in jobs}) == 15
    assert len({job.point["learning_rate"] for job in jobs}) == 15


def test_a_slice_of_one_study_is_that_part_of_the_full_sweep(lab):
    full = plan(lab, num_studies=2, **EXTERNAL)
    part = plan(
        lab, experiment_name="run/study_1", hparam_start_index=2, hparam_end_index=4, **EXTERNAL
    )
    assert [(job.folder, job.trial_seed, job.point) for job in part] == [
        (job.folder, job.trial_seed, job.point) for job in full[7:9]
    ]


def test_a_slice_outside_the_trials_is_refused(lab):
    with pytest.raises(UsageError, match="hparam_start_index=5"):
        plan(lab, hparam_start_index=5, **EXTERNAL)


def test_a_timestamp_goes_before_the_study(lab):
    (job,) = plan(lab, append_timestamp=True, experiment_name="run/study_2")
    assert re.fullmatch(r"run_\d{4}(-\d\d){5}/study_2", job.experiment)


def test_any_integer_is_a_seed_and_a_drawn_one_replays(lab):
    def run(seed):
        assert lab.run("pytorch", rng_seed=seed, max_global_steps=2, overwrite=True) == 0
        meta_data = json.loads((lab.trial("pytorch") / "meta_data_0.json").read_text())
        return meta_data["rng_seed"], trials.losses(lab.trial("pytorch"))[2]

    seeds = (0, -1, 2**32, -(2**63), 2**64 + 1)
    runs = [run(seed) for seed in seeds]
    assert tuple(seed for seed, _ in runs) == seeds
    assert len({loss for _, loss in runs}) == len(seeds)
    assert run(0) == runs[0]
    drawn = run(None)
    assert run(drawn[0]) == drawn


@pytest.mark.slow
def test_a_sweep_outlives_bad_trials_and_its_trials_share_nothing(lab):
    leaky = """
        import builtins, os
        builtins.loads = getattr(builtins, "loads", 0) + 1
        plain_init = init_optimizer_state
        def init_optimizer_state(workload, params, state, point, rng):
            assert point.works
            row = {"loads": builtins.loads, "pid": os.getpid()}
            workload.metrics_logger.append_scalar_metrics(row, 0)
            return plain_init(workload, params, state, point, rng)
    """
    rates = [(1e30, True), (0.1, False), (0.1, True)]
    points = [{"learning_rate": rate, "works": works} for rate, works in rates]
    (lab.path / "points.json").write_text(json.dumps(points))
    flags = EXTERNAL | {
        "tuning_search_space": lab.path / "points.json",
        "num_tuning_trials": 3,
        "submission_path": plugin_kit.write(lab.path, "pytorch", leaky),
    }
    ran = trials.timetrial("run", *lab.flags("pytorch", **flags))
    assert ran.returncode == 1
    assert "1 of 3 trials failed" in ran.stderr

    folders = [lab.trial("pytorch", number=n) for n in (1, 2, 3)]
    assert [trials.result(folder)["status"] for folder in folders] == [
        "diverged",
        "failed",
        "stopped",
    ]
    assert [json.loads((folder / "hparams.json").read_text()) for folder in folders] == points
    first, last = (trials.rows(folder, "measurements.csv")[0] for folder in folders[::2])
    assert first["loads"] == last["loads"] == "1"
    assert first["pid"] != last["pid"]  # So no memory is carried over either.

    assert lab.run("pytorch", experiment_name="alone", hparam_start_index=2, **flags) == 0
    assert trials.losses(lab.trial("pytorch", "alone", 3)) == trials.losses(folders[2])
