"""W&B, TensorBoard, and the process that holds a cluster's notes."""

import threading
import types

import plugin_kit
import pytest
import resume_kit
import trials
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from timetrial.runners.base import ranks
from timetrial.runners.records import dashboards

OWN_RUN = """
import wandb
own = wandb.init(dir=".")
def on_step(workload, global_step):
    assert global_step < 7
"""


@pytest.mark.slow
def test_a_trial_has_a_wandb_run_of_its_own(lab):
    env = {f"WANDB_{kind}_DIR": str(lab.path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    flags = lab.flags(
        "pytorch", use_wandb=True, submission_path=plugin_kit.write(lab.path, "pytorch", OWN_RUN)
    )
    ran = trials.timetrial("run", *flags, env=env | {"WANDB_RUN_ID": "given"}, cwd=lab.path)
    assert "AssertionError" in ran.stderr
    (ours,) = lab.trial("pytorch").glob("wandb/offline-run-*/*.wandb")
    (theirs,) = lab.path.glob("wandb/offline-run-*/run-given.wandb")
    assert "given" not in ours.name
    assert [b"validation/loss" in file.read_bytes() for file in (ours, theirs)] == [True, False]


@pytest.mark.parametrize("fails", [False, True])
def test_wandb_is_finished_last_with_the_outcome_and_cannot_hold_the_trial(lab, monkeypatch, fails):
    def finish(exit_code):
        finished.append((exit_code, trials.result(lab.trial("pytorch"))["status"]))
        release.wait()

    finished, release = [], threading.Event()
    run = types.SimpleNamespace(finish=finish, log=len, define_metric=lambda *_, **__: None)
    settings = types.SimpleNamespace(settings=types.SimpleNamespace(mode="offline", project=None))
    fake = types.SimpleNamespace(
        init=lambda **_: run, setup=lambda: settings, Settings=dict, run=None
    )
    monkeypatch.setattr(dashboards, "require", lambda *_, **__: fake)
    monkeypatch.setattr(dashboards, "_WANDB_FINISH_SEC", 0.5)
    plugin = plugin_kit.write(
        lab.path, "pytorch", f"def on_step(*_): {fails} and __import__('sys').exit()"
    )
    assert lab.run("pytorch", submission_path=plugin, use_wandb=True, max_global_steps=1) == fails
    release.set()
    assert finished == [(1, "failed") if fails else (0, "stopped")]


def test_tensorboard_has_each_point_once_after_a_resume(lab):
    logs = "def on_step(w, n): w.metrics_logger.append_scalar_metrics({'n': n}, n)"
    flags = {
        "submission_path": plugin_kit.write(lab.path, "pytorch", logs),
        "resume_last_run": True,
    }
    assert lab.run("pytorch", **flags) == 0
    resume_kit.rewind(lab.trial("pytorch"), 5)
    assert lab.run("pytorch", **flags) == 0
    events = EventAccumulator(str(lab.trial("pytorch"))).Reload()
    assert [event.step for event in events.Scalars("n")] == list(range(10))
    assert [event.step for event in events.Scalars("validation/loss")] == [1, 5, 10]


def test_the_server_leaves_last_even_if_it_is_not_rank_0(monkeypatch):
    notes, left = {}, []

    class Hosts(ranks.Cluster):
        post, read = staticmethod(notes.setdefault), staticmethod(notes.get)

    def leave(rank):
        Hosts(rank, 3, is_server=rank == 1).abort(KeyError(), lambda error: rank)

    monkeypatch.setattr(ranks.os, "_exit", left.append)
    hosts = [threading.Thread(target=leave, args=(rank,)) for rank in (1, 0, 2)]
    for act in (threading.Thread.start, threading.Thread.join):
        for host in hosts:
            act(host)
    assert (sorted(left[:2]), left[2:]) == ([0, 2], [1])
