"""A trial that waits for data says so, and so does its score."""

import time

import pytest
import synthetic_runs
import trials

from timetrial.common import metrics
from timetrial.datasets.loader import TrainBatches
from timetrial.workloads.pytorch.adapter import PyTorchWorkload


def slowed(monkeypatch, owner, method):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *given: time.sleep(0.05) or original(*given))


def test_a_slow_loader_is_named_during_the_run_at_its_end_and_in_the_score(
    lab, monkeypatch, capsys
):
    slowed(monkeypatch, TrainBatches, "batch")
    monkeypatch.setattr("timetrial.datasets.examples.Examples.can_read_ahead", False)
    monkeypatch.setattr(metrics, "_MOST_STALL_SHARE", 1e-3)  # However slow the machine's steps are.
    assert lab.run("pytorch", max_global_steps=12) == 0
    result, printed = trials.result(lab.trial("pytorch")), capsys.readouterr()
    assert 0.6 <= result["data_stall_sec"] <= result["data_wait_sec"]
    assert printed.err.count("waiting for data") == printed.out.count("waiting for data") == 1
    assert "1 of 1 trial waited for data" in synthetic_runs.warnings_of(
        synthetic_runs.load(lab.path)
    )


def test_a_slow_copy_to_the_device_is_no_wait_for_data(lab, monkeypatch, capsys):
    slowed(monkeypatch, PyTorchWorkload, "send")
    assert lab.run("pytorch", max_global_steps=12) == 0
    assert trials.result(lab.trial("pytorch"))["data_wait_sec"] >= 0.6
    assert "waiting for data" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("recorded", "training_sec", "is_named"),
    [
        ({"data_stall_sec": 5.2, "data_wait_sec": 6}, 100, True),
        ({"data_stall_sec": 4.8, "data_wait_sec": 60}, 100, False),
        ({"data_stall_sec": 0.1}, 0.2, False),
        ({"data_wait_sec": 5.2}, 100, True),
    ],
)
def test_a_score_names_waits_above_a_twentieth(tmp_path, recorded, training_sec, is_named):
    result = recorded | {"time_buckets_sec": {"training": training_sec}}
    synthetic_runs.write_trial(tmp_path / "slow", synthetic_runs.hit_at(20), result=result)
    warnings = synthetic_runs.warnings_of(synthetic_runs.load(tmp_path))
    assert ("waited for data for up to 5%" in warnings) == ("for data" in warnings) == is_named
