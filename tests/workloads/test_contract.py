"""What every family promises. A new one is checked on its last built-in workload, unless
`family_samples.TINY` has a smaller case."""

import dataclasses
from collections.abc import Callable

import built_ins
import cluster_kit
import family_samples
import jax
import models
import numpy as np
import own_workloads
import pytest
import resume_kit
import torch
import trials
from own_workloads import KEY
from trials import FRAMEWORKS, SLOW_IN_JAX

from timetrial.common import trees
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.trials.checks import precision_check
from timetrial.runners.trials.evaluation import Evaluator
from timetrial.submissions import jax_gradients, pytorch_gradients
from timetrial.workloads import families, registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.family import named
from timetrial.workloads.precision import EVAL_MODES


@dataclasses.dataclass
class Case:
    #: Writes a tiny workload named `tiny`, given the lab.
    file: Callable
    #: JAX's parameters, under PyTorch's names and in its layout, given the workload and them.
    in_pytorch: Callable
    #: As `file`, with frozen statistics and no dropout.
    without_batch_effects: Callable
    #: Whether one seed gives both frameworks the same weights.
    is_built_in: bool = False


def digits(lab, *changes):
    text = own_workloads.DIGITS.read_text().replace("target=0.98", "num_validation_examples=13")
    for old, new in (("eval_every_steps=20", "eval_every_steps=5"), *changes):
        assert old in text
        text = text.replace(old, new)
    (lab.path / "tiny.py").write_text(text)
    return lab.path / "tiny.py"


def built_in(name):
    def without_draws(lab):
        keys = named(name).small_case.random_settings
        return family_samples.workload(lab.path, name, dict.fromkeys(keys, 0))

    return Case(
        lambda lab: family_samples.workload(lab.path, name),
        lambda workload, tree: built_ins.in_pytorch(workload, built_ins.flat(tree)),
        without_draws,
        is_built_in=True,
    )


FAMILIES = {
    "user": Case(
        digits,
        lambda workload, params: own_workloads.digits_in_pytorch(params),
        lambda lab: digits(
            lab,
            ("Dropout(0.2", "Dropout(0.0"),
            ("nn.BatchNorm2d(after), ", ""),
            ("BatchNorm(not train", "BatchNorm(True"),
        ),
    ),
    **{task.family.name: built_in(task.family.name) for task in families.built_in().values()},
    "lm": Case(trials.Lab.workload, models.by_name, trials.Lab.workload),
}
pytestmark = pytest.mark.parametrize(
    "family",
    [pytest.param(f, id=n, marks=[pytest.mark.slow] * f.is_built_in) for n, f in FAMILIES.items()],
)
#: The template, with the batch norms that are each rank's own held at their running statistics.
FROZEN = """
_init = init_optimizer_state

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    for layer in model_params.modules() if hasattr(model_params, "modules") else ():
        if hasattr(layer, "running_mean") and workload.task.family.name != "deepspeech":
            layer.eval().train = lambda mode=True: None
    return _init(workload, model_params, model_state, hyperparameters, rng)
"""
#: Sums over two ranks round differently. DeepSpeech has so many ReLUs behind its batch norms that
#: one's input then changes sign, which moves the gradient by far more. So they get no kink.
SMOOTH = {
    "pytorch": "torch.Tensor.relu = torch.Tensor.relu_ = lambda x: x * x.sigmoid()",
    "jax": "jax.nn.relu = jax.nn.silu; jax.clear_caches()",
}


def build(lab, family, framework, file=None, **execution):
    task = registry.find_task(str(file or family.file(lab)))
    data = task.open(task.locate(str(lab.data_dir)))
    return registry.build(task, framework, Execution(**execution), data)


def telling_model(family, workload):
    """Initial weights may have zeros that hide much of a model."""
    if family.is_built_in:
        return workload.with_weights(built_ins.reference_weights(workload, seed=0))
    return workload.init_model_fn(KEY)


def test_both_frameworks_agree(lab, family):
    file = family.without_batch_effects(lab) if family.is_built_in else None
    ours, theirs = (build(lab, family, framework, file) for framework in ("jax", "pytorch"))
    (params, state), (module, _) = ours.init_model_fn(KEY), theirs.init_model_fn(KEY)
    if family.is_built_in:
        named = ((name, p.detach().numpy()) for name, p in module.named_parameters())
        np.testing.assert_equal(
            jax.device_get(built_ins.flat(params)), dict(ours.model.parameters.in_jax(named))
        )
        (params, state), (module, _) = telling_model(family, ours), telling_model(family, theirs)
    else:
        for name, values in family.in_pytorch(ours, params).items():
            module.get_parameter(name).detach().copy_(torch.tensor(values))
    rows, options = ours.sample(8), {"label_smoothing": 0.1, "dropout_rate": 0.0}
    step = jax.jit(jax_gradients.gradients, static_argnums=0)
    loss, grads, _ = step(ours, params, state, ours.to_device(rows), KEY, **options)
    batch = theirs.to_device(rows)
    expected, named, _ = pytorch_gradients.gradients(theirs, module, None, batch, KEY, **options)
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    named = {name: gradient.numpy() for name, gradient in named.items()}
    assert models.distance(family.in_pytorch(ours, grads), named) < 1e-5


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_the_three_modes_are_real(lab, family, framework):
    found = {}
    for mode in EVAL_MODES:
        workload = build(lab, family, framework, precision=mode)
        assert precision_check.measure(workload)["in_band"]
        audited = precision_check.audit_model(workload)
        in_lstm = sum(  # PyTorch's kernel stays fp32 in bf16, to keep the cell state.
            each["share"]
            for each in audited["operators"]
            if "rnn" in each["operator"] and (each["operands"], mode) == ("fp32", "bf16")
        )
        assert audited["share_in_mode"] > 0.8 * (1 - in_lstm)
        batch, model = workload.to_device(workload.sample(8)), telling_model(family, workload)
        outputs = trees.leaves(built_ins.outputs_of(workload, model, batch))[0]
        found[mode] = {"outputs": models.as_numpy(outputs)}
    tf32, bf16 = (models.distance(found[mode], found["fp32"]) for mode in ("tf32", "bf16"))
    assert 5e-5 < tf32 < 1e-3 < bf16 < 2e-2


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=pytest.mark.slow)])
def test_resume_is_exact(lab, family, framework):
    resume_kit.assert_resumes_exactly(lab, framework, workload=family.file(lab), precision="bf16")


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_an_eval_counts_each_example_once(lab, family, framework):
    workload = build(lab, family, framework)
    model, batch = telling_model(family, workload), workload.data.validation.read_fixed(range(13))
    batch = workload.to_device(batch)
    outputs = built_ins.outputs_of(workload, model, batch)
    expected = float(models.mean_loss(workload, outputs, batch))
    rows = []
    for workload.eval_batch_size in (5, 32):
        rows.append(Evaluator(workload, workload.data, Ranks())(model, lambda: None))
        assert rows[-1]["validation/loss"] == pytest.approx(expected, rel=1e-6)
        assert rows[-1]["validation/num_examples"] == 13
    assert rows[0] == pytest.approx(rows[1], rel=1e-5)


def on_two(framework, flags):
    finished = (cluster_kit.jax_hosts if framework == "jax" else cluster_kit.torchrun)(flags)
    assert [each.returncode for each in finished] == [0] * len(finished), finished[0].stdout


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_ranks_match_one(lab, family, framework, monkeypatch):
    plugin = lab.path / "frozen.py"
    template = trials.ROOT / "submissions" / "template" / framework / "submission.py"
    flags = {"workload": family.without_batch_effects(lab), "submission_path": plugin}
    task = registry.find_task(str(flags["workload"]))
    for owner, name in ((torch.Tensor, "relu"), (torch.Tensor, "relu_"), (jax.nn, "relu")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # To be put back.
    smooth = SMOOTH[framework] if task.family.name == "deepspeech" else ""
    plugin.write_text(template.read_text() + FROZEN + smooth)
    assert lab.run(framework, experiment_name="one", **flags) == 0
    on_two(framework, lab.flags(framework, **flags))
    alone = trials.losses(lab.trial(framework, "one"))
    assert trials.losses(lab.trial(framework)) == pytest.approx(alone, rel=1e-5)
    assert alone[10] < alone[1]
    metric = task.metric.column
    one, two = (
        [float(row[metric]) for row in trials.rows(lab.trial(framework, n))] for n in ("one", "run")
    )
    assert two == pytest.approx(one, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_ranks_resume_exactly(lab, family, framework):
    if framework == "jax" and family.is_built_in and family is not FAMILIES["gnn"]:
        pytest.skip("JAX's hosts have no model state of their own. Only graphs are cut by host.")
    flags, trial = lab.flags(framework, workload=family.file(lab)), lab.trial(framework)
    on_two(framework, flags)
    unbroken = resume_kit.ending(trial)
    resume_kit.rewind(trial, 5)
    on_two(framework, [*flags, "--resume_last_run"])
    assert resume_kit.ending(trial) == unbroken
    assert trials.result(trial)["non_standard"] == ["tiny is a custom workload"]
