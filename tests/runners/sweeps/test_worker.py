"""A sweep's workers spare each trial its start-up, and let nothing pass from one to the next."""

import json
import os

import plugin_kit
import pytest
import trials

from timetrial.runners.sweeps import shares

pytestmark = pytest.mark.slow

NOTES = """
import atexit, json, os, sys
from pathlib import Path

LOG = open(Path(__file__).with_name("notes"), "a")  # Never closed.
calls = []
plain_init = init_optimizer_state
def init_optimizer_state(workload, params, state, hyperparameters, rng):
    calls.append(hyperparameters.learning_rate)
    note = {"pid": os.getpid(), "parent": os.getppid(), "calls": len(calls), "leak": leak()}
    LOG.write(json.dumps(note) + "\\n")
    return plain_init(workload, params, state, hyperparameters, rng)
def leak():
    return 0
"""
LEAKS = {
    "an attribute": "jax.count = getattr(jax, 'count', -1) + 1; return jax.count",
    "an option": "was = jax.config.jax_debug_nans; jax.config.update('jax_debug_nans', True); "
    "return int(was)",
    "a library": "import tomli_w as w; w._seen = getattr(w, '_seen', -1) + 1; return w._seen",
}


def sweep(lab, framework, extra="", **flags):
    if "submission_path" not in flags:
        flags["submission_path"] = plugin_kit.write(lab.path, framework, NOTES + extra)
    flags = {"grid": "learning_rate=[0.01,0.03]", "tuning_ruleset": "external"} | flags
    assert lab.run(framework, max_global_steps=4, **flags) == 0
    notes = lab.path / "notes"
    return [*map(json.loads, notes.read_text().splitlines())] if notes.exists() else []


@pytest.mark.parametrize("framework", trials.FRAMEWORKS)
def test_timed_trials_are_forks_of_one_worker_that_write_all_their_output(lab, framework):
    extra = """
atexit.register(lambda: Path(__file__).with_name(f"exit_{os.getpid()}").touch())
def leak():
    sys.count = getattr(sys, "count", -1) + 1
    return sys.count
"""
    first, second = sweep(lab, framework, extra)
    assert first["pid"] != second["pid"]
    assert first["parent"] == second["parent"] != os.getpid()
    assert [(note["calls"], note["leak"]) for note in (first, second)] == [(1, 0)] * 2
    assert len([*lab.path.glob("exit_*")]) == 2


def test_jax_trials_share_a_process_and_not_the_plug_ins_state(lab, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(lab.path / "cache"))
    notes = sweep(lab, "jax", reuse_compile_cache=True)
    assert len({note["pid"] for note in notes}) == 1
    assert [note["calls"] for note in notes] == [1, 1]
    peaks = [trials.result(lab.trial("jax", number=n))["peak_memory_bytes"] for n in (1, 2)]
    assert peaks[0] > 0
    assert peaks[1] is None


@pytest.mark.parametrize("leak", LEAKS)
def test_a_plug_in_that_leaves_a_trace_gets_a_new_process_each_time(lab, leak, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(lab.path / "cache"))
    notes = sweep(lab, "jax", f"def leak():\n    {LEAKS[leak]}", reuse_compile_cache=True)
    assert len({note["pid"] for note in notes}) == 2
    assert [note["leak"] for note in notes] == [0, 0]


def test_shared_code_gives_the_same_losses_and_compiles_the_gradients_once(lab, monkeypatch, capfd):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(lab.path / "cache"))
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    for shared, count in ((False, 2), (True, 1)):
        flags = {"experiment_name": str(shared), "reuse_compile_cache": shared}
        sweep(lab, "jax", submission_path="adamw", **flags)
        assert capfd.readouterr().err.count("Finished XLA compilation of jit(gradients)") == count
    for number in (1, 2):
        cold, warm = (trials.losses(lab.trial("jax", name, number)) for name in ("False", "True"))
        assert cold == warm


def test_the_last_trial_of_a_parallel_sweep_gets_the_same_share(lab):
    flags = {"submission_path": "adamw", "parallel_trials": 2}
    sweep(lab, "pytorch", **flags)
    (lab.trial("pytorch", number=2) / "result.json").unlink()
    sweep(lab, "pytorch", resume_last_run=True, **flags)
    first, second = (trials.result(lab.trial("pytorch", number=n)) for n in (1, 2))
    assert first["provenance"]["devices"] == second["provenance"]["devices"]
    assert first["non_standard"] == second["non_standard"]


def test_trials_fill_the_gpus_unless_one_uses_them_all(nvidia_smi):
    nvidia_smi(gpus=4)
    assert (shares.most("pytorch"), shares.most("jax")) == (4, 1)
