"""What makes the families fast changes no result, and what a GPU needs can be seen without one."""

import built_ins
import family_samples
import numpy as np
import pytest
import torch
from models import distance

from timetrial.workloads import families, registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.family import named
from timetrial.workloads.pytorch import internals, numerics

CONVOLVING = ["resnet", "vit", "unet", "conformer", "deepspeech"]


class Watch(internals.DispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.__name__.partition(".")[0], result := func(*args, **kwargs or {})))
        return result


def set_up(family, mode="fp32", variant=None, seed=0, **execution):
    torch.manual_seed(0)
    twin = families.tasks_of(named(family))[1]
    execution = Execution(mode, **execution)
    workload = registry.build(twin, "pytorch", execution, variant=variant)
    model = workload.with_weights(built_ins.reference_weights(workload, seed))
    return workload, model, workload.to_device(workload.sample(4))


def calls_of(workload, model, batch):
    with Watch() as watch:
        outputs = built_ins.outputs_of(workload, model, batch, built_ins.TRAIN)
        built_ins.mean_loss(workload, outputs, batch).backward()
    return watch.calls


@pytest.mark.parametrize("family", family_samples.TINY)
def test_plain_is_the_same_function(family):
    """Over three sets of weights: with one, an activation may round to either side of its kink."""

    def slopes(variant, seed):
        return built_ins.train_pass(*set_up(family, variant=variant, seed=seed))[1]

    assert np.median([distance(slopes("plain", n), slopes(None, n)) for n in range(3)]) < 1e-4


@pytest.mark.parametrize("family", CONVOLVING)
def test_only_our_convolutions_are_channels_last(family):
    for variant in (None, "plain"):
        calls = calls_of(*set_up(family, variant=variant))
        images = [y for name, y in calls if name == "convolution" and y.ndim == 4]
        assert {y.stride(1) == 1 for y in images} == {variant is None}


@pytest.mark.parametrize("family", family_samples.TINY)
def test_a_step_reads_nothing_on_the_host(family):
    """On a GPU each of these would wait for all that is queued."""
    names = {name for name, _ in calls_of(*set_up(family, "bf16"))}
    assert not names & {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}
    assert ("_ctc_loss" in names) == (family in ("conformer", "deepspeech"))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fp32", "bf16"])
@pytest.mark.parametrize("family", family_samples.TINY)
def test_a_model_compiles_to_one_graph_but_for_its_lstms(family, mode, monkeypatch):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(numerics, "compiled", lambda f: torch.compile(f, backend=compiler))
    expected = built_ins.train_pass(*set_up(family, mode))[1]
    with torch.compiler.set_stance("default"):
        trial = set_up(family, mode, torch_compile=True)
        torch.manual_seed(0)
        found, count = built_ins.train_pass(*trial)[1], len(graphs)
        built_ins.train_pass(*trial)
    assert len(graphs) == count
    # The loss is one graph, but CTC's kernel can't be traced, and breaks it into three.
    of_model = count - (3 if family in ("conformer", "deepspeech") else 1)
    assert of_model == 1 or (family == "deepspeech" and of_model > 1)
    assert distance(found, expected) < (1e-5 if mode == "fp32" else 2e-2)
    assert all(np.isfinite(each).all() for each in found.values())
