"""A model that checkpoints its activations trains as it does without, all in the mode."""

import jax
import numpy as np
import own_workloads
import pytest
import resume_kit
import torch
import trials
from own_workloads import KEY

from timetrial.runners.trials.checks import precision_check
from timetrial.workloads.precision import EVAL_MODES
from timetrial.workloads.pytorch import cpu

# The block has a bare product and a part in fp32, and its input needs no gradient.
PYTORCH = """
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

def pytorch_model():
    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx, block, x, *weights):
            ctx.block, ctx.x, ctx.weights, ctx.draws = block, x, weights, torch.get_rng_state()
            return block(x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad(), torch.random.fork_rng([]):
                torch.set_rng_state(ctx.draws)
                y = ctx.block(ctx.x)
            return None, None, *torch.autograd.grad(y, ctx.weights, gradient)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.norm = nn.Parameter(torch.randn(6, 16)), nn.LayerNorm(16)
            self.up, self.drop, self.exact = nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 2)

        def forward(self, x):
            h = self.drop(self.up(self.norm(x @ self.weight).tanh()))
            with torch.autocast("cpu", enabled=False):
                return h * {exact}.sum(-1, keepdim=True)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.head = {block}, nn.Linear(16, 3)

        def forward(self, x):
            block = self.block
            return self.head({call})

    return {net}
"""
PLAIN = {"block": "Block()", "call": "block(x)", "exact": "self.exact(h.float())", "net": "Net()"}
FORMS = {
    "method": {"call": "checkpoint(block.forward, x, use_reentrant=False)"},
    "reentrant": {"call": "checkpoint(block.forward, x, use_reentrant=True)"},
    "sequential": {"call": "checkpoint_sequential([block, nn.Identity()], 2, x, True)"},
    "nested": {
        "call": "checkpoint(lambda x: checkpoint(block, x, use_reentrant=False), x, "
        "use_reentrant=True)",
        "exact": "checkpoint(self.exact, h.float(), use_reentrant=False)",
    },
    "wrapper": {"block": "wrappers.checkpoint_wrapper(Block())"},
    "whole": {"net": "wrappers.checkpoint_wrapper(Net(), wrappers.CheckpointImpl.NO_REENTRANT)"},
    "by hand": {"call": "ByHand.apply(block.forward, x, *block.parameters())"},
}


def written(folder, **changes):
    return own_workloads.write(folder, "pytorch", PYTORCH.format(**PLAIN | changes))


def gradients_and_flops(path, mode):
    """From a backward pass of the caller's own, as a plug-in's is."""
    workload = own_workloads.build(path, "pytorch", precision=mode)
    model, batch = workload.init_model_fn(KEY), workload.to_device(workload.sample(8))
    workload.begin_call("a step")
    with workload.scaling_loss():
        outputs, _ = own_workloads.outputs(workload, model, batch)
        workload.loss_fn(batch["targets"], outputs)["summed"].backward()
    found = precision_check.audit_model(workload)
    escaping = found["flops_per_example"] * (1 - found["share_in_mode"])
    return [p.grad for p in model[0].parameters()], found["flops_per_example"], escaping


@pytest.mark.parametrize("mode", [*EVAL_MODES, "bf16 with its instructions"])
def test_pytorchs_gradients_are_the_same_bits_in_every_form(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(cpu, "has_bf16", lambda: mode not in EVAL_MODES)
    expected, plain_flops, _ = gradients_and_flops(written(tmp_path), mode[:4])
    for name, changes in FORMS.items():
        found, flops, escaping = gradients_and_flops(written(tmp_path, **changes), mode[:4])
        assert all(map(torch.equal, found, expected)), name
        assert flops >= plain_flops + 2 * (6 * 16 + 16 * 16), name
        # At most the small layer that turns autocast off: two backward, and four forward products.
        assert escaping <= ("bf16" in mode) * 6 * 2 * 16 * 2, name


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fp16", "fp8"])
def test_every_form_keeps_a_mode_below_bf16(tmp_path, mode):
    expected, *_ = gradients_and_flops(written(tmp_path), mode)
    for name, changes in FORMS.items():
        found, *_ = gradients_and_flops(written(tmp_path, **changes), mode)
        assert all(map(torch.equal, found, expected)), name


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fp32", "bf16"])
def test_a_compiled_checkpoint_with_dropout_trains(lab, mode):
    path = written(lab.path, block="nn.Sequential(Block(), nn.Dropout(0.1))", **FORMS["method"])
    assert lab.run("pytorch", workload=path, precision=mode, torch_compile=True) == 0
    first, *_, last = trials.losses(lab.trial("pytorch")).values()
    assert last < first


def test_recomputing_leaves_batch_statistics_that_are_to_stay(tmp_path):
    block = "nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh())"
    workload = own_workloads.build(written(tmp_path, block=block, **FORMS["method"]), "pytorch")
    model, batch = workload.init_model_fn(KEY), workload.to_device(workload.sample(8))
    own_workloads.outputs(workload, model, batch, update_batch_norm=False)[0].sum().backward()
    assert not model[0].block[1].running_mean.any()


@pytest.mark.parametrize("form", ["wrapper", "whole"])
def test_a_wrapper_that_renames_its_weights_resumes(lab, form):
    path = written(lab.path, **FORMS[form])
    resume_kit.assert_resumes_exactly(lab, "pytorch", [5], workload=path, precision="bf16")


JAX = """
class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train)(nn.Dense(16)(x))
        return nn.Dense(16)(nn.Dropout(0.5, deterministic=not train)({tanh}(x)))

class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)({block}(name="block")(x, train))

def jax_model():
    return {net}(8)
"""


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tf32", "bf16"])
@pytest.mark.usefixtures("quick_compiles")
def test_flaxs_gradients_are_the_same(tmp_path, mode):
    def gradients(**parts):
        path = own_workloads.write(tmp_path, "jax", JAX.format(**parts))
        workload = own_workloads.build(path, "jax", precision=mode)
        (params, state), batch = workload.init_model_fn(KEY), workload.to_device(workload.sample(8))

        def loss(params):
            outputs, _ = own_workloads.outputs(workload, (params, state), batch)
            return workload.loss_fn(batch["targets"], outputs)["summed"]

        found = precision_check.audit_model(workload)
        assert found["share_in_mode"] == 1
        return jax.tree.leaves(jax.jit(jax.grad(loss))(params)), found["flops_per_example"]

    expected, plain_flops = gradients(tanh="jnp.tanh", block="Block", net="Net")
    block, net = (f"nn.remat({name}, static_argnums=(2,))" for name in ("Block", "Net"))
    found, flops = gradients(tanh="jax.checkpoint(jnp.tanh)", block=block, net=net)
    assert flops > plain_flops
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)
