"""A user's slow items, which each worker makes for itself from the user's file."""

import contextlib
import os
import re
import subprocess
import textwrap
import types

import decoded_samples as kinds
import family_samples as samples
import numpy as np
import own_workloads
import plugin_kit
import psutil
import pytest
import trials

from timetrial.common.errors import UsageError
from timetrial.datasets import survey, workers

FILE = """
import os, random, threading, time
import numpy as np
from timetrial.workloads import task

DEFINITION = task.Definition(
    metric=task.Metric("loss", higher_is_better=False), loss="squared_error", budget_sec=60,
    step_hint=100, batch_size=8)
OPTIONS, SECONDS = {}, 3e-4

def pytorch_model():
    raise NotImplementedError

def change(n, rng):
    return n + rng.random()

def data(data_dir):
    lock = threading.Lock()  # Neither this nor the lambda can be pickled.
    slow = lambda n, rng: (lock and SECONDS and time.sleep(SECONDS)) or (change(n, rng), 0.0)
    return {name: task.Items(range(300), slow, **OPTIONS) for name in ("train", "validation")}
"""


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(workers, "wanted_count", lambda: 2)
    with contextlib.closing(workers.Workers()) as pool:
        yield pool


def opened(folder, extra):
    return samples.opened(samples.write(folder / "own.py", FILE + textwrap.dedent(extra))).data


@pytest.mark.parametrize(
    "extra",
    [
        "change = lambda n, rng: n + rng.random() if n % 3 else n",  # An int among floats.
        "change = lambda n, rng: n + random.random() + np.random.rand()",
        pytest.param(
            "change = lambda n, rng: n + float(__import__('torch').rand(()))",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_slow_items_are_the_same_in_workers(tmp_path, pool, extra):
    if "torch" in extra:
        pytest.importorskip("torch")
    data = opened(tmp_path, extra)
    here = kinds.digest(kinds.batches(data.train))
    data.use_workers(pool)
    assert data.train.is_in_workers and data.validation.is_in_workers and data.train.can_read_ahead
    assert kinds.digest(kinds.batches(data.train)) == here


@pytest.mark.parametrize("extra", ["SECONDS = 0", "OPTIONS = {'processes': False}"])
def test_quick_items_and_those_that_opt_out_start_no_process(tmp_path, pool, extra):
    opened(tmp_path, extra).use_workers(pool)
    assert not pool._running


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ("change = lambda n, rng: n + os.getpid()", "other items in another process"),
        (
            "data = lambda at, plain=data: os.mkdir(f'{__file__}.once') or plain(at)",
            "FileExistsError",
        ),
        ("", "would fit in memory"),
    ],
)
def test_items_that_workers_cannot_make_stay_on_threads(
    tmp_path, pool, capsys, monkeypatch, extra, reason
):
    data = opened(tmp_path, extra)
    if not extra:
        monkeypatch.setattr(
            psutil, "virtual_memory", lambda: types.SimpleNamespace(available=2**20)
        )
    here = data.train.read_fixed(range(4))
    data.use_workers(pool)
    (line,) = capsys.readouterr().err.splitlines()
    assert "without worker processes" in line and reason in line and not data.train.is_in_workers
    np.testing.assert_equal(data.train.read_fixed(range(4)), here)


def test_an_items_mistake_comes_back_from_a_worker(tmp_path, pool, monkeypatch):
    extra = """
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def change(n, rng):
        if n == 2:
            raise Odd("this", "that")
        return np.ones(1 + (n == 3)) * (1 // (n - 1))
    """
    monkeypatch.setattr(survey, "surveyed", lambda data, look: data)  # As if it saw only a sample.
    data = opened(tmp_path, extra)
    data.use_workers(pool)
    with pytest.raises(ZeroDivisionError) as caught:
        data.train.read_fixed([0, 1])
    assert caught.value.__notes__ == ["It was reading item 1."]
    assert "own.py" in str(caught.value.__cause__)
    with pytest.raises(RuntimeError, match="Odd: this and that"):
        data.train.read_fixed([2])
    with pytest.raises(UsageError, match=r"item 0 has inputs \(1,\).*item 3 has inputs \(2,\)"):
        data.train.read_fixed([0, 3])


SLOW = """
import random, time

def slow(item, rng):
    time.sleep(3e-4)
    return item[0] + random.random(), item[1]

def split(rows, seed):
    return task.Items(list(zip(*arrays(300, seed))), slow)
"""


STRIKES = """
import os, signal, psutil

def on_step(workload, global_step):
    if global_step == 7 and (victim := os.environ.get("VICTIM")):
        children = psutil.Process().children()
        print("workers", *(child.pid for child in children))
        os.killpg(0, signal.SIGTERM) if victim == "group" else children[0].kill()
"""


def flags_for(lab):
    return {
        "workload": own_workloads.write(lab.path, "pytorch", SLOW),
        "submission_path": plugin_kit.write(lab.path, "pytorch", STRIKES),
        "max_global_steps": 60,
    }


@pytest.mark.slow
def test_a_signal_to_the_whole_group_saves_and_the_trial_resumes_exactly(lab, monkeypatch):
    flags = flags_for(lab)
    monkeypatch.setenv(workers.COUNT_VARIABLE, "0")
    assert lab.run("pytorch", experiment_name="whole", **flags) == 0
    monkeypatch.setenv(workers.COUNT_VARIABLE, "1")
    ended = subprocess.run(
        trials.command("run", *lab.flags("pytorch", **flags)),
        env=os.environ | {"VICTIM": "group"},
        capture_output=True,
        text=True,
        process_group=0,
    )
    result = trials.result(lab.trial("pytorch"))
    assert (ended.returncode, result["steps"], result["error"]) == (143, 8, None)
    assert not psutil.pid_exists(int(re.search(r"workers (\d+)\n", ended.stdout)[1]))

    before = set(psutil.Process().children())
    assert lab.run("pytorch", resume_last_run=True, **flags) == 0
    assert set(psutil.Process().children()) == before
    whole, resumed = (trials.losses(lab.trial("pytorch", name)) for name in ("whole", "run"))
    assert resumed == whole and max(whole) == 60


@pytest.mark.slow
def test_a_workers_death_fails_the_trial_and_says_so(lab):
    environment = {"VICTIM": "worker", workers.COUNT_VARIABLE: "1"}
    ended = trials.timetrial("run", *lab.flags("pytorch", **flags_for(lab)), env=environment)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert "error: a data worker was killed by SIGKILL" in ended.stderr
    assert trials.result(lab.trial("pytorch"))["status"] == "failed"
