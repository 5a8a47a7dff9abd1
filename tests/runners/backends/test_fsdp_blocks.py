"""Which layers FSDP gathers one at a time, and what happens if a pass then departs from them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from timetrial.common.errors import UsageError
from timetrial.workloads.pytorch import fsdp, internals

CPU = torch.device("cpu")


class Net(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.layers, self.calls = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), calls

    def forward(self, x):
        return self.calls(x, *self.layers)


def blocks_of(model):
    return [name[-1] for name in fsdp.find_blocks(model, lambda: model(torch.ones(2, 4)), CPU)]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (lambda x, a, b, c: a(c(b(x.to(a.weight.dtype)))), "120"),
        (lambda x, a, b, c: c(b(b(a(x)))), "02"),
        (lambda x, a, b, c: c(b(a(x))) @ a.weight.T, "12"),
        (lambda x, a, b, c: c(b(a(x)) if b.training else a(x)), "02"),
        (lambda x, a, b, c: c(b(a(x)) if torch.rand(()) < 0.6 else a(x)), "02"),
        (lambda x, a, b, c: c(b(a(x))) if a.training else a(b(c(x))), ""),
    ],
    ids=["in order", "twice", "read outside", "only in training", "dropped", "no one order"],
)
def test_a_block_is_called_once_in_every_pass_and_keeps_its_weights_to_itself(calls, expected):
    assert blocks_of(Net(calls)) == list(expected)


def test_layers_that_share_a_weight_are_no_blocks():
    model = Net(lambda x, a, b, c: c(b(a(x))))
    model.layers[2].weight = model.layers[0].weight
    assert blocks_of(model) == ["1"]


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (lambda x, a, b, c: c(a(x)), "called layers.2 in place of layers.1"),
        (lambda x, a, b, c: b(a(x)), "skipped layers.2"),
        (lambda x, a, b, c: c(c(b(a(x)))), "called layers.2 twice"),
    ],
)
def test_a_pass_that_departs_from_the_blocks_ends_the_run(calls, message):
    dist.init_process_group("fake", store=internals.store_without_peers(), rank=0, world_size=2)
    try:
        model = fsdp.shard(Net(calls), [f"layers.{n}" for n in range(3)], CPU, False)
        with pytest.raises(UsageError, match=message):
            model(torch.ones(2, 4))
    finally:
        dist.destroy_process_group()
