import random
import threading

import numpy as np
import pytest
import torch

from timetrial.common import machine
from timetrial.common.errors import UsageError
from timetrial.datasets.loader import TrainBatches
from timetrial.workloads.task import Arrays, Items

PAIRS = [(np.full(2, n), n % 3) for n in range(10)]


def test_arrays_give_their_rows_in_any_nesting():
    data = Arrays(inputs={"a": np.arange(5), "b": (np.eye(5), [4, 3, 2, 1, 0])}, targets=range(5))
    batch = data.read_fixed([3, 0])
    assert (len(data), batch["targets"].tolist()) == (5, [3, 0])
    assert batch["inputs"]["b"][0].argmax(1).tolist() == [3, 0]
    assert batch["inputs"]["b"][1].tolist() == [1, 4]


def test_a_fingerprint_changes_with_any_value_and_not_with_the_layout():
    x = np.arange(12.0).reshape(4, 3)
    same = Arrays(targets=range(4), inputs=np.asfortranarray(x)).fingerprint
    assert Arrays(inputs=x, targets=range(4)).fingerprint == same
    x[2, 1] += 1e-9
    assert Arrays(inputs=x, targets=range(4)).fingerprint != same


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Arrays(inputs=np.ones((4, 2)), targets=[1, 2]), r"inputs \(4, 2\).*targets \(2,"),
        (lambda: Arrays(inputs=[[1], [1, 2]], targets=[0, 1]), "rows of `inputs` differ"),
        (lambda: Arrays(inputs=[1, 2], targets=["cat", "dog"]), "`targets` holds str"),
        (lambda: Items(iter(PAIRS)), "can't be read at random"),
        (lambda: Items([{"image": 1, "label": 2}], targets="y"), "'image', 'label', and no 'y'"),
        (lambda: Items([(1, 2, 3)]), "a pair"),
        (
            lambda: Items([([1.0], 0), ([1.0, 2], 0)]).read_fixed([0, 1]),
            r"item 1 has inputs \(2,\)",
        ),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_a_pytorch_dataset_and_rows_with_other_names_are_items():
    dataset = torch.utils.data.TensorDataset(torch.eye(4), torch.arange(4))
    rows = [{"image": np.eye(4)[n], "label": n, "id": f"row {n}"} for n in range(4)]
    for items in (Items(dataset), Items(rows, inputs="image", targets="label")):
        batch = items.read_fixed([2, 1])
        assert batch["inputs"].argmax(1).tolist() == batch["targets"].tolist() == [2, 1]


def by_own_generator(item, rng):
    return item[0] + rng.random(), item[1]


def by_global_generators(item, rng):
    return item[0] + random.random() + np.random.rand() + float(torch.rand(())), item[1]


@pytest.mark.parametrize("augment", [by_own_generator, by_global_generators])
def test_augmentation_depends_on_the_seed_and_the_batchs_number_alone(augment):
    def inputs(n, rows=None, seed=0):
        return TrainBatches(items, 10, seed).batch(n, rows)["inputs"][:, 0]

    items = Items(PAIRS, augment)
    assert items.can_read_ahead == (augment is by_own_generator)
    before = torch.get_rng_state(), random.getstate()
    whole = inputs(7)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    random.seed(5)
    assert np.array_equal(
        np.concatenate([inputs(7, np.arange(4)), inputs(7, np.arange(4, 10))]), whole
    )
    # Another epoch and another seed have the same ten examples, and other draws.
    assert len({*whole, *inputs(8), *inputs(7, seed=1)}) == 30


def test_a_source_with_a_generator_of_its_own_is_refused():
    own = np.random.default_rng()
    with pytest.raises(UsageError, match="differs each time"):
        assert Items(PAIRS, lambda item, rng: (item[0] + own.random(), item[1])).fingerprint


def test_items_are_decoded_side_by_side(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    both = threading.Barrier(2, timeout=30)

    def meet(item, rng):
        if threading.current_thread() is not threading.main_thread():
            both.wait()
        return item

    assert Items(PAIRS, meet).read_fixed([4, 5])["inputs"][:, 0].tolist() == [4, 5]


def test_an_error_names_its_item():
    with pytest.raises(ZeroDivisionError) as caught:
        Items(PAIRS, lambda item, rng: (item[0], 1 / int(item[0][0] != 7)))
    assert caught.value.__notes__ == ["It was reading item 7."]
