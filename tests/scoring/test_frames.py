import math
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import pandas as pd
import pytest
import synthetic_runs as runs
from synthetic_runs import hit_at, write_trial

from timetrial.common.errors import UsageError
from timetrial.scoring.frames import load

KEYS = ["entry", "workload", "study", "trial"]
FIRST_RELEASE = Path(__file__).parents[1] / "runners/resume/format_version_1"


def test_the_columns_are_those_promised(tmp_path):
    sizes = {"parameters": 77, "tokens_per_example": 4, "precision__flops_per_example": 8}
    sizes |= {"execution__batch_size": 16, "hyperparameters": {"learning_rate": 0.1}}
    write_trial(tmp_path / "a", [*hit_at(20), (30, 9.9)], **sizes)
    found, unset = load(tmp_path), ["non_standard", "budget_steps", "budget_tokens"]
    unset += ["optimizer_share", "optimizer_state_bytes", "diverged_step", "diverged_layer"]
    assert found.trials[unset].isna().all(axis=None)
    assert found.trials.drop(columns=unset).to_dict("records") == [
        {
            **{"entry": "a", "workload": "lm", "study": 0, "trial": 1, "optimizer": "a"},
            **{"precision": "fp32", "framework": "jax", "seed": "0-1", "status": "reached"},
            **{"time_sec": 30, "steps": 300, "tokens": 30_000},
            **{"time_to_target_sec": 20, "steps_to_target": 200, "tokens_to_target": 20_000},
            **{"replicate": 0, "emulated": False},
            "interpolated_time_sec": pytest.approx(19.65, abs=0.001),
            "interpolated_steps": pytest.approx(196.5, abs=0.01),
            "interpolated_tokens": pytest.approx(19_650, abs=1),
            **{"final_validation_loss": math.log(9.9), "best_validation_loss": math.log(9.5)},
            **{"metric": "ppl", "final_validation_metric": 9.9, "best_validation_metric": 9.5},
            **{"folder": str(tmp_path / "a/study_0/lm_jax/trial_1"), "learning_rate": 0.1},
            **{"model.width": 128, "model.layers": 2, "batch_size": 16},
            **{"parameters": 77, "flops": 60_000},
        }
    ]
    values = ["step", "tokens", "time_sec", "train_loss", "validation_loss", "validation_metric"]
    assert list(found.curves) == KEYS + values
    assert list(found.curves.merge(found.trials, on=KEYS).step) == [1, 190, 200, 300]


def test_only_a_run_that_ended_properly_has_a_final_loss(tmp_path):
    endings = [
        {},
        {"status": "diverged"},
        runs.PRUNED,
        {"status": "failed"},
        {"status": "unfinished"},
    ]
    for trial, ending in enumerate(endings, 1):
        write_trial(tmp_path, [(1, 20.0)], trial=trial, rules__target=None, **ending)
    (tmp_path / "study_0/lm_jax/trial_6").mkdir()
    trials = load(tmp_path).trials
    expected = [math.log(20), math.inf, *[math.nan] * 4]
    assert list(trials.final_validation_loss) == pytest.approx(expected, nan_ok=True)
    assert list(trials.status[2:]) == ["stopped", "failed", "unfinished", "unfinished"]
    assert trials.time_to_target_sec.isna().all()


def test_a_folder_whose_only_trial_wrote_nothing_loads(tmp_path):
    (tmp_path / "a/lm_jax/trial_1").mkdir(parents=True)
    found = load(tmp_path)
    assert (list(found.trials.status), len(found.curves)) == (["unfinished"], 0)
    assert "validation_loss" in found.curves


def test_a_hyperparameter_never_replaces_a_column(tmp_path):
    point = {"steps": 1, "hparam_steps": 2, "seed": 3, "betas": [0.9, 0.99]}
    write_trial(tmp_path, hit_at(20), hyperparameters=point)
    (row,) = load(tmp_path).trials.to_dict("records")
    assert (row["steps"], row["hparam_hparam_steps"], row["hparam_steps"]) == (200, 1, 2)
    assert (row["seed"], row["hparam_seed"], row["betas"]) == ("0-1", 3, [0.9, 0.99])


def test_algoperfs_logs_load_with_or_without_targets(tmp_path):
    folder = runs.write_bare_log(tmp_path / "runs/a", runs.log_text(hit_at(20)))
    (folder / "hparams.json").write_text('{"beta2": 0.99}')
    runs.write_bare_log(tmp_path / "runs/a", "score,validation/wer\n1,0.5\n", workload="speech")
    trials = load(tmp_path / "runs").trials
    assert (trials.final_validation_loss[0], trials.beta2[0]) == (math.log(9.5), 0.99)
    assert list(trials.status) == ["ended", "ended"]
    targets = tmp_path / "targets.json"
    targets.write_text(
        '{"workloads": {"speech": {"target_metric_name": "wer", "validation_target_value": 0.6}}}'
    )
    speech = load(tmp_path / "runs", targets).trials.set_index("workload").loc["speech"]
    assert (speech.time_to_target_sec, speech.final_validation_metric) == (1, 0.5)


def test_a_url_loads_and_a_missing_folder_is_named(tmp_path):
    runs.write_studies(tmp_path / "a", [10, None])
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(str(tmp_path), url, recursive=True)
    assert list(load(url).trials.time_to_target_sec) == [10, math.inf]
    with pytest.raises(UsageError, match="nowhere is missing"):
        load(tmp_path / "nowhere")


def test_the_csv_files_are_the_frames_and_hold_no_formula(tmp_path):
    write_trial(tmp_path / "runs/=a", hit_at(20), hyperparameters={"@x": "+1+1", "shift": -1})
    runs.score(tmp_path / "runs", tmp_path)
    found = load(tmp_path / "runs")
    trials, curves = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("trials", "curves"))
    assert (trials.entry[0], trials["'@x"][0], trials["shift"][0]) == ("'=a", "'+1+1", -1)
    for written, frame in ((trials, found.trials), (curves, found.curves)):
        numbers = frame.select_dtypes("number")
        pd.testing.assert_frame_equal(written[list(numbers)], numbers, check_dtype=False)


def test_the_first_releases_records_load_and_score(tmp_path):
    trials = load(FIRST_RELEASE / "runs").trials
    assert list(trials.steps) == [5, 5] and trials.non_standard.str.contains("custom").all()
    runs.score(FIRST_RELEASE / "runs", tmp_path, "--metric=loss")
    assert "after 5 steps" in (tmp_path / "tables.md").read_text()


def test_loading_imports_no_framework_and_draws_nothing():
    code = (
        "import sys, timetrial.scoring.frames\n"
        "assert not {'torch', 'jax', 'matplotlib', 'timetrial.runners'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
