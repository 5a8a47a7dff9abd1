"""The tests that import transformers. test_contenders.py runs them in its environment."""

import dataclasses

import models
import pytest
import torch

from timetrial.benchmarks.bench import contenders, fingerprint_pytorch, utilisation
from timetrial.workloads.execution import Execution
from timetrial.workloads.lm.definition import SOTU_LM

SHAPE = models.SMALL
WINDOWS = models.tokens(SHAPE, 3, 8)


@pytest.fixture
def peer():
    definition = dataclasses.replace(SOTU_LM, model=SHAPE)
    execution = Execution("fp32", torch_compile=False)
    workload = contenders.build("peer", definition, "pytorch", execution)
    return workload, workload.place([]), workload.to_device(WINDOWS)


def test_the_peer_does_the_flops_that_mfu_counts(peer):
    workload, model, batch = peer
    step = fingerprint_pytorch.of_step(None, lambda: workload.mean_loss(model, batch).backward())
    # The fused kernel's backward pass computes the scores again, which MFU leaves out.
    again = 2 * SHAPE.layers * SHAPE.context * SHAPE.width
    assert step["flops"] == WINDOWS[:, 1:].size * (utilisation.flops_per_token(SHAPE) + again)


def test_the_peer_is_causal_without_a_mask_and_scores_our_targets(peer):
    workload, model, batch = peer
    logits = model(batch["inputs"]).logits
    expected = torch.nn.functional.cross_entropy(logits.mT, batch["targets"])
    torch.testing.assert_close(workload.mean_loss(model, batch), expected)
    batch["inputs"][:, -1] = 0
    torch.testing.assert_close(model(batch["inputs"]).logits[:, :-1], logits[:, :-1])
