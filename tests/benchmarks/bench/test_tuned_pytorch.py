"""The PyTorch model's fast paths compute what the stock operators do, and hold what they claim."""

import copy
import dataclasses
import functools

import models
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from timetrial.workloads.families.lm.pytorch import loss, matmul, padding
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import cpu, numerics, rounding

SHAPE = dataclasses.replace(models.SMALL, vocab_size=1001)
FP32 = Policy("fp32", "ieee_fp32")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_CPU_CHUNK", 5 * SHAPE.vocab_size)
    monkeypatch.setattr(loss, "_GPU_CHUNK", 5 * SHAPE.vocab_size)
    torch.manual_seed(0)
    torch.compiler.set_stance("default")  # A trial in this process may have left it off.


@pytest.fixture
def padded_head(monkeypatch):
    monkeypatch.setattr(cpu, "_has_bf16_instructions", lambda: True)


def set_up(mode="bf16", **execution):
    workload = models.build("pytorch", SHAPE, precision=mode, **execution)
    params = workload.with_weights(models.reference_weights(SHAPE, 7))[0]
    return workload, params, workload.to_device(models.batch(SHAPE, 4, 8))


def gradients(*trial):
    return models.forward_and_backward(*trial)[2]


class Allocations(TorchDispatchMode):
    """The size and dtype of each new tensor, and each matmul's operands."""

    def __init__(self):
        super().__init__()
        self.new, self.operands = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and func._schema.returns[0].alias_info is None:
            is_view = "view" in func.__name__
            self.new += [] if is_view else [(result.numel(), result.dtype)]
        if func is torch.ops.aten.mm.default:
            self.operands += args
        return result


def check_loss(compiled, dtype, smoothing, device="cpu"):
    padded = (4 * torch.randn(3, 7, 1024, device=device)).to(dtype)
    padded[..., 1001:] = torch.nan
    targets = torch.randint(1001, (3, 7), device=device)
    targets[0, :2] = torch.tensor([-100, 1000])
    weights, results = torch.rand(3, 7, device=device), []
    for function in (
        functools.partial(loss.token_losses, compiled=compiled),
        loss.stock_token_losses,
    ):
        losses = function(padding.trim(padded.requires_grad_(), 1001), targets, smoothing)
        results.append((losses, *torch.autograd.grad(losses, padded, weights)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_and_its_gradient_are_the_stock_ones(fused, dtype, smoothing):
    with torch.compiler.set_stance("force_eager"):
        check_loss(fused, dtype, smoothing)


@pytest.mark.slow
def test_so_are_they_when_inductor_compiles_them():
    check_loss(True, torch.bfloat16, 0.1)


def test_a_bf16_step_makes_the_logits_and_their_gradient_once_and_never_in_fp32(padded_head):
    workload, params, batch = set_up()
    with Allocations() as seen:
        logits = models.forward_and_backward(workload, params, batch)[1]
    assert logits.shape == (4, 24, 1001)
    large = [entry for entry in seen.new if entry[0] >= logits.numel()]
    assert large == [(4 * 24 * 1024, torch.bfloat16)] * 2


def scaled_in_place(logits, losses):
    return losses(logits.mul_(0.5))


def with_z_loss(logits, losses):
    return losses(logits) + logits.logsumexp(-1).square()


def with_a_hook(logits, losses):
    logits.register_hook(lambda gradient: gradient * 2)
    return losses(logits)


def through_a_wider_tensor(logits, losses):
    """Its gradient has the layout of a padded one, with no zeros."""
    return torch.cat([logits, logits.new_ones(3, 7, 23)], -1).square().sum(-1)


@pytest.mark.parametrize("use", [scaled_in_place, with_z_loss, with_a_hook, through_a_wider_tensor])
def test_plugins_may_treat_padded_logits_like_any_tensor(use):
    padded, targets = torch.randn(3, 7, 1024, requires_grad=True), torch.randint(1001, (3, 7))
    ours = use(padding.trim(padded + 0, 1001), lambda x: loss.token_losses(x, targets))
    stock = use(padded[..., :1001] + 0, lambda x: loss.stock_token_losses(x, targets))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), padded) for each in (ours, stock)))


def test_the_loss_has_second_forward_and_batched_derivatives():
    padded, targets = torch.randn(3, 7, 1024), torch.randint(1001, (3, 7))
    direction, results = torch.randn_like(padded), []
    for function in (loss.token_losses, loss.stock_token_losses):

        def losses(x, function=function):
            return function(padding.trim(x, 1001), targets, 0.1)

        with forward_ad.dual_level():
            slope = forward_ad.unpack_dual(losses(forward_ad.make_dual(padded, direction))).tangent
        product = torch.autograd.functional.vhp(lambda x: losses(x).sum(), padded, direction)[1]
        jacobian = torch.autograd.functional.jacobian(losses, padded, vectorize=True)
        results.append((slope, product, jacobian))
    torch.testing.assert_close(*results)


def test_torch_func_gives_per_example_gradients_whatever_the_flags(padded_head):
    workload, params, batch = set_up(attention="reference", torch_compile=True, remat=True)

    def loss_of(tensors, inputs, targets):
        logits = torch.func.functional_call(params, tensors, inputs[None])
        return workload.loss_fn(targets[None], logits)["per_example"].mean()

    each = torch.func.vmap(torch.func.grad(loss_of), (None, 0, 0))(
        dict(params.named_parameters()), batch["inputs"], batch["targets"]
    )
    means = {name: models.as_numpy(gradient.mean(0)) for name, gradient in each.items()}
    assert models.distance(means, gradients(*set_up(attention="reference"))) < 1e-2


def test_compiled_blocks_share_one_graph_under_remat_and_in_a_copy(padded_head, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    # All but the C++ compiler's part, and a graph break is an error.
    traced = functools.partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", traced)
    monkeypatch.setattr(numerics, "compiled", functools.cache(traced))
    torch.compiler.reset()
    workload, params, batch = set_up(torch_compile=True, remat=True)
    found = gradients(workload, copy.deepcopy(params), batch)
    assert len(graphs) == 4  # A block, the head, the loss and its gradient.
    assert models.distance(found, gradients(*set_up())) < 1e-2
    assert all(p.grad is None for p in params.parameters())


def test_without_bf16_instructions_bf16_operands_are_multiplied_in_fp32(monkeypatch):
    monkeypatch.setattr(cpu, "_has_bf16_instructions", lambda: True)
    native = gradients(*set_up())
    monkeypatch.setattr(cpu, "_has_bf16_instructions", lambda: False)
    with Allocations() as seen:
        _, logits, emulated = models.forward_and_backward(*set_up())
    assert logits.dtype == torch.bfloat16
    assert {operand.dtype for operand in seen.operands} == {torch.float32}
    assert all(torch.equal(operand, operand.bfloat16().float()) for operand in seen.operands)
    assert models.distance(emulated, native) < 1e-2


def test_compiled_code_rounds_to_bf16_as_a_cast_does(monkeypatch):
    x = torch.cat([torch.randn(1000), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 0, torch.inf])])
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert torch.equal(rounding.to_bits(x, 7), x.bfloat16().float())


def test_onednns_fp32_product_is_the_same_to_the_second_derivative(monkeypatch):
    monkeypatch.setattr(cpu, "_is_amd_with_avx512", lambda: True)
    x, weight = torch.randn(4, 128, 128).requires_grad_(), torch.randn(131, 128).requires_grad_()

    def derivatives(y):
        first = torch.autograd.grad(y.square().sum(), (x, weight), create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), weight)
        return dict(enumerate(map(models.as_numpy, (y, *first, *second))))

    with Allocations() as seen:
        product = matmul.dense(x, weight, FP32)
    assert product.is_contiguous() and not seen.operands
    found, exact = derivatives(product), derivatives(F.linear(x.double(), weight.double()))
    assert all(models.distance({key: found[key]}, {key: exact[key]}) < 1.5e-6 for key in exact)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_on_a_gpu(compiled, dtype):
    check_loss(compiled, dtype, 0.1, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(("mode", "tolerance"), [("fp32", 1e-4), ("tf32", 5e-3), ("bf16", 5e-2)])
def test_compiled_gradients_on_a_gpu(mode, tolerance, remat):
    exact = gradients(*set_up("fp32", attention="reference"))
    assert models.distance(gradients(*set_up(mode, remat=remat)), exact) < tolerance


@pytest.mark.gpu
def test_a_compiled_step_on_a_gpu_holds_the_logits_twice_in_bf16_at_most():
    shape = dataclasses.replace(SHAPE, vocab_size=50257, context=1024)
    workload = models.build("pytorch", shape, precision="bf16")
    params = workload.init_model_fn(models.KEY)[0]
    batch = workload.to_device(models.batch(shape, 4, 8))
    for _ in range(2):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        models.mean_loss(workload, models.logits_of(workload, params, batch), batch).backward()
    assert torch.cuda.max_memory_allocated() - before < 2.3 * (4 * 1024 * 50304 * 2)
