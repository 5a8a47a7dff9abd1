"""A loss that sees the model, the batch and randomness."""

import os
import subprocess
import sys

import cluster_kit
import own_workloads
import pytest
import resume_kit
import trials
from own_workloads import KEY
from trials import FRAMEWORKS, SLOW_IN_JAX

from timetrial.common.errors import UsageError
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.trials.checks import precision_check
from timetrial.runners.trials.evaluation import Evaluator
from timetrial.workloads import registry, spec

DATA = """
def split(rows, seed):
    x, _ = arrays(rows, seed)
    return task.Arrays(a=x, b=x + 0.3 * arrays(rows, seed + 2)[0])
"""
MODELS = {
    "pytorch": """
def pytorch_model():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6))
""",
    "jax": """
import optax

def jax_model():
    return nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(6)])
""",
}
NOISY = {
    "pytorch": """
def pytorch_objective(model, batch):
    noise = torch.randn_like(batch["a"])
    return (model(batch["a"] + noise) - noise).square().mean(1)
""",
    "jax": """
def jax_objective(model, batch, key):
    noise = jax.random.normal(key, batch["a"].shape)
    return jnp.square(model(batch["a"] + noise) - noise).mean(1)
""",
}
CONTRASTIVE = {
    "pytorch": """
def pytorch_objective(model, batch):
    logits = model(batch["a"] + 0.1 * torch.randn_like(batch["a"])) @ model(batch["b"]).T
    labels = torch.arange(len(logits))
    return nn.functional.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels
""",
    "jax": """
def jax_objective(model, batch, key):
    noise = jax.random.normal(key, batch["a"].shape)
    logits = model(batch["a"] + 0.1 * noise) @ model(batch["b"]).T
    labels = jnp.arange(len(logits))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses, logits.argmax(1) == labels
""",
}
MATCHES = (
    "def metrics(outputs, targets): return {'matched': outputs.mean(), 'rows': len(outputs)}\n"
)
#: The balancing term is computed inside the model, as Hugging Face's mixtures of experts do.
EXPERTS = """
class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 4), nn.Linear(6, 24)

    def forward(self, x):
        shares = self.router(x).softmax(1)
        mixed = (shares[..., None] * self.experts(x).view(-1, 4, 6)).sum(1)
        return mixed, shares.mean(0).square().sum()

pytorch_model = Experts

def pytorch_objective(model, batch):
    mixed, balance = model(batch["a"])
    return (mixed - batch["b"]).square().mean(1) + 5 * balance * model.training
"""
LOSS = {"metric": "task.Metric('loss', higher_is_better=False)", "loss": None}


def written(folder, framework, objective, **settings):
    source = objective if isinstance(objective, str) else objective[framework]
    return own_workloads.write(
        folder, framework, DATA + MODELS[framework] + source, **LOSS | settings
    )


def evaluated(workload, model):
    return Evaluator(workload, workload.data, Ranks())(model, lambda: None)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_evals_repeat_and_each_training_pass_draws_anew(tmp_path, framework):
    workload = own_workloads.build(written(tmp_path, framework, NOISY), framework)
    model, batch = workload.init_model_fn(KEY), workload.to_device(workload.sample(8))
    first = evaluated(workload, model)
    workload.begin_call("a step")
    passes = [own_workloads.outputs(workload, model, batch, rng=KEY + n)[0] for n in (0, 1)]
    assert (passes[0] != passes[1]).all()
    workload.eval_batch_size = 5  # As a plug-in may ask.
    assert evaluated(workload, model) == first
    same = workload.data.validation.read_fixed(range(8))
    losses = [workload.eval_whole_batch(model, same, seed)["loss"] for seed in (0, 1)]
    assert (losses[0] != losses[1]).all()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_eval_takes_the_declared_batches_and_repeats_no_example(tmp_path, framework):
    library = {"pytorch": "model, batch", "jax": "model, batch, key"}[framework]
    source = f"def {framework}_objective({library}): "
    source += "return 0 * model(batch['a'])[:, 0] + len(batch['a'])"
    workload = own_workloads.build(written(tmp_path, framework, source), framework)
    row = evaluated(workload, workload.init_model_fn(KEY))
    assert row["validation/loss"] == pytest.approx((8 * 8 + 8 * 8 + 5 * 5) / 21)


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize("mode", ["tf32", "bf16"])
def test_the_mode_covers_the_objectives_own_products(tmp_path, framework, mode):
    path = written(tmp_path, framework, CONTRASTIVE)
    found = precision_check.audit_model(own_workloads.build(path, framework, precision=mode))
    assert found["share_in_mode"] == 1
    layers = 2 * 2 * (2 * 6 * 16 + 3 * 16 * 6)  # The inputs need no gradient.
    assert found["flops_per_example"] == layers + 3 * 2 * 6 * 4


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_a_plug_in_that_calls_model_fn_and_loss_fn_trains_and_resumes(lab, framework):
    path = written(lab.path, framework, CONTRASTIVE[framework] + MATCHES)
    flags = {"workload": path, "submission_path": "template", "precision": "bf16"}
    resume_kit.assert_resumes_exactly(lab, framework, from_steps=(5,), **flags)
    last = trials.rows(lab.trial(framework))[-1]
    assert float(last["validation/rows"]) == 21
    assert 0 < float(last["validation/matched"]) < 1
    assert trials.result(lab.trial(framework))["non_standard"] == ["tiny is a custom workload"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "objective", "flags", "is_shared"),
    [
        ("jax", CONTRASTIVE, {}, True),
        ("pytorch", CONTRASTIVE, {}, True),
        ("pytorch", CONTRASTIVE, {"torch_compile": True}, True),
        ("pytorch", EXPERTS, {}, False),
    ],
    ids=["jax", "pytorch", "compiled", "experts"],
)
def test_a_coupled_loss_is_the_same_on_two_ranks(lab, framework, objective, flags, is_shared):
    if flags:  # Compiled code draws other numbers.
        objective = objective[framework].replace("0.1 *", "0 *")
    flags = flags | {"workload": written(lab.path, framework, objective)}
    assert lab.run(framework, experiment_name="one", workload=flags["workload"]) == 0
    start = cluster_kit.jax_hosts if framework == "jax" else cluster_kit.torchrun
    finished = start(lab.flags(framework, **flags))
    assert [each.returncode for each in finished] == [0] * len(finished), finished[0].stdout
    alone = trials.losses(lab.trial(framework, "one"))
    assert trials.losses(lab.trial(framework)) == pytest.approx(alone, rel=1e-5)
    assert alone[10] < alone[1]
    assert ("every rank runs it on the whole batch" not in finished[0].stdout) == is_shared
    unbroken = resume_kit.ending(lab.trial(framework))
    resume_kit.rewind(lab.trial(framework), 5)
    start([*lab.flags(framework, **flags), "--resume_last_run"])
    assert resume_kit.ending(lab.trial(framework)) == unbroken


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_micro_batches_are_refused_only_if_examples_are_coupled(lab, capsys, framework):
    flags = {"micro_batch_size": 4, "max_global_steps": 1}
    assert lab.run(framework, workload=written(lab.path, framework, CONTRASTIVE), **flags) == 2
    assert "micro-batches would change the loss" in capsys.readouterr().err
    assert lab.run(framework, workload=written(lab.path, framework, NOISY), **flags) == 0


@pytest.mark.slow
def test_a_coupled_loss_is_refused_one_devices_share(tmp_path):
    program = f"""
import jax, own_workloads
workload = own_workloads.build({str(written(tmp_path, "jax", CONTRASTIVE))!r}, "jax")
model, batch = jax.device_get(workload.init_model_fn([0, 0])), workload.sample(8)
shares = jax.tree.map(lambda x: x.reshape(2, 4, -1), batch)
jax.pmap(lambda share: own_workloads.outputs(workload, model, share)[0])(shares)
"""
    search_path = os.pathsep.join(sys.path)
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": search_path}
    ran = subprocess.run([sys.executable, "-P", "-c", program], env=variables, capture_output=True)
    assert b"it would see only one device's" in ran.stderr


def test_another_eval_batch_size_needs_its_own_target(tmp_path):
    written(tmp_path, "pytorch", CONTRASTIVE, target=0.5)
    targets = []
    for size in (8, 16):
        (tmp_path / "mine.toml").write_text(f'base = "tiny.py"\neval_batch_size = {size}')
        targets.append(registry.find_task(str(tmp_path / "mine.toml")).target)
    assert targets == [0.5, None]


def test_a_term_that_couples_examples_only_in_training_is_found(tmp_path):
    assert own_workloads.build(
        written(tmp_path, "pytorch", EXPERTS), "pytorch"
    ).model.couples_examples


TOLD = {
    "pytorch": """
class Told(nn.Linear):
    def forward(self, x, training=False):
        return 0 * super().forward(x)[:, 0] + training

def pytorch_model(): return Told(6, 1)
def pytorch_objective(model, batch): return model(batch["a"]) + 2 * model.training
""",
    "jax": """
class Told(nn.Module):
    @nn.compact
    def encode(self, x, train=False):
        return 0 * nn.Dense(1)(x)[:, 0] + train

def jax_model(): return Told()
def jax_objective(model, batch, key, train): return model.encode(batch["a"]) + 2 * train
""",
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_model_and_the_objective_are_told_the_mode(tmp_path, framework):
    workload = own_workloads.build(written(tmp_path, framework, TOLD), framework)
    model, batch = workload.init_model_fn(KEY), workload.to_device(workload.sample(2))
    found = [
        own_workloads.outputs(workload, model, batch, mode)[0] for mode in spec.ForwardPassMode
    ]
    assert [each.tolist() for each in found] == [[3, 3], [0, 0]]


@pytest.mark.parametrize(
    ("framework", "source", "message"),
    [
        ("pytorch", NOISY["pytorch"].replace("mean(1)", "mean()"), "a loss for each example"),
        ("jax", NOISY["jax"].replace("mean(1)", "mean()"), "a loss for each example"),
        (
            "jax",
            NOISY["jax"].replace("jax.random.normal(key, ", "np.random.normal(size="),
            "its `key`",
        ),
        ("pytorch", NOISY["pytorch"] + "def pytorch_loss(outputs, targets): ...", "Keep one"),
        ("pytorch", NOISY["pytorch"].replace('"a"', '"c"'), "line .*pytorch_objective, given a "),
        (
            "jax",
            NOISY["jax"] + "def jax_model(): "
            "return nn.Sequential([nn.Dense(6), nn.Dropout(0.5, deterministic=False)])",
            "would stay in training mode in evals",
        ),
    ],
    ids=["mean", "mean in jax", "numpy", "two losses", "key", "dropout"],
)
def test_mistakes_are_named(tmp_path, framework, source, message):
    with pytest.raises(UsageError, match=message):
        own_workloads.build(written(tmp_path, framework, source), framework)


@pytest.mark.parametrize(
    "loss",
    ["outputs[:, 0] + torch.rand(len(outputs))", "(outputs @ outputs.T).logsumexp(1)"],
    ids=["noise", "contrast"],
)
def test_a_plain_loss_that_needs_an_objective_is_told_so(lab, capsys, loss):
    source = f"def pytorch_loss(outputs, targets): return {loss}"
    assert (
        lab.run("pytorch", workload=own_workloads.write(lab.path, "pytorch", source, **LOSS)) == 2
    )
    assert "define pytorch_objective(model, batch)" in capsys.readouterr().err


@pytest.mark.slow
def test_the_diffusion_example_reaches_its_target(lab):
    path = trials.ROOT / "examples/workloads/diffusion.py"
    assert lab.run("pytorch", workload=path, batch_size=None, max_global_steps=1000) == 0
    trial = lab.trial("pytorch", workload="diffusion")
    assert trials.result(trial)["status"] == "reached"
    assert trials.losses(trial)[1] > 0.9
