"""The 8 and 4-bit arithmetic, against ml_dtypes, torchao, Qwix and the other framework."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from trials import FRAMEWORKS

from timetrial.workloads import formats, precision, probe
from timetrial.workloads.formats import RECIPES, Cast
from timetrial.workloads.jax import quantised as jax_quantised
from timetrial.workloads.jax import quantiser as jax_quantiser
from timetrial.workloads.pytorch import cpu, quantised, quantiser

DTYPES = {
    formats.FP16: np.float16,
    formats.E5M2: ml_dtypes.float8_e5m2,
    formats.E4M3: ml_dtypes.float8_e4m3fn,
    formats.E2M1: ml_dtypes.float4_e2m1fn,
}


def normal(*shape, seed=0):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def in_bf16(x):
    return np.asarray(x).astype(ml_dtypes.bfloat16).astype(np.float32)


def error(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _in_jax(x, cast, axes, seed):
    tally = []
    values, scale = jax_quantiser.quantise(x, cast, axes, seed, tally)
    return values * scale, tally[0]


def rounded(framework, x, cast, axes=(1,), seed=0):
    """The values, and the counts of those that aren't zero, become zero and are clipped."""
    if framework == "jax":
        values, tally = _in_jax(x, cast, axes, np.uint32(seed))
    else:
        tally = torch.zeros(3)
        values = torch.mul(*quantiser.quantise(torch.tensor(x), cast, axes, seed, tally))
    return np.asarray(values), np.asarray(tally).tolist()


@pytest.mark.parametrize("to", DTYPES, ids=lambda to: to.name)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_value_and_every_tie_rounds_as_in_ml_dtypes(framework, to):
    bits = ml_dtypes.finfo(DTYPES[to]).bits
    codes = np.arange(2**bits, dtype=np.uint16 if bits > 8 else np.uint8)
    values = codes.view(DTYPES[to]).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    assert values.max() == to.largest
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    expected = x.astype(DTYPES[to]).astype(np.float32)
    beyond = np.float32([1.5 * to.largest, -1e30, np.nan])
    found, _ = rounded(framework, np.concatenate([x, beyond]), Cast(to))
    np.testing.assert_array_equal(found, [*expected, to.largest, -to.largest, np.nan])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_power_of_two_scale_is_the_least_that_clips_nothing(framework):
    x = np.zeros((4, 32), np.float32)
    x[:3, 0], x[:3, 1] = (448, np.nextafter(np.float32(448), np.inf), 448 / 2**40), 2.0**-9
    x[2, 1] /= 2**40
    found, tally = rounded(framework, x, RECIPES["mxfp8"].input)
    assert found[:, 1].tolist() == [2.0**-9, 0, 2.0**-49, 0]
    assert tally == [6, 1, 0]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_values_beyond_the_range_and_below_it_are_counted(framework):
    x = np.float32([[0, 1e-9, 1, 65504, 7e4, -1e6]])
    assert rounded(framework, x, Cast(formats.FP16))[1] == [5, 1, 2]


CASTS = {cast: name for name, recipe in RECIPES.items() for cast in recipe.casts.values()}


@pytest.mark.slow
@pytest.mark.parametrize("cast", CASTS, ids=CASTS.values())
def test_the_frameworks_round_ragged_blocks_alike_and_keep_zeros_and_nans(cast):
    x = normal(21, 40, 3) * np.exp(3 * normal(21, 40, 3, seed=1))
    axes = (0, 1) if cast.is_square else (1,)
    (ours, counts), (theirs, same) = (rounded(each, x, cast, axes, 7) for each in FRAMEWORKS)
    np.testing.assert_allclose(ours, theirs, rtol=3e-7)
    assert counts == same
    for framework in FRAMEWORKS:
        assert not rounded(framework, 0 * x, cast, axes)[0].any()
        for bad in (np.nan, np.inf):
            x[3, 3, 0] = bad
            assert not np.isfinite(rounded(framework, x, cast, axes)[0][3, 3, 0])
        x[3, 3, 0] = 0


def test_stochastic_rounding_is_unbiased_and_its_errors_are_uncorrelated():
    cast, x = Cast(formats.E2M1, is_stochastic=True), np.full((16, 16), 2.25, np.float32)
    x[0, :4] = (6, -6, 0, 1.5)
    draws = np.stack([rounded("pytorch", x, cast, seed=seed)[0] for seed in range(1000)])
    assert (draws[:, 0, :4] == x[0, :4]).all()
    errors = (draws - x)[:, 1:]
    assert set(np.unique(errors)) == {-0.25, 0.75}
    assert abs(errors.mean()) < 0.005
    for axes in (1, 2, (1, 2)):
        sums = errors.sum(axes)
        assert sums.var() == pytest.approx(0.1875 * errors.size / sums.size, rel=0.2)


def test_the_hadamard_transform_spreads_an_outlier_and_keeps_the_product():
    a, b = normal(20, 3), normal(20, 5, seed=1)
    ours = [quantiser.hadamard(torch.tensor(x), 16).numpy() for x in (a, b)]
    np.testing.assert_allclose(ours[0].T @ ours[1], a.T @ b, atol=1e-5)
    np.testing.assert_allclose(jax_quantiser.hadamard(a.T, 16, axis=1).T, ours[0], atol=1e-6)
    assert (quantiser.hadamard(torch.eye(16), 16).abs() == 0.25).all()


X, WEIGHT, GRADIENT = normal(64, 96), normal(128, 96, seed=1), in_bf16(normal(64, 128, seed=2))
EXACT = (X @ WEIGHT.T, GRADIENT @ WEIGHT, GRADIENT.T @ X)


def pytorch_products(layer):
    x, weight = torch.tensor(X, requires_grad=True), torch.nn.Parameter(torch.tensor(WEIGHT))
    y = layer(x, weight).float()
    y.backward(torch.tensor(GRADIENT))
    return y.detach().numpy(), x.grad.numpy(), weight.grad.numpy()


def jax_products(layer):
    @jax.jit
    def products(x, kernel, gradient):
        y, pull_back = jax.vjp(lambda *given: layer(*given).astype(jnp.float32), x, kernel)
        return y, *pull_back(gradient)

    y, by_input, by_kernel = map(np.asarray, products(X, WEIGHT.T, GRADIENT))
    return y, by_input, by_kernel.T


def products(framework, mode, seed=0):
    policy = precision.policy_for(mode, "cpu", has_tf32=False)
    if framework == "jax":
        run = jax_quantised.Pass(policy, np.uint32([0, seed]))
        return jax_products(lambda x, kernel: jax_quantised.linear(x, kernel, run))
    with quantised.during(quantised.Pass(str(seed))):
        return pytorch_products(lambda x, weight: quantised.linear(x, weight, policy))


def assert_same_but_for_bf16(ours, oracle):
    """Our result and the input's gradient are bf16. A tie may go the other way in a few."""
    assert error(ours[0], in_bf16(oracle[0])) < 2e-4
    assert error(ours[1], in_bf16(oracle[1])) < 2e-4
    assert error(ours[2], oracle[2]) < 1e-6


@pytest.fixture
def in_fp32_units(monkeypatch):
    monkeypatch.setattr(cpu, "has_bf16", lambda: False)


@pytest.mark.parametrize("mode", ["fp8", "mxfp8"])
@pytest.mark.usefixtures("in_fp32_units")
def test_the_frameworks_agree_on_all_three_products(mode):
    assert_same_but_for_bf16(products("pytorch", mode), products("jax", mode))


@pytest.mark.parametrize("mode", RECIPES)
def test_bf16_instructions_only_round_the_results(mode, monkeypatch):
    found = []
    for has_bf16 in (True, False):
        monkeypatch.setattr(cpu, "has_bf16", lambda answer=has_bf16: answer)
        found.append(products("pytorch", mode))
    assert max(map(error, *found)) < 4e-3
    assert probe.in_band(f"emulated_{mode}", error(found[0][0], EXACT[0]))


@pytest.mark.slow
@pytest.mark.usefixtures("in_fp32_units")
def test_nvfp4_has_one_forward_product_and_gradients_that_follow_the_seed():
    first = {framework: products(framework, "nvfp4") for framework in FRAMEWORKS}
    assert error(first["jax"][0], first["pytorch"][0]) < 2e-4
    for framework, (y, *gradients) in first.items():
        again, other = (products(framework, "nvfp4", seed) for seed in (0, 1))
        np.testing.assert_array_equal(y, other[0])
        for n, gradient in enumerate(gradients, 1):
            np.testing.assert_array_equal(gradient, again[n])
            assert 0.15 < error(gradient, EXACT[n]) < 0.2
            assert error(gradient, other[n]) > 0.1


@pytest.mark.slow
@pytest.mark.usefixtures("in_fp32_units")
class TestAgainstTorchao:
    def test_fp8(self):
        from torchao import float8

        def layer(x, weight):
            model = torch.nn.Sequential(torch.nn.Linear(96, 128, bias=False))
            model[0].weight = weight
            config = float8.Float8LinearConfig(emulate=True)
            return float8.convert_to_float8_training(model, config=config)(x)

        assert_same_but_for_bf16(products("pytorch", "fp8"), pytorch_products(layer))

    def test_mxfp8(self):
        from torchao.prototype.moe_training.mxfp8_linear import _to_mxfp8_then_scaled_mm
        from torchao.prototype.mx_formats.config import ScaleCalculationMode
        from torchao.quantization.quantize_.common import KernelPreference

        options = (KernelPreference.EMULATED, ScaleCalculationMode.RCEIL)
        oracle = pytorch_products(lambda *given: _to_mxfp8_then_scaled_mm(*given, *options))
        assert_same_but_for_bf16(products("pytorch", "mxfp8"), oracle)

    def test_nvfp4_from_its_cast(self):
        """torchao has the cast only. Over many seeds, stochastic rounding leaves its operand."""
        from torchao.prototype.mx_formats import nvfp4_tensor

        def cast(x):
            x = torch.tensor(np.ascontiguousarray(x))
            scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
            stored = nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale)
            return stored.dequantize(torch.float32).numpy()

        # With its square's largest value beside them, 8 values get the square's scale.
        tops = np.kron(abs(WEIGHT).reshape(8, 16, 6, 16).max((1, 3)), np.ones((16, 16), np.float32))
        paired = np.concatenate([each.reshape(-1, 8) for each in (WEIGHT, tops)], axis=1)
        weight = cast(paired)[:, :8].reshape(WEIGHT.shape)
        mix = np.kron(np.eye(4, dtype=np.float32), formats.hadamard_matrix(16))
        runs = [products("pytorch", "nvfp4", seed) for seed in range(100)]
        assert error(runs[0][0], in_bf16(cast(X) @ weight.T)) < 2e-4
        by_input, by_weight = (np.mean([run[n] for run in runs], 0) for n in (1, 2))
        # A tenth of one seed's noise is left, and what the blocks' rounded scales clip.
        assert error(by_input, GRADIENT @ weight) < 0.025
        assert error(by_weight, (mix @ GRADIENT).T @ cast((mix @ X).T).T) < 0.025


@pytest.mark.slow
class TestAgainstQwix:
    def oracle(self, qtype, gradient_qtype, tile_size):
        from qwix._src.core import dot_general_qt

        options = {"lhs_qtype": qtype, "rhs_qtype": qtype, "tile_size": tile_size}
        options["use_original_residuals"] = True
        for product in ("dlhs", "drhs"):
            options |= {
                f"{product}_grad_qtype": gradient_qtype,
                f"{product}_residual_qtype": qtype,
                f"{product}_tile_size": tile_size,
            }
        operands = ("lhs", "rhs", "dlhs_grad", "drhs_grad", "dlhs_residual", "drhs_residual")
        options |= {f"{each}_disable_channelwise_axes": not tile_size for each in operands}
        config = dot_general_qt.DotGeneralQtConfig(**options)
        axes = (((1,), (0,)), ((), ()))
        return jax_products(lambda *given: dot_general_qt.dot_general_qt(*given, axes, config))

    def test_fp8(self):
        oracle = self.oracle(jnp.float8_e4m3fn, jnp.float8_e5m2, None)
        assert_same_but_for_bf16(products("jax", "fp8"), oracle)

    def test_mxfp8(self):
        """Qwix lets a block's largest value reach 464 and clips it, so a few scales differ."""
        ours, oracle = products("jax", "mxfp8"), self.oracle("mxfp8", "mxfp8", 32)
        assert max(map(error, ours, oracle)) < 2e-3

    def test_nvfp4(self):
        """Qwix has no tensor scale, so the operand is one whose scale is a power of two."""
        from qwix._src.core import qarray

        x = X.copy()
        x[0, 0] = 6 * 448 / 256
        how = qarray.HowToQuantize(qtype="nvfp4", channelwise_axes=(0,), tiled_axes={1: 16})
        oracle = qarray.dequantize(qarray.quantize(jnp.asarray(x), how))
        assert error(rounded("jax", x, RECIPES["nvfp4"].input)[0], np.asarray(oracle)) < 1e-6
