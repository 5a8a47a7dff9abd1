"""The workload as a plug-in sees it."""

import math

import jax
import models
import numpy as np
import pytest
import torch
from flax import traverse_util
from trials import FRAMEWORKS, SLOW_IN_JAX

from timetrial.workloads import registry, spec
from timetrial.workloads.families.lm.workload import SOTU_LM

KIND = spec.ParameterType


def test_pytorch_names_order_shapes_and_types():
    workload = models.build("pytorch")
    model, state = workload.init_model_fn(models.KEY)
    layer = [
        ("attn.attn_scale", (), KIND.WEIGHT),
        ("attn.w_qkv.weight", (96, 32), KIND.ATTENTION_QKV),
        ("attn.w_out.weight", (32, 32), KIND.ATTENTION_OUT),
        ("attn_norm.weight", (32,), KIND.LAYER_NORM_SCALE),
        ("mlp.fc1.weight", (128, 32), KIND.WEIGHT),
        ("mlp.fc2.weight", (32, 64), KIND.WEIGHT),
        ("mlp_norm.weight", (32,), KIND.LAYER_NORM_SCALE),
    ]
    expected = [
        ("embed_tokens.weight", (251, 32), KIND.EMBEDDING),
        *((f"layers.{n}.{name}", *rest) for n in range(2) for name, *rest in layer),
        ("out_norm.weight", (32,), KIND.LAYER_NORM_SCALE),
    ]
    types = workload.model_params_types
    assert [(name, p.shape, types[name]) for name, p in model.named_parameters()] == expected
    assert workload.param_shapes == {name: spec.ShapeTuple(shape) for name, shape, _ in expected}
    assert list(model.state_dict()) == [*types, "lm_head.weight"]
    assert [name for name in types if workload.is_output_params(name)] == ["embed_tokens.weight"]
    assert state is None


def test_jax_names_shapes_and_types():
    workload = models.build("jax")
    params, state = workload.init_model_fn(jax.random.PRNGKey(0))
    block = {
        "CausalAttn_0/attn_scale": ((), KIND.WEIGHT),
        "CausalAttn_0/query/kernel": ((32, 2, 16), KIND.ATTENTION_Q),
        "CausalAttn_0/key/kernel": ((32, 2, 16), KIND.ATTENTION_K),
        "CausalAttn_0/value/kernel": ((32, 2, 16), KIND.ATTENTION_V),
        "CausalAttn_0/attn_out_proj/kernel": ((32, 32), KIND.ATTENTION_OUT),
        "RMSNorm_0/scale": ((32,), KIND.LAYER_NORM_SCALE),
        "Mlp_0/Dense_0/kernel": ((32, 128), KIND.WEIGHT),
        "Mlp_0/Dense_1/kernel": ((64, 32), KIND.WEIGHT),
        "RMSNorm_1/scale": ((32,), KIND.LAYER_NORM_SCALE),
    }
    described = jax.tree.map(lambda p, kind: (p.shape, kind), params, workload.model_params_types)
    assert traverse_util.flatten_dict(described, sep="/") == {
        "embed/embedding": ((251, 32), KIND.EMBEDDING),
        **{f"blocks_{n}/{path}": entry for n in range(2) for path, entry in block.items()},
        "out_ln/scale": ((32,), KIND.LAYER_NORM_SCALE),
    }
    assert jax.tree.map(lambda p: spec.ShapeTuple(p.shape), params) == workload.param_shapes
    assert (type(params), state) == (dict, None)
    assert workload.is_output_params("embed/embedding")
    assert not workload.is_output_params("out_ln/scale")


def test_one_seed_gives_both_frameworks_the_same_pinned_weights():
    pytorch, in_jax = (
        models.by_name(workload, workload.init_model_fn(models.KEY)[0])
        for workload in (models.build(framework, SOTU_LM.config) for framework in FRAMEWORKS)
    )
    np.testing.assert_equal(pytorch, in_jax)
    assert pytorch["embed_tokens.weight"][0, 0] == np.float32(-0.0018335934)
    assert pytorch["layers.1.mlp.fc2.weight"][-1, -1] == np.float32(0.0063347663)
    assert pytorch["layers.0.attn.attn_scale"] == np.float32(math.log2(128 * 127))
    assert (pytorch["out_norm.weight"] == 1).all()
    for name, std in {"attn.w_qkv": 0.02, "attn.w_out": 0.01, "mlp.fc2": 0.01}.items():
        assert pytorch[f"layers.0.{name}.weight"].std() == pytest.approx(std, rel=0.03)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_finewebedu_lm_has_algoperfs_properties(framework):
    workload = registry.get_workload("finewebedu_lm", framework)
    expected = {
        "target_metric_name": "ppl",
        "validation_target_value": 22.2995,
        "test_target_value": None,
        "num_test_examples": 0,
        "max_allowed_runtime_sec": 31_967,
        "eval_period_time_sec": 2_571,
        "step_hint": 72_000,
        "eval_batch_size": 256,
        "num_validation_examples": 100_000,
        "num_eval_train_examples": 10_000,
        "num_train_examples": 8_749_870,
        "loss_type": spec.LossType.SOFTMAX_CROSS_ENTROPY,
    }
    assert {name: getattr(workload, name) for name in expected} == expected
    assert workload.precision.mode == "tf32"
    verdicts = [
        workload.has_reached_validation_target({"validation/ppl": ppl})
        for ppl in (22.2995, 22.29951, math.nan)
    ]
    assert verdicts == [True, False, False]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_loss_follows_the_mask_and_the_smoothing(framework):
    workload, random = models.build(framework), np.random.RandomState(0)
    logits = random.standard_normal((2, 3, 251)).astype(np.float32)
    targets, mask = random.randint(0, 251, (2, 3)), np.array([[1, 0, 1], [0, 0, 1]], np.float32)
    nll = np.log(np.exp(logits).sum(-1, keepdims=True)) - logits
    expected = 0.8 * np.take_along_axis(nll, targets[..., None], -1)[..., 0] + 0.2 * nll.mean(-1)
    to_array = torch.from_numpy if framework == "pytorch" else jax.numpy.asarray

    losses = workload.loss_fn(to_array(targets), to_array(logits), to_array(mask), 0.2)
    np.testing.assert_allclose(losses["per_example"], expected * mask, rtol=1e-5)
    assert float(losses["summed"]) == pytest.approx((expected * mask).sum(), rel=1e-5)
    assert float(losses["n_valid_examples"]) == 3
    assert "float32" in str(losses["n_valid_examples"].dtype)
    probabilities = workload.output_activation_fn(to_array(logits), framework)
    np.testing.assert_allclose(probabilities, np.exp(-nll), rtol=1e-4)


def hessian_times_ones(framework, mode):
    workload = models.build(framework, precision=mode, attention="reference")
    params = workload.with_weights(models.reference_weights(models.SMALL, 7))[0]
    batch = workload.to_device(models.batch(models.SMALL, 2, 8))

    def loss(params):
        return models.mean_loss(workload, models.logits_of(workload, params, batch), batch)

    if framework == "jax":
        ones = jax.tree.map(jax.numpy.ones_like, params)
        product = jax.jit(lambda p: jax.jvp(jax.grad(loss), (p,), (ones,))[1])(params)
        return models.by_name(workload, product)
    names, tensors = zip(*params.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss(params), tensors, create_graph=True)
    product = torch.autograd.grad(sum(gradient.sum() for gradient in gradients), tensors)
    return dict(zip(names, map(models.as_numpy, product), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-4), ("tf32", 2e-2), ("bf16", 0.15)])
@pytest.mark.usefixtures("quick_compiles")
def test_reference_attention_has_second_derivatives(mode, tolerance):
    exact = hessian_times_ones("pytorch", "fp32")
    for framework in FRAMEWORKS:
        assert models.distance(hessian_times_ones(framework, mode), exact) < tolerance


@pytest.mark.parametrize("execution", [{"attention": "reference"}, {"remat": True}])
@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.usefixtures("quick_compiles")
def test_other_ways_to_compute_give_the_same_gradients(framework, execution):
    def gradients(workload):
        params = workload.with_weights(models.reference_weights(models.SMALL, 7))[0]
        batch = workload.to_device(models.batch(models.SMALL, 2, 8))
        return models.forward_and_backward(workload, params, batch)[2]

    usual = gradients(models.build("pytorch"))
    assert models.distance(gradients(models.build(framework, **execution)), usual) < 1e-5
