"""Items of several shapes."""

import cluster_kit
import numpy as np
import own_workloads
import pytest
import resume_kit
import torch
import trials
from trials import FRAMEWORKS, SLOW_IN_JAX

from timetrial.common.errors import UsageError
from timetrial.datasets.loader import TrainBatches
from timetrial.workloads import registry
from timetrial.workloads.task import Items

TEXTS = [" ".join("abcdefg"[n % 7] * (1 + n % 3) for n in range(size)) for size in range(2, 100)]


def collate(texts, side="right"):
    ids = [torch.tensor(list(text.encode())) for text in texts]
    inputs = torch.nn.utils.rnn.pad_sequence(ids, True, padding_value=7, padding_side=side)
    shifted = inputs[:, 1:] if side == "right" else inputs[:, :-1]
    labels = np.array([len(text) % 2 for text in texts])
    return {"inputs": inputs, "mask": inputs != 7, "shifted": shifted, "targets": labels}


@pytest.mark.parametrize("side", ["right", "left"])
def test_batches_get_a_few_lengths_with_the_collate_functions_own_padding(side):
    items = Items(TEXTS, collate=lambda texts: collate(texts, side))
    batches = [TrainBatches(items, 2, seed=0).batch(number) for number in range(49)]
    assert {len(batch["inputs"][0]) for batch in batches} <= {
        8,
        16,
        32,
        48,
        64,
        96,
        128,
        192,
        256,
        384,
    }
    for batch in batches:
        np.testing.assert_array_equal(batch["mask"], batch["inputs"] != 7)
        assert batch["shifted"].shape[1] == batch["inputs"].shape[1] - 1
        for row in batch["inputs"]:
            text = bytes(row.tolist()).decode()
            assert (text.rstrip if side == "right" else text.lstrip)("\7") in TEXTS


def test_a_ranks_rows_are_those_of_the_global_batch():
    batches = TrainBatches(Items(TEXTS, collate=collate), 8, seed=1)
    for number in range(4):
        whole, share = batches.batch(number), batches.batch(number, np.arange(4, 8), devices=2)
        np.testing.assert_equal(share, {key: rows[4:] for key, rows in whole.items()})


def test_lengths_can_be_chosen_and_are_a_limit():
    items = Items(TEXTS, collate=collate, lengths=[100, 20])
    assert [items.read_fixed([n])["inputs"].shape[1] for n in (0, 20)] == [20, 100]
    with pytest.raises(UsageError, match="the longest of `lengths` is 100"):
        items.read_fixed([90])


def test_images_are_padded_on_both_axes():
    def pad(images):
        size = np.max([x.shape for x in images], axis=0)
        return np.stack(
            [np.pad(x, [(0, n) for n in size - x.shape], constant_values=-1) for x in images]
        )

    items = Items([np.ones((3 + n, 20 - n)) for n in range(12)], collate=pad)
    (batch,) = items.read_fixed([0, 6]).values()
    assert batch.shape == (2, 16, 32)
    assert (batch == 1).sum((1, 2)).tolist() == [3 * 20, 9 * 14]
    assert set(batch.flat) == {-1, 1}


def test_token_ids_need_no_collate():
    items = Items(
        [([5, 6, 7], np.uint8([1, 2, 3])), ([], np.uint8([])), ([9] * 9, np.uint8([0] * 9))]
    )
    batch = items.read_fixed([0, 1])
    assert batch["inputs"].tolist() == [[5, 6, 7, 0, 0, 0, 0, 0], [0] * 8]
    assert batch["targets"].tolist() == [[1, 2, 3, *[-100] * 5], [-100] * 8]
    assert batch["inputs"].dtype.kind == "i"


def test_a_collate_function_that_draws_repeats():
    items = Items(TEXTS, collate=lambda texts: (torch.rand(len(texts), 3), torch.zeros(len(texts))))
    batches = TrainBatches(items, 4, seed=0)
    np.testing.assert_equal(batches.batch(3), batches.batch(3))
    assert (batches.batch(3)["inputs"] != batches.batch(4)["inputs"]).all()
    assert not items.can_read_ahead


SOURCE = """
def split(rows, seed):
    draws = np.random.default_rng(seed)
    items = [draws.integers(1, 20, draws.integers(5, 40)) for _ in range(rows)]
    return task.Items(items, collate=collate)

def collate(rows):
    inputs = np.stack([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
    return {"inputs": inputs, "targets": np.where(inputs > 0, inputs % 3, PADDING), **more(inputs)}

PADDING = -100
def more(inputs): return {}
def metrics(outputs, targets): return {"tokens": (targets != -100).sum()}
"""
MODELS = {
    "pytorch": "def pytorch_model(): return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 3))\n",
    "jax": "def jax_model(): return nn.Sequential([nn.Embed(20, 8), nn.Dense(3)])\n",
}


def written(folder, framework, extra="", **settings):
    return own_workloads.write(folder, framework, SOURCE + MODELS[framework] + extra, **settings)


def opened(path):
    return registry.find_task(str(path)).open("")


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_it_trains_and_resumes_and_metrics_get_the_real_targets(lab, framework):
    path = written(lab.path, framework)
    resume_kit.assert_resumes_exactly(lab, framework, from_steps=(5,), workload=path)
    held = opened(path).validation
    tokens = sum((held.read_fixed([n])["inputs"] > 0).sum() for n in range(len(held)))
    assert float(trials.rows(lab.trial(framework))[-1]["validation/tokens"]) == tokens


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_ranks_match_one(lab, framework):
    path = written(lab.path, framework)
    assert lab.run(framework, experiment_name="one", workload=path) == 0
    start = cluster_kit.jax_hosts if framework == "jax" else cluster_kit.torchrun
    finished = start(lab.flags(framework, workload=path))
    assert [each.returncode for each in finished] == [0] * len(finished), finished[0].stdout
    alone = trials.losses(lab.trial(framework, "one"))
    assert trials.losses(lab.trial(framework)) == pytest.approx(alone, rel=1e-5)


def test_padding_hides_no_example_that_two_splits_share(tmp_path):
    data = opened(
        written(
            tmp_path,
            "pytorch",
            "def data(): return {'train': split(96, 0), 'validation': split(3, 0)}",
        )
    )
    assert data.departures == ("3 of 3 validation examples are also in training",)


def test_padded_targets_that_would_count_are_refused(tmp_path):
    with pytest.raises(UsageError, match="padded with 0, which cross_entropy would count"):
        opened(written(tmp_path, "pytorch", "PADDING = 0"))
    masked = "PADDING = 0\ndef more(inputs): return {'weights': inputs > 0}"
    assert opened(written(tmp_path, "pytorch", masked)).remarks == ()


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_a_loss_of_ones_own_does_not_count_the_padding(tmp_path, framework):
    ones = f"def {framework}_loss(outputs, targets): return 0 * outputs[..., 0] + (targets >= 0)\n"
    workload = own_workloads.build(written(tmp_path, framework, ones, loss=None), framework)
    model, batch = workload.dummy_model(), workload.to_device(workload.sample(8))
    found = workload.loss_fn(batch["targets"], own_workloads.outputs(workload, model, batch)[0])
    assert found["summed"] == found["n_valid_examples"] == (batch["inputs"] > 0).sum()
    with pytest.raises(UsageError, match="its mean would count the padding"):
        own_workloads.build(
            written(tmp_path, framework, ones + "PADDING = 0", loss=None), framework
        )


def test_padding_that_cant_be_continued_is_left_alone_and_named(tmp_path):
    extra = "def more(inputs): return {'places': np.indices(inputs.shape)[1]}"
    data = opened(written(tmp_path, "pytorch", extra))
    assert "doesn't pad `places` with one value" in data.remarks[0]
    assert data.train.read_fixed([0])["inputs"].all()


def test_items_without_targets_need_an_objective(tmp_path):
    extra = "def split(rows, seed): return task.Items([{'image': 1.0, 'label': 2}])"
    with pytest.raises(UsageError, match=r"image, label, and no `targets`.*targets=KEY"):
        opened(written(tmp_path, "pytorch", extra))


def test_a_batch_needs_a_row_for_each_item():
    with pytest.raises(UsageError, match="a row for each item"):
        Items(TEXTS, collate=lambda texts: {"inputs": np.zeros(5), "targets": np.zeros(len(texts))})
