"""What must survive bf16, each on inputs that would show the loss of its bits."""

import functools

import built_ins
import jax
import numpy as np
import pytest
import torch
from models import as_numpy

from timetrial.datasets.graphs import batches
from timetrial.workloads.families.deepspeech import jax as deepspeech_in_jax
from timetrial.workloads.families.deepspeech import pytorch as deepspeech_in_pytorch
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.pytorch import numerics

pytestmark = pytest.mark.parametrize(
    "framework", ["pytorch", pytest.param("jax", marks=pytest.mark.slow)]
)


def in_mode(mode, name, framework, **model):
    workload = built_ins.build(name, framework, model, precision=mode)
    return workload, workload.with_weights(built_ins.reference_weights(workload, 0))


def test_ids_find_their_own_rows_and_logits_keep_their_bits(framework):
    workload, model = in_mode("bf16", "criteo1tb", framework, vocab_size=1024)
    ids = 2**24 - 1 - np.arange(26)
    batch = workload.to_device({"inputs": np.append(np.ones(13), ids)[None], "targets": np.ones(1)})
    logits, slopes, _ = built_ins.train_pass(workload, model, batch)
    table = np.concatenate([slope for name, slope in slopes.items() if "embedding" in name])
    assert np.flatnonzero(table.any(axis=1)).tolist() == sorted(ids % 1024)
    assert as_numpy(logits).view(np.uint32).item() & 0xFFFF


def test_a_sum_over_thousands_of_nodes_keeps_counting(framework):
    """Where a sum in bf16 would stall near 256, whatever else the graph has."""
    edges = [(n, n + 1) for n in range(40)]
    graphs = [batches.Graph(np.ones((n, 9)), np.ones((40, 3)), edges, [1]) for n in (300, 6000)]
    rows, found = batches.Graphs(batches.as_arrays(graphs)).read_fixed([0, 1]), {}
    for mode in ("fp32", "bf16"):
        workload, model = in_mode(mode, "b3db_gnn", framework, steps=1)
        found[mode] = as_numpy(built_ins.outputs_of(workload, model, workload.to_device(rows)))[
            :2, 0
        ]
    assert abs(found["bf16"] - found["fp32"]).max() < abs(np.diff(found["fp32"])) / 4


def test_long_utterances_keep_their_lengths_and_ids(framework):
    model, found = {"features": 4, "samples": 2000, "label_width": 300, "vocab_size": 1024}, {}
    draws = np.random.RandomState(0)
    inputs = draws.standard_normal((2, 2000, 4)), np.array([1997, 1331])
    targets = np.float32(draws.randint(257, 1024, (2, 300))), np.array([299, 257])
    for mode in ("fp32", "bf16"):
        workload, weights = in_mode(mode, "digits_conformer", framework, **model)
        batch = workload.to_device({"inputs": inputs, "targets": targets})
        logits, paddings = built_ins.outputs_of(workload, weights, batch)
        assert (1 - as_numpy(paddings)).sum(1).tolist() == [500, 333]
        losses = workload.loss_fn(batch["targets"], (logits, paddings))
        assert losses["n_valid_examples"] == 556
        found[mode] = as_numpy(losses["per_example"])

        logs = torch.tensor(as_numpy(logits)).double().log_softmax(-1).transpose(0, 1)
        ids = torch.tensor(targets[0]).long()
        exact = torch.nn.functional.ctc_loss(logs, ids, [500, 333], [299, 257], reduction="none")
        assert found[mode] == pytest.approx(exact.numpy(), rel=1e-5)
    assert found["bf16"] == pytest.approx(found["fp32"], rel=5e-3)


def test_a_cell_state_adds_up_500_small_steps(framework):
    """With the gates open, each step adds 1/1024, which bf16 no longer sees beside 1/4."""
    workload, state = (
        built_ins.build("digits_deepspeech", framework, {"width": 8}, precision="bf16"),
        4,
    )
    biases, real = np.float32([20, 20, 2**-10, 20]), np.arange(510)[None, :, None] < 500
    if framework == "jax":
        cell = {f"i{gate}": {"kernel": np.zeros((8, state), np.float32)} for gate in "ifgo"}
        for gate, bias in zip("ifgo", biases, strict=True):
            cell[f"h{gate}"] = {
                "kernel": np.zeros((state, state), np.float32),
                "bias": np.full(state, bias),
            }
        p = {f"LSTMSequenceEncoder_{n}": {"cell": cell} for n in range(2)}
        lstm = functools.partial(deepspeech_in_jax.lstm, Pass(None))
        lstm = jax.jit(workload.apply_precision(lstm, workload.precision))
        hidden = lstm(p, np.zeros((1, 510, 8), np.float32), real)
    else:
        lstm = deepspeech_in_pytorch.Lstm(workload.task.config).requires_grad_(False)
        for name, p in lstm.named_parameters():
            p.copy_(torch.tensor(biases.repeat(state)) if "bias_ih" in name else 0 * p)
        with numerics.applying(workload.precision, workload.device):
            hidden = lstm(torch.zeros(1, 510, 8), torch.tensor(real))
    ends = as_numpy(hidden)[0, [499, 0], [0, state]]
    assert ends == pytest.approx([np.tanh(500 / 1024)] * 2, rel=5e-3)
    assert not as_numpy(hidden)[0, 500:, state:].any()
