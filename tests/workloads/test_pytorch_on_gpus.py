"""What PyTorch would do on a GPU, read from graphs, strides and the order of calls."""

import contextlib
import copy
import dataclasses
import gc
import types

import built_ins
import own_workloads
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from timetrial.benchmarks.plan import meta_gpus
from timetrial.benchmarks.plan.topology import Gpus
from timetrial.common import patching
from timetrial.runners.trials.checks import precision_check
from timetrial.runners.trials.checks.referee import Originals
from timetrial.workloads import families, registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.precision import EVAL_MODES, Policy
from timetrial.workloads.pytorch import audit, internals, numerics, rounding


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def one_pass(workload, model, **options):
    batch = workload.to_device(workload.sample(4))
    outputs = built_ins.outputs_of(workload, model, batch, built_ins.TRAIN, **options)
    built_ins.mean_loss(workload, outputs, batch).backward()


PARTLY_EXACT = """
    class Exact(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float())
    def pytorch_model():
        return nn.Sequential(nn.Linear(6, 8), Exact(8, 3))
"""


def test_the_audit_is_of_the_compiled_graphs_and_an_fp32_part_has_an_fp32_backward(tmp_path):
    path = own_workloads.write(tmp_path, "pytorch", PARTLY_EXACT)
    workload = own_workloads.build(path, "pytorch", precision="bf16", torch_compile=True)
    # The first layer has two products of 6 x 8, and the second three of 8 x 3.
    assert precision_check.audit_model(workload)["share_in_mode"] == pytest.approx(96 / 168)
    torch.compiler.reset()
    with torch._functorch.config.patch(backward_pass_autocast="same_as_forward"):  # The default.
        assert precision_check.audit_model(workload)["share_in_mode"] == pytest.approx(144 / 168)


def test_the_audits_graphs_dont_make_the_referee_suspect_a_plugin(tmp_path):
    """It would evaluate twice, and run the step after each eval uncompiled."""
    path = own_workloads.write(tmp_path, "pytorch", PARTLY_EXACT)
    workload = own_workloads.build(path, "pytorch", torch_compile=True)
    precision_check.audit_model(workload)
    originals = Originals([])
    torch.compiler.reset()
    gc.collect()
    assert originals.replaced() == []


class EndsInPlace(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone().round_())
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize("function", [EndsInPlace.apply, lambda x: rounding.operand(x, "tf32")])
def test_a_compiled_autograd_function_keeps_its_gradient(function):
    """Left to itself, PyTorch 2.11 gives zeros."""
    internals.configure_compiler(split_for_ddp=True)
    x = torch.ones(2, requires_grad=True)
    with torch.compiler.set_stance("default"):
        torch.compile(lambda x: 2 * function(3 * x), backend="aot_eager")(x).sum().backward()
    assert x.grad.tolist() == [6, 6]


def test_the_audit_views_a_tensor_whose_strides_are_not_the_traced_ones():
    with audit.Watch(Policy("fp32", "ieee_fp32"), has_tf32=False):
        assert torch.arange(4).view(2, 2).T.view(4).tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize(
    ("execution", "dropout_rate", "kernel"),
    [
        ({"precision": "fp32"}, None, "sdpa_flash"),
        ({"precision": "fp32"}, 0.2, "unfused"),
        ({"precision": "tf32"}, 0.0, "unfused"),
        ({"precision": "bf16"}, 0.0, "sdpa_flash_in_fp32"),
        ({"attention": "reference"}, None, "unfused"),
        pytest.param({"torch_compile": True}, 0.0, "sdpa_flash", marks=pytest.mark.slow),
        pytest.param({"torch_compile": True}, 0.2, "unfused", marks=pytest.mark.slow),
    ],
)
def test_the_attention_kernel_is_the_one_that_training_used(execution, dropout_rate, kernel):
    workload = built_ins.build("mnist_vit", "pytorch", {"layers": 1}, **execution)
    precision_check.audit_model(workload)
    with torch.compiler.set_stance("force_eager"), torch.profiler.profile() as profile:
        one_pass(workload, workload.dummy_model(), dropout_rate=dropout_rate)
    assert workload.attention_kernel == kernel
    assert any("flash" in event.name for event in profile.events()) == ("flash" in kernel)


@pytest.mark.parametrize("mode", EVAL_MODES)
@pytest.mark.parametrize(
    ("name", "in_bf16"),
    [("librispeech_conformer", "efficient"), ("wmt", "efficient"), ("imagenet_vit", "flash")],
)
def test_attentions_inputs_have_strides_that_cudas_fused_kernels_take(name, in_bf16, mode):
    with meta_gpus.attached(Gpus("a100-40gb", 1)):
        workload = built_ins.build(name, "pytorch", {"layers": 1}, precision=mode)
        operators = workload.operators()
    assert workload.attention_kernel == f"sdpa_{in_bf16 if mode == 'bf16' else 'efficient'}"
    assert {each.operands for each in operators} == {mode}


def test_plan_gives_a_strided_mask_the_math_kernel_as_cuda_does():
    with meta_gpus.attached(Gpus("a100-40gb", 1)):
        x = torch.empty(2, 2, 16, 8, device="meta")
        with audit.Watch(Policy("fp32", "ieee_fp32"), has_tf32=True) as watch:
            F.scaled_dot_product_attention(x, x, x, x.new_empty(2, 1, 1, 64).bool()[..., ::4])
    assert watch.attention_kernels == {"unfused"}


@pytest.mark.parametrize("mode", ["tf32", "bf16"])
def test_the_graph_networks_last_layer_is_not_float64(mode):
    workload = built_ins.build("ogbg", "pytorch", {"steps": 1}, precision=mode)
    assert {each.operands for each in workload.operators()} == {mode}


def test_only_a_trial_that_is_long_enough_compiles_by_default():
    def compiles(name, **changes):
        task = dataclasses.replace(families.built_in()[name], **changes)
        return registry.build(task, "pytorch", Execution()).compiled

    with meta_gpus.attached(Gpus("a100-40gb", 1)):
        assert all(map(compiles, families.groups()["algoperf"]))
        assert not any(map(compiles, families.groups()["laptop"]))
        assert compiles("sotu_lm", budget_sec=900)


@pytest.mark.parametrize("deterministic", [True, False])
def test_cudnn_tunes_unless_the_run_must_repeat(lab, deterministic, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", deterministic)
    assert lab.run("pytorch", deterministic=deterministic, max_global_steps=1) == 0
    torch.use_deterministic_algorithms(False)
    assert torch.backends.cudnn.benchmark != deterministic


def like_inductor(calls):
    """Notes each call of a forward or a backward graph, with its results."""

    def compiler(graph, inputs):
        return make_boxed_func(lambda *args: calls.append(graph(*args)) or calls[-1])

    return torch.compiler.set_stance(force_backend=internals.backend_like_inductor(compiler))


@pytest.mark.slow
def test_the_exchange_of_gradients_starts_before_the_backward_pass_ends():
    calls = []
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shape = {"layers": 3, "width": 512, "mlp_width": 2048, "heads": 8}
        workload = built_ins.build("mnist_vit", "pytorch", shape, torch_compile=True)
        model = workload.init_model_fn(own_workloads.KEY)
        model[0].register_comm_hook(
            None, lambda group, bucket: calls.append("exchange") or allreduce_hook(group, bucket)
        )
        with like_inductor(calls):
            for _ in range(3):  # DDP forms its buckets after the first pass.
                calls.clear()
                one_pass(workload, model)
    finally:
        dist.destroy_process_group()
    kinds = ["exchange" if isinstance(each, str) else "graph" for each in calls]
    assert "graph" in kinds[kinds.index("exchange") :]


@pytest.mark.slow
def test_a_compiled_loss_keeps_no_fp32_copy_of_the_logits():
    workload = built_ins.build(
        "cmudict_transformer", "pytorch", precision="bf16", torch_compile=True
    )
    logits = torch.randn(4, 8, 64).bfloat16().requires_grad_()
    targets, saved, calls = torch.randint(64, (4, 8)), [], []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with like_inductor(calls), keeping:
        found = workload.loss_fn(targets, logits, label_smoothing=0.1)["summed"]
    assert {x.dtype for x in saved if x.numel() >= logits.numel()} == {torch.bfloat16}
    exact = F.cross_entropy(logits.float().mT, targets, reduction="sum", label_smoothing=0.1)
    assert found.item() == pytest.approx(exact.item(), rel=1e-6)


def test_a_batch_is_copied_on_its_own_stream_and_waited_for_when_it_is_used(monkeypatch):
    workload, log, streams = built_ins.build("flights_dlrm", "pytorch"), [], ["compute"]

    @contextlib.contextmanager
    def on_stream(stream):
        streams.append(stream.name)
        yield
        streams.pop()

    def put(array, put=workload._put):
        log.append(f"copy on {streams[-1]}")
        return put(array)

    compute = types.SimpleNamespace(wait_event=lambda event: log.append(f"wait for {event}"))
    workload._copy_stream = types.SimpleNamespace(name="own", record_event=lambda: "the copy")
    monkeypatch.setattr(workload, "_put", put)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, s: log.append(s is compute))
    with patching.attributes(torch.cuda, stream=on_stream, current_stream=lambda device: compute):
        receive = workload.send(workload.sample(4))
        assert log == ["copy on own"] * 2
        assert len(receive()["weights"]) == 4
    assert log[2:] == ["wait for the copy", True, True]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layers_dropout_is_drawn_outside_the_kernel(kind, is_packed, monkeypatch):
    """With the same masks, as the CPU's own kernel draws them between its layers too."""
    stock, x, rates = kind(4, 4, 3, dropout=0.5, bidirectional=True), torch.randn(5, 2, 4), []
    x = nn.utils.rnn.pack_padded_sequence(x, [5, 3]) if is_packed else x

    class Kernels(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("lstm", "gru", "rnn_tanh"):
                rates.append(args[5 + is_packed])
            return func(*args, **kwargs or {})

    def results(layer):
        torch.manual_seed(0)
        with patching.attributes(torch.backends.mkldnn, enabled=False), Kernels():
            outputs, last = layer(x)
        total = outputs.data.sum() if is_packed else outputs.sum()
        return outputs.data, last, torch.autograd.grad(total, list(layer.parameters()))

    ours = nn.Sequential(copy.deepcopy(stock))
    monkeypatch.setattr(numerics, "applying", lambda *unused: contextlib.nullcontext())
    numerics.apply_precision(
        ours, numerics.Setting(Policy("fp32", "ieee_fp32"), torch.device("cuda"))
    )
    torch.testing.assert_close(results(ours), results(stock))
    assert rates == [0, 0, 0, 0.5]
