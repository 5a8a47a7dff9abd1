"""What would give a wrong number is found before the clock starts, and its row is named."""

import numpy as np
import own_workloads
import pytest
import trials

from timetrial.common.errors import UsageError
from timetrial.datasets import arrays, survey
from timetrial.datasets.examples import Data
from timetrial.runners import dispatch
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.trials.checks import model_check
from timetrial.runners.trials.evaluation import Evaluator
from timetrial.workloads import registry
from timetrial.workloads.task import Arrays, Items

BINARY = {"loss": "'binary_cross_entropy'"}
SQUARED = {"loss": "'squared_error'"}
LAYERS = {
    "pytorch": "def pytorch_model(): return nn.Sequential(nn.Linear(6, {n}), {last})",
    "jax": "def jax_model(): return nn.Sequential([nn.Dense({n}), {last}])",
}
LAST = {
    "pytorch": {None: "", "sigmoid": "nn.Sigmoid()", "softmax": "nn.Softmax(-1)"},
    "jax": {None: "", "sigmoid": "nn.sigmoid", "softmax": "nn.softmax"},
}
EDITED = """
def split(rows, seed):
    (x, y), more = arrays(rows, seed), {{}}
    {edit}
    return task.Arrays(inputs=x, targets=y, **more)
"""
DISTANCE = "def metrics(outputs, targets): return {'far': np.abs(outputs[:, 0] - targets).mean()}"
HITS = "def metrics(outputs, targets): return {'hits': (outputs.argmax(1) == targets).mean()}"


def write(folder, framework, edit="pass", n=3, last=None, extra="", **settings):
    model = LAYERS[framework].format(n=n, last=LAST[framework][last])
    text = "\n".join((model, EDITED.format(edit=edit), extra))
    return own_workloads.write(folder, framework, text, **settings)


def inspected(path, framework="pytorch", **options):
    workload = own_workloads.build(path, framework)
    evaluator = Evaluator(workload, workload.data, Ranks())
    model_check.inspect(workload, workload.data, evaluator, **options)
    return workload.data.remarks


def opened(path):
    task = registry.find_task(str(path))
    return task.open(task.locate(""))


REFUSED = {
    "signs": (dict(edit="y = np.sign(x[:, 0])", n=1, **BINARY), "has -1 in `targets`, which looks"),
    "signs_as_classes": ({"edit": "y = 2 * (y > 0) - 1", "n": 2}, "looks like a class"),
    "around_zero": ({"edit": "y = y - 1"}, "looks like a class"),
    "real_numbers": (dict(edit="y = np.tanh(x[:, 0])", n=1, **BINARY), "looks like a class"),
    "one_too_high": ({"edit": "y[70:71] = 3"}, "row 70 of 'train' has 3 in `targets`.* 0 to 2"),
    "in_the_first_row": ({"edit": "y[0] = 7"}, "row 0 of 'train' has 7 in `targets`"),
    "from_one": ({"edit": "y = y + 1"}, "Do the labels count from 1"),
    "a_mask_of_255": (dict(edit="y = 255 * (y > 0)", n=1, **BINARY), "has 255 in `targets`"),
    "several_labels": ({"edit": "y = np.ones((rows, 3))"}, "row 0 of 'train' sum to 3"),
    "nan_input": ({"edit": "x[70:71, 2] = np.nan"}, "row 70 of 'train' has nan in `inputs`"),
    "beyond_fp32": ({"edit": "x[70:71] = 1e39"}, r"row 70 of 'train' has 1e\+39"),
    "nan_target": (
        dict(edit="y = x[:, 0].copy(); y[80:] = np.nan", n=1, **SQUARED)
        | {"metric": "task.Metric('loss', False)"},
        "row 80 of 'train' has nan in `targets`",
    ),
    "negative_weight": ({"edit": "more['weights'] = y - 1.0"}, "A weight is 0 or more"),
    "sigmoid": (dict(edit="y = y > 0", n=1, last="sigmoid", **BINARY), "returns probabilities"),
    "softmax": ({"last": "softmax"}, "returns probabilities"),
    "met_already": ({"target": 0.01}, "already meets the target"),
    "a_distance_that_rises": (
        dict(n=1, extra=DISTANCE, metric="task.Metric('far', True)", **SQUARED),
        "0 for perfect predictions. So it needs higher_is_better=False",
    ),
    "hits_that_fall": ({"extra": HITS, "metric": "task.Metric('hits', False)"}, "better=True"),
    "a_usual_name": ({"metric": "task.Metric('val_RMSE', True)"}, "needs higher_is_better=False"),
}


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize(
    ("framework", "case"),
    [
        *(("pytorch", case) for case in REFUSED),
        *(("jax", case) for case in ("one_too_high", "sigmoid")),
    ],
)
def test_a_wrong_number_is_refused(tmp_path, framework, case):
    settings, message = REFUSED[case]
    with pytest.raises(UsageError, match=message):
        inspected(write(tmp_path, framework, **settings), framework)


def test_an_index_beyond_an_embedding_is_named(tmp_path):
    extra = "def pytorch_model(): return nn.Embedding(3, 3)"
    with pytest.raises(UsageError, match="row 70 of 'train' has 5 in `inputs`"):
        inspected(write(tmp_path, "pytorch", "x = y.copy(); x[70:71] = 5", extra=extra))


SMALL_LOGITS = """
def pytorch_model():
    layer = nn.Linear(6, 1)
    layer.weight.data *= 0.01
    layer.bias.data[:] = 0.5
    return layer
"""
COPES = """
class Imputing(nn.Linear):
    def forward(self, x):
        return super().forward(x.nan_to_num())
def pytorch_model(): return Imputing(6, 3)
"""


@pytest.mark.parametrize(
    ("settings", "remark"),
    [
        ({"edit": "y[::2] = -100"}, None),
        ({"edit": "y[70:73] = -1"}, "3 negative labels are left out"),
        (dict(edit="y = y - 1", n=1, **BINARY), "negative labels are left out"),
        (dict(edit="y = y > 0", extra=SMALL_LOGITS, **BINARY), None),
        ({"edit": "y = np.eye(3)[y]; y[5] = 0; more['weights'] = y.sum(1)"}, None),
        ({"edit": "x[70:71, 2] = np.nan", "extra": COPES}, "row 70 of 'train' has nan"),
        ({"extra": HITS, "metric": "task.Metric('hits', True)", "target": 0.99}, None),
    ],
)
def test_what_is_meant_is_allowed(tmp_path, settings, remark):
    notes = inspected(write(tmp_path, "pytorch", **settings))
    assert remark in notes[0] if remark else not notes


def test_a_stored_trial_is_not_refused(tmp_path):
    path = write(tmp_path, "pytorch", "y = y - 1", target=0.01)
    assert "negative labels" in inspected(path, is_resumed=True)[0]


def test_a_toml_files_target_must_need_training(lab, capsys):
    assert lab.run("pytorch", workload=lab.workload(target=1000)) == 2
    assert "already meets the target" in capsys.readouterr().err


def test_an_overlap_is_counted_named_and_marked(lab, capsys):
    extra = """
        def data():
            x, y = arrays(100, 0)
            held_out = task.Arrays(inputs=x[90:].astype(np.float32), targets=y[90:].astype("i4"))
            return {"train": task.Arrays(inputs=x[:93], targets=y[:93]), "validation": held_out}
    """
    path = own_workloads.write(lab.path, "pytorch", extra)
    mark = "3 of 10 validation examples are also in training"
    assert dispatch.main(["prepare", f"--workload={path}"]) == 0
    assert f"{mark}: row 0 of 'validation' equals row 90 of 'train'" in capsys.readouterr().err
    assert lab.run("pytorch", workload=path, max_global_steps=1) == 0
    assert mark in trials.result(lab.trial("pytorch"))["non_standard"]


def surveyed(train, validation):
    return survey.surveyed(Data(train, validation), lambda *unused: None)


def test_augmentation_neither_hides_an_overlap_nor_makes_one():
    pairs = [(np.full(2, float(n)), 0) for n in range(20)]
    noisy = Items(pairs[:12], lambda item, rng: (item[0] + rng.random(), item[1]))
    assert surveyed(noisy, Items(pairs[10:])).departures[0].startswith("2 of 10")
    drawn = Items(range(12), lambda item, rng: (rng.random(2), 0))
    assert surveyed(drawn, drawn).departures == ()


def test_a_large_split_is_sampled_and_says_so(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_SEC", 0)
    monkeypatch.setattr(survey, "WHOLE_SEC", 0)
    data = surveyed(*(Arrays(targets=np.arange(n, n + 999)) for n in (0, 1000)))
    assert "only a sample of the split 'train' was checked: 16 of its 999" in data.remarks[0]
    assert data.checksum is None


def test_one_label_among_many_items_changes_the_checksum_and_the_chunks_dont(monkeypatch):
    pairs, held_out = [(n, n % 2) for n in range(500)], Items([(-1, 0)])
    first = surveyed(Items(pairs), held_out).checksum
    monkeypatch.setattr(survey, "_CHUNK_SEC", 0)
    assert surveyed(Items(pairs), held_out).checksum == first
    pairs[3] = (3, 0)
    assert surveyed(Items(pairs), held_out).checksum not in (None, first)


def test_the_fingerprint_of_large_arrays_covers_every_label(monkeypatch):
    monkeypatch.setattr(arrays, "_MOST_HASHED_BYTES", 1000)
    x, y = np.zeros((100, 50)), np.zeros(100, int)
    before = Arrays(inputs=x, targets=y.copy())
    y[7] = 1
    after = Arrays(inputs=x, targets=y)
    assert before.fingerprint != after.fingerprint
    assert before.sampled_fingerprint == after.sampled_fingerprint


def test_a_part_of_a_split_is_a_fair_sample_but_for_a_stored_trial(tmp_path):
    sizes = {"num_validation_examples": 7, "num_eval_train_examples": 32}
    data = opened(write(tmp_path, "pytorch", "y = np.arange(rows) * 3 // rows", **sizes))

    def classes(data):
        parts = ((data.validation, 7), (data.eval_train, 32))
        return [len(set(each.read_fixed(range(count))["targets"])) for each, count in parts]

    assert classes(data) == [3, 3] and not data.scores_as_before
    assert classes(data.of_revision(2)) == [1, 1]
