"""The tests that import transformers. test_contenders.py runs them in its environment."""

import dataclasses

import models
import pytest
import torch

from timetrial.benchmarks.bench import costs_pytorch
from timetrial.benchmarks.bench.stock_adamw_pytorch import mean_loss
from timetrial.workloads import families, registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.families.lm.workload import SOTU_LM

SHAPE = models.SMALL
WINDOWS = models.tokens(SHAPE, 3, 8)


@pytest.fixture
def peer():
    task = dataclasses.replace(SOTU_LM, config=SHAPE)
    execution = Execution("fp32", torch_compile=False)
    workload = registry.build(task, "pytorch", execution, variant="peer")
    return workload, workload.with_weights([])[0], workload.to_device(models.as_batch(WINDOWS))


def test_the_peer_does_the_flops_that_mfu_counts(peer):
    workload, model, batch = peer
    step = costs_pytorch.of_step(None, lambda: mean_loss(workload, model, batch).backward())
    # The fused kernel's backward pass computes the scores again, which MFU leaves out.
    again = 2 * SHAPE.layers * SHAPE.context * SHAPE.width
    assert step["flops"] == WINDOWS[:, 1:].size * (
        workload.task.family.flops_per_token(workload.task.config) + again
    )


def test_the_peer_is_causal_without_a_mask_and_scores_our_targets(peer):
    workload, model, batch = peer
    logits = model(batch["inputs"]).logits
    expected = torch.nn.functional.cross_entropy(logits.mT, batch["targets"])
    torch.testing.assert_close(mean_loss(workload, model, batch), expected)
    batch["inputs"][:, -1] = 0
    torch.testing.assert_close(model(batch["inputs"]).logits[:, :-1], logits[:, :-1])


@pytest.mark.parametrize(("name", "tolerance"), [("imagenet_resnet", 0), ("imagenet_vit", 0.01)])
def test_an_image_peer_does_our_flops(name, tolerance):
    def flops(variant):
        execution = Execution("fp32", torch_compile=False)
        workload = registry.build(families.built_in()[name], "pytorch", execution, variant=variant)
        model, batch = workload.with_weights([])[0], workload.to_device(workload.sample(2))
        step = costs_pytorch.of_step(None, lambda: mean_loss(workload, model, batch).backward())
        return step["flops"]

    assert flops("peer") == pytest.approx(flops(None), rel=tolerance)
