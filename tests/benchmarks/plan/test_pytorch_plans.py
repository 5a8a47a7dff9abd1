"""`timetrial plan` for PyTorch, which needs nothing but PyTorch."""

import json

import plugin_kit
import pytest
import torch

from timetrial.benchmarks.plan.meta_memory import Meter
from timetrial.runners import dispatch
from timetrial.runners.plugins import plugin_source

GIB = 2**30
# A row's logits take 1 GiB in fp32.
LARGE = {"vocab_size": 2**18, "context": 1024}


@pytest.fixture
def plan(lab, capsys):
    def plan(*flags, model=(), topology="a100-40gb:4", workload=None):
        folder = lab.path / str(len(list(lab.path.iterdir())))
        usual = [f"--workload={workload or lab.workload(model=model)}", f"--topology={topology}"]
        status = dispatch.main(
            ["plan", "--framework=pytorch", f"--output_dir={folder}", *usual, *flags]
        )
        printed = "".join(capsys.readouterr())
        assert status == 0, printed
        (file,) = folder.iterdir()
        return json.loads(file.read_text()), printed

    return plan


def test_the_meter_counts_each_storage_once_and_until_it_is_freed():
    with Meter() as meter:
        a = torch.empty(1000, device="meta")
        b = (a[:10].clone() + 1).double()
        view = a.view(10, 100)
        del a
        assert (meter.peak_bytes, meter.live_bytes) == (4000 + 40 + 80, 4000 + 80)
        del view, b
    assert meter.live_bytes == 0


@pytest.mark.slow
def test_the_official_step_in_bf16_needs_at_most_14_gib_in_whole_graphs(plan):
    torch._dynamo.utils.counters.clear()
    record, printed = plan("--precision=bf16", "--submission_path=nadamw", workload="finewebedu_lm")
    logits_and_gradient = 2 * 16 * 1024 * 50304 * 2
    held = record["train"]["memory"]["arguments"]
    assert held == pytest.approx(4 * 4 * record["metrics"]["parameters"], rel=1e-3)
    assert held + logits_and_gradient < record["metrics"]["train_memory_bytes"] <= 14 * GIB
    assert not torch._dynamo.utils.counters["graph_break"]
    assert "It fits in a GPU's 39.39 GiB" in printed
    assert "Left out: CUDA's" in printed


@pytest.mark.parametrize("name", plugin_source.baseline_names())
def test_each_baseline_holds_its_weights_gradients_and_state(plan, name):
    record, printed = plan(f"--submission_path={name}", "--notorch_compile", model={"width": 2**14})
    assert "reads tensors' values" not in printed
    weights = 4 * record["metrics"]["parameters"]
    # These matrices are too wide for SOAP's and Shampoo's factors.
    sets = {"template": 3, "muon": 3, "lion": 3, "ademamix": 5}.get(name, 4)
    assert record["train"]["memory"]["arguments"] == pytest.approx(sets * weights, rel=0.01)
    assert record["eval"]["memory_bytes"] > sets * weights < record["resume"]["restoring_bytes"]
    assert not torch.distributed.is_initialized()


@pytest.mark.slow
def test_the_micro_batch_that_it_names_fits_and_twice_that_doesnt(plan):
    flags = ("--batch_size=256", "--notorch_compile")
    record, printed = plan(*flags, model=LARGE)
    assert (record["metrics"]["fits"], record["would_fit"]["value"]) == (0, 16)
    assert "With --micro_batch_size=16 the step does" in printed
    for size, fits in ((16, 1), (32, 0)):
        assert plan(*flags, f"--micro_batch_size={size}", model=LARGE)[0]["metrics"]["fits"] == fits


ALGOPERFS_WAYS = """
import torch.distributed.nn as dist_nn

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    assert (USE_DDP, N_GPUS) == (True, 4) and model_params.module
    history = [torch.zeros(2**28, device="cuda"), torch.empty(2**28).cuda()]
    return {"optimizer": torch.optim.Adam(model_params.parameters()), "history": history}

def on_step(workload, global_step):
    loss = dist_nn.all_reduce(torch.ones(2, device=DEVICE))
    if loss[0] > 0:
        workload.metrics_logger.append_scalar_metrics({"loss": loss.tolist()}, global_step)
"""


def test_a_plugin_without_the_helper_gets_a_batch_size(lab, plan):
    plugin = plugin_kit.write(lab.path, "pytorch", ALGOPERFS_WAYS)
    flags = (f"--submission_path={plugin}", "--batch_size=256", "--notorch_compile")
    record, printed = plan(*flags, model=LARGE)
    assert record["train"]["memory"]["arguments"] > 2 * GIB
    assert "With --batch_size=64 the step does" in printed
    assert "reads tensors' values" in record["left_out"]


def test_weights_that_no_batch_would_leave_room_for(plan):
    _, printed = plan("--notorch_compile", model={"width": 2**16}, topology="h100:1")
    assert "Nor does one example at a time. Try --remat" in printed


def test_a_shape_that_depends_on_values_is_refused(lab, capsys):
    extra = "def on_step(workload, global_step): torch.ones(2, device=DEVICE).nonzero()"
    plugin = plugin_kit.write(lab.path, "pytorch", extra)
    flags = [f"--submission_path={plugin}", f"--output_dir={lab.path}", "--topology=h100:1"]
    assert dispatch.main(["plan", "--framework=pytorch", "--workload=sotu_lm", *flags]) == 2
    assert "plan has only shapes" in capsys.readouterr().err
