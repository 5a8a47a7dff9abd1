import functools

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from trials import FRAMEWORKS

from timetrial.common.errors import UsageError
from timetrial.runners.trials.checks import precision_check
from timetrial.workloads import precision, probe
from timetrial.workloads.families.lm import pytorch_plain
from timetrial.workloads.precision import EVAL_MODES
from timetrial.workloads.pytorch import cpu, rounding

BANDS = {"fp32": (0, 1.5e-6), "tf32": (1e-4, 1e-3), "bf16": (1e-3, 1e-2)}
# Three for each of the four dense layers of two blocks and for the head: forward, and two backward.
DENSE_MATMULS = 3 * (4 * 2 + 1)


def set_up(framework, mode, **execution):
    workload = models.build(framework, precision=mode, **execution)
    params = workload.with_weights(models.reference_weights(models.SMALL, 7))[0]
    return workload, params, workload.to_device(models.batch(models.SMALL, 4, 8))


@functools.cache
def step(framework, mode):
    return models.forward_and_backward(*set_up(framework, mode))


@functools.cache
def exact_gradients():
    """Of the model that shares no layer with ours, in float64 but for its RoPE's input."""
    model = pytorch_plain.Transformer(models.SMALL)
    model.load_state_dict(
        {k: torch.tensor(v) for k, v in models.reference_weights(models.SMALL, 7)}
    )
    tokens = torch.tensor(models.tokens(models.SMALL, 4, 8))
    torch.nn.functional.cross_entropy(model.double()(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
    return {name: p.grad.numpy() for name, p in model.named_parameters()}


def dtype_name(array):
    return str(array.dtype).removeprefix("torch.")


@pytest.mark.parametrize("mode", EVAL_MODES)
@pytest.mark.parametrize("framework", FRAMEWORKS)
class TestEachMode:
    def test_only_the_logits_leave_fp32(self, framework, mode):
        loss, logits, gradients = step(framework, mode)
        assert dtype_name(logits) == ("bfloat16" if mode == "bf16" else "float32")
        assert {dtype_name(array) for array in (loss, *gradients.values())} == {"float32"}

    def test_the_loss_is_computed_in_fp32_not_just_returned_in_it(self, framework, mode):
        loss, logits, _ = step(framework, mode)
        exact = models.as_numpy(logits).astype(np.float64)
        targets = models.tokens(models.SMALL, 4, 8)[:, 1:, None]
        expected = np.log(np.exp(exact).sum(-1)) - np.take_along_axis(exact, targets, -1)[..., 0]
        # XLA may hand the loss the logits before they are rounded, so the test hands them over.
        workload, _, batch = set_up(framework, mode)
        per_token = workload.loss_fn(batch["targets"], logits)["per_example"]
        np.testing.assert_allclose(models.as_numpy(per_token), expected, atol=5e-6)
        assert float(loss) == pytest.approx(expected.mean(), abs=2e-3)

    def test_the_measured_error_tells_the_modes_apart(self, framework, mode):
        measured = precision_check.measure(models.build(framework, precision=mode))
        low, high = BANDS[mode]
        assert low < measured["matmul_error"] < high
        assert measured["eval_matmul_error"] < BANDS["fp32"][1]
        assert measured["mode"] == mode

    def test_gradients_are_as_far_from_float64s_as_the_mode_allows(self, framework, mode):
        low, high = {"fp32": (1e-8, 1e-5), "tf32": (1e-4, 5e-3), "bf16": (1e-3, 5e-2)}[mode]
        assert low < models.distance(step(framework, mode)[2], exact_gradients()) < high


class Calls(TorchDispatchMode):
    """The tensor arguments of each operator that runs."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [arg.detach().clone() for arg in args if isinstance(arg, torch.Tensor)]
        self.seen.append((func.overloadpacket.__name__, tensors))
        return func(*args, **(kwargs or {}))

    def of(self, *parts):
        return [tensors for name, tensors in self.seen if any(part in name for part in parts)]


def mantissa_bits(tensor):
    used = np.bitwise_or.reduce(tensor.float().numpy().view(np.uint32), axis=None) | 2**23
    return 23 - (int(used) & -int(used)).bit_length() + 1


@pytest.mark.parametrize("mode", EVAL_MODES)
def test_pytorch_runs_each_operator_in_the_tables_dtype(mode):
    workload, model, batch = set_up("pytorch", mode)
    residuals = []
    for block in model.layers:
        block.register_forward_hook(lambda _, __, output: residuals.append(output.dtype))
    with Calls() as calls:
        models.forward_and_backward(workload, model, batch)

    matmuls = [tensors for name, tensors in calls.seen if name == "mm"]
    assert len(matmuls) == DENSE_MATMULS
    bits = {mantissa_bits(operand) for operands in matmuls for operand in operands}
    assert bits == {{"fp32": 23, "tf32": 10, "bf16": 7}[mode]}
    assert residuals == [torch.float32] * 2
    assert {tensors[0].dtype for tensors in calls.of("softmax", "sqrt", "norm")} == {torch.float32}
    attention = calls.of("scaled_dot_product")
    assert len(attention) == 4
    assert {mantissa_bits(tensors[0]) for tensors in attention} == {7 if mode == "bf16" else 23}
    # A CPU with no bf16 instructions multiplies the same operands in its fp32 units.
    dtype = torch.bfloat16 if mode == "bf16" and cpu.has_bf16() else torch.float32
    assert {tensors[0].dtype for tensors in matmuls} == {dtype}


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize("mode", EVAL_MODES)
def test_jax_traces_each_operator_in_the_tables_dtype(mode):
    workload, params, batch = set_up("jax", mode)
    loss = jax.grad(
        lambda p: models.mean_loss(workload, models.logits_of(workload, p, batch), batch)
    )
    traced = list(equations(jax.make_jaxpr(loss)(params).jaxpr))

    dots = [each for each in traced if each.primitive.name == "dot_general"]
    dense = [dot for dot in dots if not dot.params["dimension_numbers"][1][0]]
    assert len(dense) == DENSE_MATMULS
    operands = {operand.aval.dtype for dot in dense for operand in dot.invars}
    assert operands == {jnp.dtype(jnp.bfloat16 if mode == "bf16" else jnp.float32)}
    assert {dot.outvars[0].aval.dtype for dot in dense} == {jnp.dtype(jnp.float32)}
    statistics = [each for each in traced if each.primitive.name in ("exp", "log", "rsqrt", "sqrt")]
    assert {each.outvars[0].aval.dtype for each in statistics} == {jnp.dtype(jnp.float32)}
    if mode == "fp32":
        assert {dot.params["precision"] for dot in dots} == {(jax.lax.Precision.HIGHEST,) * 2}
    roundings = [each for each in traced if each.primitive.name == "reduce_precision"]
    to_tf32 = [each for each in roundings if each.params["mantissa_bits"] == 10]
    assert len(to_tf32) == (DENSE_MATMULS if mode == "tf32" else 0)


def test_the_two_tf32_emulations_round_alike():
    ties = [1 + 2**-11, 1 + 3 * 2**-11, -1 - 2**-11]
    edges = [0.0, np.inf, -np.inf, np.nan, np.finfo(np.float32).max]
    x = np.array([*ties, *edges, *np.random.RandomState(0).standard_normal(1000)], np.float32)
    rounded = rounding.to_bits(torch.from_numpy(x), 10).numpy()
    np.testing.assert_array_equal(rounded, jax.lax.reduce_precision(x, 8, 10))
    assert rounded[:3].tolist() == [1, 1 + 2**-9, -1]


@pytest.mark.parametrize(
    ("platform", "has_tf32", "realisations"),
    [
        ("cpu", False, ["ieee_fp32", "emulated_tf32", "bf16"]),
        ("gpu", False, ["ieee_fp32", "emulated_tf32", "emulated_bf16"]),
        ("gpu", True, ["ieee_fp32", "tf32", "bf16"]),
        ("tpu", False, ["bf16x6", "bf16x3", "bf16"]),
    ],
)
def test_each_device_realises_the_modes_in_its_own_way(platform, has_tf32, realisations):
    assert [
        precision.policy_for(mode, platform, has_tf32).realisation for mode in EVAL_MODES
    ] == realisations


def test_a_matmul_outside_its_band_is_refused_or_on_an_unconfirmed_device_recorded(
    monkeypatch, capsys
):
    workload = models.build("pytorch", precision="fp32")
    monkeypatch.setattr(workload, "matmul", lambda a, b, policy: a.astype(np.float16) @ b)
    with pytest.raises(UsageError, match=r"fp32 matmul .* relative error of 2.1e-04"):
        precision_check.measure(workload)

    monkeypatch.setattr(probe, "CONFIRMED_PLATFORMS", ())
    measured = precision_check.measure(workload)
    assert (measured["in_band"], measured["bands_confirmed"]) == (False, False)
    assert "warning: a fp32 matmul" in capsys.readouterr().err


def test_a_plugins_autocast_block_does_not_change_the_mode():
    workload, model, batch = set_up("pytorch", "fp32")
    with torch.autocast("cpu", torch.bfloat16):
        logits = models.logits_of(workload, model, batch)
    assert torch.equal(logits, step("pytorch", "fp32")[1])
