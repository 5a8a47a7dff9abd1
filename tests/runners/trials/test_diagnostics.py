"""The diagnostics: right for any plug-in, off the clock, and without effect on a result."""

import json
import math

import plugin_kit
import pytest
import trials
from trials import FRAMEWORKS, SLOW_IN_JAX

import timetrial
from timetrial.runners import dispatch

PLAIN_SGD = {
    "pytorch": """
        def init_optimizer_state(workload, model_params, *unused):
            return {"optimizer": torch.optim.SGD(model_params.parameters(), 0.25)}
    """,
    "jax": """
        def init_optimizer_state(workload, model_params, *unused):
            return optax.sgd(0.25).init(model_params), optax.sgd(0.25).update
    """,
}
POISONED = {
    "pytorch": """
        plain_step = step
        def on_step(workload, global_step):
            on_step.number = global_step + 1
        def step(workload, state, model, batch, rng):
            plain_step(workload, state, model, batch, rng)
            if on_step.number == 13:
                model.embed_tokens.weight.data[0, 0] = float("inf")
            return state, model
    """,
    "jax": """
        plain_step = step
        def on_step(workload, global_step):
            on_step.number = global_step + 1
        def step(workload, state, params, batch, rng):
            state, params = plain_step(workload, state, params, batch, rng)
            if on_step.number == 13:
                params["embed"]["embedding"] = params["embed"]["embedding"].at[0, 0].set(jnp.inf)
            return state, params
    """,
}
EMBEDDING = {"pytorch": "embed_tokens.weight", "jax": "embed/embedding"}


def measured(trial):
    found = json.loads((trial / "diagnostics.json").read_text())
    return {row["step"]: row["layers"] for row in found["measurements"]}


def run(lab, framework, extra=None, **flags):
    if extra is not None:
        flags["submission_path"] = plugin_kit.write(lab.path, framework, extra)
    defaults = {"max_global_steps": None, "budget_steps": 20, "eval_every_steps": 10}
    assert lab.run(framework, **defaults | flags) == 0
    return lab.trial(framework, flags.get("experiment_name", "run"))


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_plain_sgds_update_is_its_rate_times_the_measured_gradient(lab, framework):
    trial = run(lab, framework, PLAIN_SGD[framework])
    assert list(measured(trial)) == [2, 5, 10, 15, 20]
    for layers in measured(trial).values():
        matrices = [sizes for sizes in layers.values() if sizes["weight_rms"] < 0.5]
        assert len(matrices) > 4
        for sizes in matrices:
            assert sizes["update_rms"] == pytest.approx(0.25 * sizes["gradient_rms"], rel=1e-2)
    assert measured(trial)[2][EMBEDDING[framework]]["weight_rms"] == pytest.approx(0.02, rel=0.15)
    assert trials.result(trial)["optimizer_state_bytes"] == 0


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_an_average_for_evals_counts_as_state_and_is_no_update(lab, framework):
    plain = run(lab, framework, experiment_name="plain")
    flags = {"hparams": "ema_decay=0.9", "tuning_ruleset": "external", "eval_every_steps": 1}
    averaged = run(lab, framework, **flags)
    assert measured(averaged) == measured(plain)
    count = trials.result(plain)["provenance"]["parameters"]
    sizes = [trials.result(each)["optimizer_state_bytes"] / count for each in (plain, averaged)]
    assert sizes == pytest.approx([8, 12], abs=0.02)


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize("workload", ["tiny", pytest.param("mnist_resnet", marks=pytest.mark.slow)])
def test_they_change_no_bit_of_a_checkpoint(lab, framework, workload):
    def weights(name, is_on):
        flags = {"experiment_name": name, "diagnostics": is_on, "budget_steps": 4}
        run(lab, framework, **flags, **({} if workload == "tiny" else {"workload": workload}))
        trial = lab.trial(framework, name, workload=workload)
        assert bool(measured(trial)) == is_on
        files = (f for f in trial.glob("checkpoint_4/*.rank0.*") if f.suffix != ".json")
        return {file.name.partition("rank0")[2]: file.read_bytes() for file in files}

    on = weights("on", True)
    assert len(on) >= 2
    assert on == weights("off", False)


def test_a_plug_ins_hooks_and_draws_see_only_its_own_steps(lab):
    extra = """
        import random
        def on_step(workload, global_step):
            seen.append((torch.rand(1).item(), random.random()))
        plain_init = init_optimizer_state
        def init_optimizer_state(workload, model, *rest):
            model.embed_tokens.weight.register_hook(lambda gradient: seen.append("backward"))
            model.embed_tokens.register_forward_hook(lambda m, *_: seen.append(m.training))
            return plain_init(workload, model, *rest)
    """
    run(lab, "pytorch", extra, experiment_name="off", diagnostics=False)
    without = list(plugin_kit.seen)
    trial = run(lab, "pytorch", extra)
    assert plugin_kit.seen == without
    assert without.count("backward") == 20
    assert measured(trial)[10]["embed_tokens.weight"]["gradient_rms"] > 0


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_a_slow_optimizer_has_most_of_the_step(lab, framework):
    extra = """
        import time
        plain_step = step
        def step(*given):
            found = plain_step(*given)
            time.sleep(0.2)
            return found
    """
    trial = run(lab, framework, extra, budget_steps=4)
    assert 0.5 < trials.result(trial)["optimizer_share"] <= 1


def test_the_runners_pass_is_off_the_clock(lab, monkeypatch):
    from timetrial.runners.base.clock import Clock
    from timetrial.runners.trials import diagnostics

    clocks, buckets, switch, sizes = [], set(), Clock.switch, diagnostics.sizes
    monkeypatch.setattr(Clock, "switch", lambda own, to: clocks.append(own) or switch(own, to))
    monkeypatch.setattr(
        diagnostics, "sizes", lambda *a: buckets.add(clocks[-1].bucket) or sizes(*a)
    )
    run(lab, "pytorch")
    assert buckets == {"logging"}


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize(
    "flags", [{"save_intermediate_checkpoints": False}, {"save_checkpoints": False}], ids=str
)
def test_a_divergence_names_its_step_and_its_first_layer(lab, framework, flags, capsys):
    trial = run(lab, framework, POISONED[framework], **flags)
    result = trials.result(trial)
    assert (result["status"], result["steps"]) == ("diverged", 20)
    assert (result["divergence"]["step"], result["divergence"]["layer"]) == (
        13,
        EMBEDDING[framework],
    )
    assert f"Step 13 left the weights of {EMBEDDING[framework]} not" in capsys.readouterr().out
    assert [int(row["global_step"]) for row in trials.rows(trial)] == [1, 10, 20]


def test_a_divergence_that_doesnt_repeat_names_its_eval(lab):
    once = POISONED["pytorch"].replace("== 13", "== 13 and not seen and not seen.append(1)")
    divergence = trials.result(run(lab, "pytorch", once))["divergence"]
    assert divergence["step"] == 20
    assert "weren't finite at the eval of step 20" in divergence["description"]


def test_a_resumed_trial_has_each_measurement_once(lab):
    whole = run(lab, "pytorch", experiment_name="whole")
    run(lab, "pytorch", max_global_steps=12)
    assert measured(run(lab, "pytorch", resume_last_run=True)) == measured(whole)


@pytest.mark.slow
def test_they_reach_load_and_the_report(lab):
    run(lab, "pytorch", experiment_name="sound")
    run(lab, "pytorch", POISONED["pytorch"], experiment_name="broken")
    damaged = run(lab, "pytorch", "", experiment_name="damaged")
    (damaged / "diagnostics.json").write_text('{"measurements": [')
    runs = timetrial.load(lab.path)
    table = runs.trials.set_index("entry")
    assert table.loc["broken", ["diverged_step", "diverged_layer"]].tolist() == [
        13,
        EMBEDDING["pytorch"],
    ]
    assert 0 < table.loc["sound", "optimizer_share"] < 1
    assert math.isnan(table.loc["damaged", "optimizer_state_bytes"])
    row = runs.layers.set_index(["entry", "step", "layer"]).loc["sound", 10, EMBEDDING["pytorch"]]
    stored = measured(lab.trial("pytorch", "sound"))[10][EMBEDDING["pytorch"]]
    assert row[list(stored)].to_dict() == stored

    out = lab.path / "out"
    assert (
        dispatch.main(["score", f"--submission_directory={lab.path}", f"--output_dir={out}"]) == 0
    )
    page = (out / "report.html").read_text()
    for words in (
        "Step 13 left the weights",
        "can&#39;t be read",
        "Share of a step",
        "gradient, RMS",
    ):
        assert words in page
    assert len([*out.glob("figures/layers_*.pdf")]) == 4


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_a_narrower_format_loses_more_of_each_layers_values(lab, framework):
    for mode in ("fp8", "nvfp4"):
        run(lab, framework, precision=mode, experiment_name=mode, budget_steps=2)
    layers = (
        timetrial.load(lab.path)
        .layers.dropna(subset="underflow")
        .pivot(index="layer", columns="entry")
    )
    assert len(layers) >= 4
    assert (layers["underflow", "fp8"] < 0.01).all()
    assert layers["underflow", "nvfp4"].between(0.03, 0.6).all()


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_they_change_nothing_in_fp16_with_narrow_state(lab, framework):
    flags = {"precision": "fp16", "state_precision": "bf16", "weight_precision": "bf16_stochastic"}
    on = run(lab, framework, **flags)
    off = run(lab, framework, experiment_name="off", diagnostics=False, **flags)
    assert trials.losses(on) == trials.losses(off)
    assert trials.result(on)["skipped_steps"] == trials.result(off)["skipped_steps"]
    count = trials.result(on)["provenance"]["parameters"]
    assert trials.result(on)["optimizer_state_bytes"] / count == pytest.approx(4, abs=0.02)
    assert any(sizes["underflow"] is not None for sizes in measured(on)[20].values())


@pytest.mark.parametrize("part", ["gradients", "weights"])
def test_a_measurement_that_fails_leaves_the_trial_alone(lab, part, monkeypatch, capsys):
    from timetrial.runners.backends.pytorch_meter import Meter

    monkeypatch.setattr(Meter, part, lambda *unused: 1 / 0)
    assert trials.result(run(lab, "pytorch"))["status"] == "completed"
    assert capsys.readouterr().err.count("raised ZeroDivisionError") == 1
