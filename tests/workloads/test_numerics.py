"""The modes are real for layers that know nothing of them."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import own_workloads
import pytest
import torch
import torch.nn.functional as F
import trials
from flax import linen
from torch import nn
from torch.utils.checkpoint import checkpoint
from trials import SLOW_IN_JAX

from timetrial.workloads import audit, precision, probe
from timetrial.workloads.jax import audit as jax_audit
from timetrial.workloads.jax import numerics as jax_numerics
from timetrial.workloads.precision import EVAL_MODES
from timetrial.workloads.pytorch import audit as pytorch_audit
from timetrial.workloads.pytorch import cpu, numerics
from timetrial.workloads.user.workload import find

CPU = torch.device("cpu")


def policy(mode):
    return precision.policy_for(mode, "cpu", has_tf32=False)


def error(found, exact):
    found, exact = (np.concatenate([np.ravel(x) for x in each]) for each in (found, exact))
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def assert_in_band(mode, found, exact, slack=1):
    """`slack` is for several products in a row, whose errors add up."""
    low, high = probe.BANDS[policy(mode).realisation]
    assert low <= error(found, exact) <= high * slack


@functools.cache
def digits_in_float64():
    workload = own_workloads.build(own_workloads.DIGITS, "jax")
    model, rows = workload.init_model_fn(own_workloads.KEY), workload.sample(64)
    weights = {k: torch.tensor(v) for k, v in own_workloads.digits_in_pytorch(model[0]).items()}
    exact = find(workload.task, "pytorch_model")().double()
    exact.load_state_dict(weights, strict=False)
    exact[7].p = 0
    return model, weights, rows, exact(torch.tensor(rows["inputs"])).detach().numpy()


@pytest.mark.parametrize("mode", EVAL_MODES)
@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_the_cnns_error_against_float64_is_in_the_modes_band(framework, mode):
    model, weights, rows, exact = digits_in_float64()
    workload = own_workloads.build(own_workloads.DIGITS, framework, precision=mode)
    if framework == "pytorch":
        model = workload.init_model_fn(own_workloads.KEY)
        model[0].load_state_dict(weights, strict=False)
    logits, _ = own_workloads.outputs(workload, model, workload.to_device(rows), dropout_rate=0)
    logits = logits.detach().float() if framework == "pytorch" else logits
    assert_in_band(mode, [np.asarray(logits)], [exact])


class Packed(nn.LSTM):
    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [6, 5, 5, 3, 2], enforce_sorted=False)
        return super().forward(packed)[0].data


class Cell(nn.LSTMCell):
    def forward(self, x):
        return super().forward(x[1], super().forward(x[0]))


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16) / 4)

    def forward(self, x):
        x = torch.einsum("tbd,de->bte", x, self.weight) @ self.weight
        q = F.linear(input=x, weight=self.weight).unflatten(-1, (2, 8)).transpose(1, 2)
        return F.scaled_dot_product_attention(
            q, q[:, :1], q[:, 1:], is_causal=True, enable_gqa=True
        )


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


PYTORCH_LAYERS = {
    "conv": lambda: nn.Conv1d(5, 8, 3),
    "transposed": lambda: nn.ConvTranspose1d(5, 8, 3, stride=2),
    "lstm": lambda: nn.LSTM(16, 16, 2, bidirectional=True),
    "gru": lambda: nn.GRU(16, 16),
    "rnn": lambda: nn.RNN(16, 16),
    "packed": lambda: Packed(16, 16),
    "cell": lambda: Cell(16, 16),
    "attention": lambda: SelfAttention(16, 2),
    "encoder": lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu"),
    "functional": Functional,
    "recomputed": Recomputed,
}


def results(layer, x):
    """Its output, and its weights' gradients."""
    y = layer(x)
    y = y[0] if isinstance(y, tuple) else y
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype))
    return [y.detach().double().numpy()], [p.grad.double().numpy() for p in layer.parameters()]


@pytest.mark.parametrize("mode", [*EVAL_MODES, "bf16 without its instructions"])
@pytest.mark.parametrize("name", PYTORCH_LAYERS)
def test_a_pytorch_layer_obeys_the_mode_forward_and_backward(name, mode, monkeypatch):
    if mode not in EVAL_MODES:
        mode = "bf16"
        monkeypatch.setattr(cpu, "has_bf16", lambda: False)
    torch.manual_seed(0)
    layer, x = PYTORCH_LAYERS[name](), torch.randn(6, 5, 16)
    exact = results(copy.deepcopy(layer).double(), x.double())
    numerics.apply_precision(layer, numerics.Setting(policy(mode), CPU))
    with pytorch_audit.Watch(policy(mode), has_tf32=False) as watch:
        found = results(layer, x)
    share = audit.summarise(watch.operators, mode, 1)["share_in_mode"]
    # There the kernel is the fp32 one, whose recurrence and gradients aren't rounded.
    keeps_cell_state = isinstance(layer, nn.LSTM) and mode == "bf16" and cpu.has_bf16()
    assert share < 1 if keeps_cell_state else share == 1
    assert {p.grad.dtype for p in layer.parameters()} == {torch.float32}
    assert error(found[0], exact[0]) <= probe.BANDS[policy(mode).realisation][1] * 2
    assert_in_band(mode, found[1], exact[1], slack=2)


@pytest.mark.parametrize(
    ("channels", "size", "stride", "padding"),
    [(3, (9, 2), 2, 1), (48, (101, 3), 2, 0), (64, (2, 2), 2, 1), (64, (9, 2), 3, 1)],
)
def test_a_strided_convolution_to_one_column_is_right_in_bf16(channels, size, stride, padding):
    """The library's own is not, on a CPU with AMX."""
    torch.manual_seed(0)
    layer, x = nn.Conv2d(channels, 32, 3, stride, padding), torch.randn(2, channels, *size)
    exact = results(copy.deepcopy(layer).double(), x.double())
    numerics.apply_precision(layer, numerics.Setting(policy("bf16"), CPU))
    with pytorch_audit.Watch(policy("fp32"), has_tf32=False) as watch:
        found = results(layer, x.contiguous(memory_format=torch.channels_last))
    assert {each.operands for each in watch.operators} == {"fp32"}
    assert_in_band("bf16", found[0], exact[0], slack=2)
    assert_in_band("bf16", found[1], exact[1], slack=2)


class Scanned(linen.Module):
    @linen.compact
    def __call__(self, x):
        weight = self.param("weight", linen.initializers.lecun_normal(), (16, 16))
        x = jax.lax.cond(x.sum() > 1e9, lambda: x, lambda: jnp.einsum("btd,de->bte", x, weight))
        return linen.remat(linen.Dense)(16)(jax.jit(jnp.matmul)(x, weight))


JAX_LAYERS = {
    "conv": linen.Conv(8, 3, strides=2, feature_group_count=2),
    "transposed": linen.ConvTranspose(8, (3,), (2,)),
    "lstm": linen.RNN(linen.OptimizedLSTMCell(16)),
    "attention": linen.MultiHeadDotProductAttention(2),
    "nested": Scanned(),
}


@pytest.mark.parametrize("mode", ["tf32", "bf16"])
@pytest.mark.parametrize("name", JAX_LAYERS)
@pytest.mark.usefixtures("quick_compiles")
def test_a_flax_layer_obeys_the_mode_forward_and_backward(name, mode):
    layer, x = JAX_LAYERS[name], np.random.RandomState(0).randn(5, 6, 16).astype(np.float32)
    params = jax.jit(layer.init)(jax.random.key(0), x)

    def gradients(mode):
        apply = jax_numerics.apply_precision(layer.apply, policy(mode), "cpu", has_tf32=False)
        return jax.jit(jax.grad(lambda params: jnp.sin(apply(params, x)).sum()))

    found, exact = (jax.tree.leaves(gradients(each)(params)) for each in (mode, "fp32"))
    assert_in_band(mode, found, exact, slack=2)
    operators = jax_audit.operators(jax.make_jaxpr(gradients(mode))(params).jaxpr, "cpu", False)
    assert audit.summarise(operators, mode, 1)["share_in_mode"] == 1


def test_in_jax_a_weights_gradient_is_fp32_as_it_leaves_its_product():
    multiply = jax_numerics.apply_precision(jnp.matmul, policy("bf16"), "cpu", has_tf32=False)
    x, weight = np.random.RandomState(0).randn(2, 64, 64).astype(np.float32)
    gradient = jax.grad(lambda weight: jnp.sin(multiply(x, weight)).sum())(weight)
    assert np.mean(gradient == gradient.astype(jnp.bfloat16).astype(jnp.float32)) < 0.05


def test_a_jax_model_has_second_derivatives_with_reference_attention():
    multiply = jax_numerics.apply_precision(
        jnp.matmul, policy("bf16"), "cpu", False, reference=True
    )
    x = np.random.RandomState(0).randn(8, 8).astype(np.float32)
    found, exact = (
        jax.jvp(jax.grad(lambda w, f=f: jnp.sum(f(x, w) ** 2)), (x,), (x,))[1]
        for f in (multiply, jnp.matmul)
    )
    assert_in_band("bf16", [found], [exact])


def test_fp32_turns_cudnns_tf32_off_and_notices_it_turned_on(tmp_path):
    path = own_workloads.write(tmp_path, "pytorch")
    own_workloads.build(path, "pytorch", precision="tf32")
    assert torch.backends.cudnn.allow_tf32
    workload = own_workloads.build(path, "pytorch", precision="fp32")
    assert not torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = True
    assert not workload.matmul_precision_is_set()


ESCAPING = {
    "pytorch": """
        class Exact(nn.Linear):
            def forward(self, x):
                with torch.autocast("cpu", enabled=False):
                    return super().forward(x.float())
        def pytorch_model():
            return nn.Sequential(nn.Linear(6, 8), Exact(8, {classes}))
    """,
    "jax": """
        def jax_model():
            return nn.Sequential([nn.Dense(8), nn.Dense({classes}, precision="highest")])
    """,
}


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_the_audit_prints_the_share_and_refuses_a_model_that_mostly_escapes(lab, capsys, framework):
    def run(classes):
        path = own_workloads.write(lab.path, framework, ESCAPING[framework].format(classes=classes))
        return lab.run(framework, workload=path, precision="bf16", max_global_steps=1)

    assert run(classes=30) == 2
    assert "only 11.7% of the model's multiplications run in bf16" in capsys.readouterr().err
    assert not lab.trial(framework).exists()
    # The first layer has two products of 6 x 8, and the second three of 8 x 3.
    assert run(classes=3) == 0
    assert "in 57.1% of the multiplications" in capsys.readouterr().out
    recorded = trials.result(lab.trial(framework))["provenance"]["precision"]
    assert recorded["share_in_mode"] == pytest.approx(96 / (96 + 72))
    assert recorded["flops_per_example"] == 2 * (96 + 72)
    assert {each["operands"] for each in recorded["operators"]} == {"bf16", "fp32"}


def test_an_lstm_gets_a_warning_where_its_kernel_is_not_the_modes(lab, capsys, monkeypatch):
    monkeypatch.setattr(cpu, "has_bf16", lambda: True)
    model = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.lstm, self.out = nn.LSTM(1, 32, batch_first=True), nn.Linear(32, 3)

            def forward(self, x):
                return self.out(self.lstm(x[..., None])[0][:, -1])

        def pytorch_model(): return Net()
    """
    path = own_workloads.write(lab.path, "pytorch", model)
    assert lab.run("pytorch", workload=path, precision="bf16", max_global_steps=1) == 0
    assert "An LSTM takes the fp32 kernel" in capsys.readouterr().err
    assert trials.result(lab.trial("pytorch"))["non_standard"] == ["tiny is a custom workload"]


@pytest.mark.parametrize("mode", ["tf32", "bf16"])
def test_the_mode_holds_in_a_copy_a_direct_call_and_a_compiled_graph(tmp_path, mode):
    path = own_workloads.write(tmp_path, "pytorch")
    workload = own_workloads.build(path, "pytorch", precision=mode)
    model, x = workload.init_model_fn(own_workloads.KEY)[0].eval(), torch.randn(32, 6)
    exact = nn.Sequential.forward(model, x).detach()
    torch.compiler.set_stance("default")
    for module in (model, copy.deepcopy(model), torch.compile(model, backend="aot_eager")):
        assert_in_band(mode, [module(x).detach().float().numpy()], [exact.numpy()])
