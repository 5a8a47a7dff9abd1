"""The rules of the clock, on real trials whose time only the test moves."""

import types

import plugin_kit
import pytest
import trials

from timetrial.runners.backends import pytorch as pytorch_backend
from timetrial.runners.base.clock import Clock
from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps import scheduling
from timetrial.runners.sweeps.request import Request
from timetrial.runners.trials import cadence, trial
from timetrial.runners.trials.evaluation import Evaluator

ONE_SECOND_STEPS = """
def on_step(workload, global_step):
    seen[0].steps = global_step + 1
    seen[0].now += 1
"""
SLOW_PREPARE = """
def prepare_for_eval(optimizer_state, current_param_container, global_step, **unused):
    seen[0].now += 2
    seen[0].prepared.append(global_step)
    return optimizer_state, current_param_container, None
"""


@pytest.fixture
def world(lab, monkeypatch):
    """`world.run` runs a trial in which an eval takes 100 s and gives the next of `world.ppl`."""
    world = types.SimpleNamespace(now=0.0, queued=0.0, ppl=[], prepared=[], steps=0)
    world.curve = lambda step: 50.0

    def evaluate(self, params, between_passes):
        world.now += 100
        ppl = world.ppl.pop(0) if world.ppl else world.curve(world.steps)
        losses = {"train/loss": 1.0, "validation/loss": 1.0, "validation/num_examples": 1}
        return losses | {"train/ppl": ppl, "validation/ppl": ppl}

    def run(extra=ONE_SECOND_STEPS, framework="pytorch", rules=(), **flags):
        rules = {"eval_every_steps": None, "eval_period_sec": 4, "target": 10} | dict(rules)
        plugin = plugin_kit.write(lab.path, framework, extra)
        plugin_kit.seen.append(world)
        flags = {"max_global_steps": None, "workload": lab.workload(**rules)} | flags
        options = run_flags.parse(lab.flags(framework, submission_path=plugin, **flags))
        (job,) = scheduling.jobs_of(Request.of(options))
        trial.run(job, clock=Clock(lambda: world.now))
        rows = trials.rows(lab.trial(framework))
        world.evals = [(int(row["global_step"]), float(row["score"])) for row in rows]
        return trials.result(lab.trial(framework))

    monkeypatch.setattr(Evaluator, "__call__", evaluate)
    world.run = run
    return world


def test_evals_follow_step_1_then_each_period_of_training_then_the_end(world):
    result = world.run(max_global_steps=11)
    assert world.evals == [(1, 1), (5, 5), (9, 9), (11, 11)]
    assert (result["status"], result["time_to_target_sec"]) == ("stopped", None)


def test_a_last_step_that_is_due_anyway_is_evaluated_once(world):
    world.run(max_global_steps=5)
    assert world.evals == [(1, 1), (5, 5)]


def test_evals_close_in_on_the_target_unless_a_period_is_stated(world):
    world.curve, rules = lambda step: 10 * (23 / step) ** 0.5, {"eval_period_sec": None}
    result = world.run(rules=rules)  # It has sotu_lm's period of 2.8 s.
    assert (result["last_miss_sec"], result["provenance"]["rules"]["evals_close_in"]) == (22, True)
    world.run(overwrite=True)
    assert [step for step, _ in world.evals] == list(range(1, 26, 4))


def test_a_stored_trial_keeps_its_cadence(world, monkeypatch):
    flags = {"rules": {"eval_period_sec": None}, "resume_last_run": True}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(cadence, "closes_in", lambda *unused: False)
        world.run(max_global_steps=4, **flags)
    result = world.run(max_global_steps=10, **flags)
    assert [step for step, _ in world.evals] == [1, 4, 7, 10]
    assert "evals_close_in" not in result["provenance"]["rules"]


def test_a_hit_ends_the_trial_and_is_bracketed(world):
    world.ppl = [30, 10.001, 10, 3]
    result = world.run()
    assert result["status"] == "reached"
    assert (result["last_miss_sec"], result["time_to_target_sec"]) == (5, 9)
    assert (result["steps_to_target"], result["tokens_to_target"]) == (9, 9 * 8 * 16)


def test_the_budget_is_checked_at_every_step_and_self_tuning_gets_half_again(world):
    result = world.run(rules={"budget_sec": 2})
    assert (result["status"], result["steps"], world.evals) == ("out_of_time", 3, [(1, 1)])


def test_a_target_first_met_at_the_budget_is_a_miss(world):
    world.ppl = [30, 20, 3]
    result = world.run(rules={"budget_sec": 6})
    assert (result["status"], result["time_to_target_sec"]) == ("out_of_time", None)
    assert world.evals == [(1, 1), (5, 5)]


def test_prepare_for_eval_is_on_the_clock_and_can_overrun_the_budget(world):
    world.ppl = [30, 3]
    result = world.run(ONE_SECOND_STEPS + SLOW_PREPARE, rules={"budget_sec": 6})
    assert world.prepared == [1, 5]
    assert (result["status"], world.evals) == ("out_of_time", [(1, 3)])


def test_the_buckets_hold_what_the_rules_say_and_add_up(world):
    slow_everywhere = """
        plain_init = init_optimizer_state
        def init_optimizer_state(*arguments):
            seen[0].now += 1000
            return plain_init(*arguments)
        def data_selection(workload, input_queue, *unused):
            seen[0].now += 0.25
            return next(input_queue)
        def on_step(workload, global_step):
            seen[0].now += 1 if global_step else 30
    """
    result = world.run(slow_everywhere, max_global_steps=3)
    spent = {name: seconds for name, seconds in result["time_buckets_sec"].items() if seconds}
    assert spent == {"setup": 1000, "training": 32.75, "eval": 200}
    assert result["wall_time_sec"] == world.now == 1232.75
    assert result["first_step_sec"] == 30.25


def test_work_left_on_a_gpus_queue_is_charged_to_training(world, monkeypatch):
    def drain(self):
        world.now, world.queued = world.now + world.queued, 0

    monkeypatch.setattr(pytorch_backend.Backend, "drain", drain)
    queueing = "def on_step(workload, global_step): seen[0].queued += 1"
    result = world.run(queueing, eval_every_steps=3, max_global_steps=4)
    assert world.evals == [(1, 1), (3, 3), (4, 4)]
    assert result["time_buckets_sec"]["eval"] == 300


def test_work_that_jax_has_only_dispatched_is_charged_and_the_host_stays_near(world):
    queueing = """
        import time
        def finish(value):
            time.sleep(0.02)
            seen[0].now += 1
            return value
        @jax.jit
        def slow(params):
            # Enough work for the CPU runtime to queue it instead of running it in line.
            x = jnp.ones((600, 600)) * params["out_ln"]["scale"][0]
            zero = 0 * (x @ x).sum()
            zero = jax.pure_callback(finish, zero, zero)
            return jax.tree.map(lambda p: p + zero, params)
        def update_params(current_param_container, optimizer_state, global_step, **unused):
            seen.append(global_step - seen[0].now % 100)
            return optimizer_state, slow(current_param_container), None
    """
    world.run(queueing, "jax", eval_every_steps=8, max_global_steps=8)
    assert world.evals == [(1, 1), (8, 8)]
    unfinished_at_each_step = plugin_kit.seen[1:]
    assert max(unfinished_at_each_step) < 2


@pytest.mark.parametrize(
    ("last_step", "evals", "prepared"), [(3, [1, 3], [1, 3]), (2, [1, 2], [1])]
)
def test_training_complete_counts_the_step_and_gets_a_last_eval(world, last_step, evals, prepared):
    completing = f"""
def on_step(workload, global_step):
    if global_step + 1 == {last_step}:
        raise spec.TrainingCompleteError
"""
    world.ppl = [30, 3]
    result = world.run(completing + SLOW_PREPARE)
    assert [step for step, _ in world.evals] == evals
    assert world.prepared == prepared  # Never twice without an update between.
    assert (result["status"], result["steps_to_target"]) == ("reached", last_step)


@pytest.mark.parametrize("ppl", [float("nan"), float("inf")])
def test_a_non_finite_eval_ends_the_trial_as_diverged(world, ppl):
    world.ppl = [30, ppl]
    result = world.run()
    assert (result["status"], result["steps"]) == ("diverged", 5)


@pytest.mark.parametrize(
    ("flags", "steps", "reason"),
    [
        ({"eval_every_steps": 3}, [1, 3, 6, 7], "evals every 3 steps"),
        ({"eval_period_time_sec": 2.5}, [1, 4, 7], "evals every 2.5 s"),
        ({"skip_evals": True}, [], "no evals"),
        ({"eval_precision": "bf16"}, [1, 5, 7], "evals in bf16"),
        ({"reuse_compile_cache": True}, [1, 5, 7], "compile caches were reused"),
    ],
)
def test_an_override_does_its_job_and_marks_the_run(world, flags, steps, reason):
    result = world.run(max_global_steps=7, **flags)
    assert [step for step, _ in world.evals] == steps
    assert result["non_standard"] == ["tiny is a custom workload", reason]
