"""What a user's model may have: state, dropout, frozen and tied weights, and any inputs."""

import json
import textwrap

import jax
import models
import numpy as np
import own_workloads
import plugin_kit
import pytest
import resume_kit
import torch
import trials
from own_workloads import KEY
from trials import FRAMEWORKS, SLOW_IN_JAX

from timetrial.common.errors import UsageError
from timetrial.submissions import jax_gradients, pytorch_gradients
from timetrial.workloads import spec
from timetrial.workloads.spec import ParameterType

TOKENS = """
def split(rows, seed):
    ids = np.random.default_rng(seed).integers(0, 7, (rows, 5))
    mask = np.arange(5) < 1 + np.arange(rows)[:, None] % 5
    return task.Arrays(inputs=ids, mask=mask, targets=np.where(mask, (ids + 1) % 7, -100))
"""
TIED = {
    "pytorch": TOKENS
    + """
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Linear(8, 7, bias=False), nn.Linear(2, 2)
        self.table, self.frozen, self.mix = nn.Embedding(7, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.head.weight = self.table.weight
        self.frozen.requires_grad_(False)

    def forward(self, ids, mask):
        hidden = self.mix(self.frozen(self.table(ids) * mask[..., None]))
        return {"logits": self.head(hidden), "hidden": hidden}

pytorch_model = Tied
""",
    "jax": TOKENS
    + """
class Tied(nn.Module):
    @nn.compact
    def __call__(self, ids, mask):
        table = nn.Embed(7, 8, name="table")
        frozen = jax.lax.stop_gradient(self.param("frozen", nn.initializers.normal(1), (8, 8)))
        hidden = nn.Dense(8, name="mix")((table(ids) * mask[..., None]) @ frozen)
        self.sow("notes", "hidden", hidden)
        return {"logits": table.attend(hidden), "hidden": hidden}

def jax_model():
    return Tied()
""",
}


def built(tmp_path, framework, extra="", rows=8, **execution):
    path = own_workloads.write(tmp_path, framework, extra)
    workload = own_workloads.build(path, framework, **execution)
    return workload, workload.init_model_fn(KEY), workload.to_device(workload.sample(rows))


def gradients(workload, model, batch, **options):
    if isinstance(model[0], dict):
        step = jax.jit(jax_gradients.gradients, static_argnums=0)
        loss, slopes, state = step(workload, *model, batch, KEY, **options)
        return float(loss), [np.asarray(leaf) for leaf in jax.tree.leaves(slopes)], state
    loss, slopes, _ = pytorch_gradients.gradients(workload, *model, batch, KEY, **options)
    return float(loss), [each.numpy().copy() for each in slopes.values()], model[0].state_dict()


def running_mean(state):
    found = state.get("1.running_mean")
    return np.array(state["batch_stats"]["BatchNorm_0"]["mean"] if found is None else found.numpy())


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_the_helper_carries_batch_statistics_through_its_micro_batches(tmp_path, framework):
    workload, model, batch = built(tmp_path, framework, micro_batch_size=4)
    x = workload.sample(8)["inputs"]
    if framework == "jax":
        hidden = x @ model[0]["Dense_0"]["kernel"]
    else:
        hidden = model[0][0](torch.tensor(x).float()).detach().numpy()
    expected = 0.09 * hidden[:4].mean(0) + 0.1 * hidden[4:].mean(0)
    np.testing.assert_allclose(running_mean(gradients(workload, model, batch)[2]), expected, 1e-4)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_batch_statistics_stay_unless_they_are_to_be_updated(tmp_path, framework):
    workload, model, batch = built(tmp_path, framework)
    outputs, state = own_workloads.outputs(workload, model, batch, update_batch_norm=False)
    if framework == "pytorch":
        outputs.sum().backward()
    assert not running_mean(state or model[0].state_dict()).any()


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_evals_get_the_state_that_training_left(lab, framework):
    still = {"tuning_ruleset": "external", "hparams": "learning_rate=0"}
    assert lab.run(framework, workload=own_workloads.write(lab.path, framework), **still) == 0
    losses = [row["validation/loss"] for row in trials.rows(lab.trial(framework))]
    assert len(set(losses)) == len(losses) > 1  # Only the batch statistics can have moved.


def test_jaxs_helper_without_state_refuses_a_model_with_some(tmp_path):
    workload, (params, _), batch = built(tmp_path, "jax")
    with pytest.raises(UsageError, match=r"batch_stats.*jax_gradients.gradients"):
        jax_gradients.loss_and_gradients(workload, params, batch, KEY)
    with pytest.raises(UsageError, match="passed None"):
        own_workloads.outputs(workload, (params, None), batch)


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_the_helper_passes_on_dropout_and_smoothing(tmp_path, framework):
    workload, model, batch = built(tmp_path, framework)

    def loss(**options):
        workload.begin_call("the same step")
        return gradients(workload, model, batch, **options)[0]

    own = loss()
    others = [loss(dropout_rate=0.0), loss(dropout_rate=0.6), loss(label_smoothing=0.3)]
    assert len({own, *others}) == 4
    assert loss() == own == pytest.approx(loss(dropout_rate=0.25))


MASKS = {
    "pytorch": """
class Masks(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.drop = nn.Parameter(torch.ones(64)), nn.Dropout(0.5)

    def forward(self, x):
        return self.drop(self.scale.expand(len(x), 64)).sum(1, keepdim=True) * torch.eye(3)[0]

pytorch_model = Masks
""",
    "jax": """
class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        scale = jnp.broadcast_to(self.param("scale", nn.initializers.ones, 64), (len(x), 64))
        kept = nn.Dropout(0.5, deterministic=not train)(scale)
        return kept.sum(1, keepdims=True) * jnp.eye(3)[0]
""",
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_micro_batch_has_its_own_dropout_mask(tmp_path, framework):
    extra = (
        MASKS[framework] + "def arrays(rows, seed): return np.ones((rows, 6)), np.ones(rows, int)"
    )
    workload, model, batch = built(tmp_path, framework, extra, rows=2, micro_batch_size=1)
    workload.begin_call("a step")
    (slopes,) = gradients(workload, model, batch)[1]
    # A unit is kept in neither, one or both. With one mask it would be in neither or both.
    assert sorted(set(np.round(slopes, 3))) == [0, 1, 2]


def test_each_rank_has_its_own_dropout_masks_and_the_same_global_generator(tmp_path, monkeypatch):
    workload, model, batch = built(tmp_path, "pytorch")
    before, found = torch.get_rng_state(), []
    for rank in (0, 1, 0):
        monkeypatch.setattr("timetrial.workloads.pytorch_devices.rank", lambda rank=rank: rank)
        workload.begin_call("a step")
        found.append(own_workloads.outputs(workload, model, batch)[0])
    assert torch.equal(found[0], found[2]) and not torch.equal(found[0], found[1])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("micro_batch_size", [None, 3])
@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_the_helper_divides_by_the_valid_targets_and_passes_other_keys(
    tmp_path, framework, micro_batch_size
):
    workload, model, batch = built(tmp_path, framework, TIED[framework])
    outputs, _ = own_workloads.outputs(workload, model, batch)
    logits, targets = (
        torch.tensor(models.as_numpy(outputs["logits"])),
        workload.sample(8)["targets"],
    )
    expected = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(targets))
    whole = gradients(workload, model, batch)[1]

    workload, model, batch = built(
        tmp_path, framework, TIED[framework], micro_batch_size=micro_batch_size
    )
    loss, slopes, _ = gradients(workload, model, batch)
    assert loss == pytest.approx(float(expected), rel=1e-5)
    assert models.distance(dict(enumerate(slopes)), dict(enumerate(whole))) < 1e-5


def test_frozen_weights_are_out_of_a_jax_optimizers_reach(tmp_path):
    workload, (params, state), _ = built(tmp_path, "jax", TIED["jax"])
    assert (set(params), jax.tree.map(np.shape, state)) == (
        {"mix", "table"},
        {"frozen_params": {"frozen": (8, 8)}},
    )
    assert workload.model_params_types["table"]["embedding"] == ParameterType.EMBEDDING
    assert workload.is_output_params("table/embedding")


def test_the_output_layer_is_the_one_that_runs_last(tmp_path):
    workload, _, _ = built(tmp_path, "pytorch", TIED["pytorch"])
    assert [name for name in workload.param_shapes if workload.is_output_params(name)] == [
        "head.weight"
    ]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_parameters_get_their_layers_types(framework):
    workload = own_workloads.build(own_workloads.DIGITS, framework)
    found = sorted(kind.name for kind in jax.tree.leaves(workload.model_params_types))
    norms = ["BATCH_NORM_BIAS"] * 2 + ["BATCH_NORM_SCALE"] * 2
    assert found == [*norms, *["BIAS"] * 3, "CONV_WEIGHT", "CONV_WEIGHT", "WEIGHT"]
    assert (workload.model_width, workload.loss_type) == (32, spec.LossType.SOFTMAX_CROSS_ENTROPY)
    assert workload.has_reached_validation_target({"validation/accuracy": 0.98})
    assert not workload.has_reached_validation_target({"validation/accuracy": 0.97})


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize("baseline", ["adamw", "nadamw", "muon", "schedule_free_adamw", "template"])
def test_each_baseline_trains_tied_weights_and_leaves_frozen_ones(lab, framework, baseline):
    path = own_workloads.write(lab.path, framework, TIED[framework])
    flags = {"workload": path, "submission_path": baseline, "precision": "bf16"}
    resume_kit.assert_resumes_exactly(lab, framework, from_steps=[5], **flags)
    trial = lab.trial(framework)
    assert trials.losses(trial)[10] < trials.losses(trial)[1]
    assert trials.result(trial)["non_standard"] == ["tiny is a custom workload"]


def point(lab, **values):
    (lab.path / "point.json").write_text(json.dumps([values]))
    return {"tuning_ruleset": "external", "tuning_search_space": lab.path / "point.json"}


ALGOPERF_STEP = {
    "pytorch": "",
    "jax": """
        def update_params(workload, current_param_container, model_state, batch, optimizer_state,
                          rng, **unused):
            def loss(params):
                logits, new = workload.model_fn(
                    params, batch, model_state, spec.ForwardPassMode.TRAIN, rng, True)
                return workload.loss_fn(batch["targets"], logits)["summed"] / 8, new
            slopes, new = jax.grad(loss, has_aux=True)(current_param_container)
            params = jax.tree.map(lambda p, g: p - 0.1 * g, current_param_container, slopes)
            return optimizer_state, params, new
    """,
}


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_an_algoperf_plugin_runs_unmarked_under_an_observer(lab, framework):
    observer = """
        plain_init = init_optimizer_state
        def init_optimizer_state(workload, model, *rest):
            plain = workload.model_fn
            workload.model_fn = lambda *args, **kwargs: plain(*args, **kwargs)
            return plain_init(workload, model, *rest)
    """
    source = "\n".join(map(textwrap.dedent, (ALGOPERF_STEP[framework], observer)))
    flags = point(lab, dropout_rate=0.3) | {"workload": own_workloads.write(lab.path, framework)}
    assert (
        lab.run(framework, submission_path=plugin_kit.write(lab.path, framework, source), **flags)
        == 0
    )
    trial = lab.trial(framework)
    assert trials.losses(trial)[10] < trials.losses(trial)[1]
    assert trials.result(trial)["non_standard"] == ["tiny is a custom workload"]


@pytest.mark.parametrize(
    ("extra", "change", "mark"),
    [
        ("", "model[1].running_var.mul_(2)", "the model's state changed before the clock started"),
        ("", "model[1].eps = 1", "the model computed something else"),
        ("", "model[2] = torch.nn.ReLU()", "an eval computed something else"),
        (TIED["pytorch"], "model.requires_grad_()", "weights that the workload freezes"),
    ],
    ids=["statistics", "setting", "layer", "frozen"],
)
def test_a_plugin_that_alters_the_model_is_marked(lab, extra, change, mark):
    source = f"""
        plain_init = init_optimizer_state
        def init_optimizer_state(workload, model, *rest):
            {change}
            return plain_init(workload, model, *rest)
    """
    flags = {"workload": own_workloads.write(lab.path, "pytorch", extra)}
    assert (
        lab.run("pytorch", submission_path=plugin_kit.write(lab.path, "pytorch", source), **flags)
        == 0
    )
    assert mark in "; ".join(trials.result(lab.trial("pytorch"))["non_standard"])


def test_what_changes_or_misses_a_model_is_marked(lab):
    extra = "def pytorch_loss(outputs, targets): return (outputs[:, 0] - targets) ** 2"
    path = own_workloads.write(
        lab.path, "pytorch", extra, loss=None, metric="task.Metric('loss', False)"
    )
    flags = point(lab, label_smoothing=0.1, dropout_rate=0.1)
    assert lab.run("pytorch", workload=path, micro_batch_size=4, **flags) == 0
    assert trials.result(lab.trial("pytorch"))["non_standard"][1:] == [
        "label_smoothing has no effect, since the model has a loss that doesn't take it",
        "micro-batches change the model's batch statistics",
    ]


@pytest.mark.slow
def test_a_pmap_plugin_gets_a_device_axis_on_its_model_state(lab):
    source = """
        import functools
        @functools.partial(jax.pmap, axis_name="batch", static_broadcasted_argnums=0)
        def mapped(workload, params, state, batch, rng):
            def loss(params):
                logits, new = workload.model_fn(
                    params, batch, state, spec.ForwardPassMode.TRAIN, rng, True, 0.1)
                return workload.loss_fn(batch["targets"], logits)["summed"] / 8, new
            slopes, new = jax.grad(loss, has_aux=True)(params)
            slopes = jax.lax.psum(slopes, "batch")
            return jax.tree_map(lambda p, g: p - 0.1 * g, params, slopes), new
        def update_params(workload, current_param_container, model_state, batch, rng, **unused):
            keys = jax.random.split(rng, jax.local_device_count())
            params, new = mapped(workload, current_param_container, model_state, batch, keys)
            return None, params, new
    """
    flags = {"workload": own_workloads.write(lab.path, "jax"), "precision": "bf16"}
    flags["submission_path"] = plugin_kit.write(lab.path, "jax", source)
    resume_kit.assert_resumes_exactly(lab, "jax", from_steps=[5], **flags)


@pytest.mark.parametrize("made_at", ["init", "later"])
def test_an_average_of_the_model_and_its_buffers_resumes_unmarked(lab, made_at):
    source = f"""
        from torch.optim.swa_utils import AveragedModel
        plain_init, plain_step = init_optimizer_state, step
        def init_optimizer_state(workload, model, *rest):
            state = plain_init(workload, model, *rest) | {{"model": model}}
            state["means"] = model[1].running_mean
            if {made_at == "init"}:
                state["average"] = AveragedModel(model, use_buffers=True)
            return state
        def step(workload, state, params, batch, rng):
            plain_step(workload, state, state["model"], batch, rng)
            assert state["means"] is state["model"][1].running_mean
            if "average" not in state:
                state["average"] = AveragedModel(state["model"], use_buffers=True)
            state["average"].update_parameters(state["model"])
            return state, state["model"]
        def prepare_for_eval(optimizer_state, **unused):
            return optimizer_state, optimizer_state["average"].module, None
    """
    flags = {"workload": own_workloads.write(lab.path, "pytorch"), "precision": "bf16"}
    flags["submission_path"] = plugin_kit.write(lab.path, "pytorch", source)
    resume_kit.assert_resumes_exactly(lab, "pytorch", from_steps=[5], **flags)
    assert trials.result(lab.trial("pytorch"))["non_standard"] == ["tiny is a custom workload"]


@pytest.mark.parametrize("draw", ["rng.normal()", "float(torch.randn(()))"])
def test_augmented_items_resume_exactly(lab, draw):
    extra = f"""
        def split(rows, seed):
            items = list(zip(*arrays(rows, seed)))
            return task.Items(items, lambda item, rng: (item[0] + {draw}, item[1]))
    """
    path = own_workloads.write(lab.path, "pytorch", extra)
    resume_kit.assert_resumes_exactly(lab, "pytorch", workload=path)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tf32", "bf16"])
def test_a_compiled_model_trains_as_an_uncompiled_one(lab, mode):
    path = own_workloads.write(lab.path, "pytorch", "DROPOUT = 0.0")
    for name in (False, True):
        assert (
            lab.run(
                "pytorch", workload=path, precision=mode, torch_compile=name, experiment_name=name
            )
            == 0
        )
    eager, compiled = (trials.losses(lab.trial("pytorch", name)) for name in ("False", "True"))
    assert compiled == pytest.approx(eager, rel=1e-3)
    assert trials.result(lab.trial("pytorch", "True"))["non_standard"] == [
        "tiny is a custom workload"
    ]


@pytest.mark.slow
def test_fsdp_and_micro_batches_on_two_devices_train_as_one_does(lab):
    path = own_workloads.write(lab.path, "jax", TIED["jax"])
    assert lab.run("jax", workload=path, precision="bf16", experiment_name="one") == 0
    flags = lab.flags("jax", workload=path, precision="bf16", sharding="fsdp", micro_batch_size=3)
    done = trials.timetrial("run", *flags, env={"JAX_NUM_CPU_DEVICES": "2"})
    assert done.returncode == 0, done.stderr
    alone = trials.losses(lab.trial("jax", "one"))
    assert trials.losses(lab.trial("jax")) == pytest.approx(alone, rel=1e-3)
