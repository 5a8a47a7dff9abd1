import importlib.util

import data_samples as samples
import numpy as np
import pytest

from timetrial.common.errors import UsageError
from timetrial.datasets.text.sources import algoperf

HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None
needs_tensorflow = pytest.mark.skipif(not HAS_TENSORFLOW, reason="needs TensorFlow")

TRAIN = [[index * 83] * (1 + index % 7) + [50256] for index in range(600)]
VALIDATION = [[50255 - index] * (1 + index % 5) + [50256] for index in range(300)]


def save(folder, train=TRAIN, field="input_ids"):
    import tensorflow as tf

    signature = {field: tf.TensorSpec([None], tf.int64)}
    for name, documents in (("train", [[], *train]), ("val", VALIDATION)):
        records = [{field: np.array(ids, np.int64)} for ids in documents]
        snapshot = tf.data.Dataset.from_generator(records.__iter__, output_signature=signature)
        snapshot.save(str(folder / name))
    return folder


def joined(documents):
    return [token for ids in documents for token in ids]


@needs_tensorflow
def test_snapshots_keep_their_split_and_order(tmp_path, small_shards, monkeypatch):
    source = save(tmp_path / "upstream")
    data = samples.run_prepare(source, tmp_path / "data", tokenizer=None)
    assert (data.source, data.tokenizer, data.vocab_size) == ("algoperf", "gpt2", 50257)
    assert samples.all_tokens(data.train) == joined(TRAIN)
    assert samples.all_tokens(data.validation) == joined(VALIDATION)
    assert not data.complete

    monkeypatch.setattr(algoperf, "_TRAIN_TOKENS", data.train.num_tokens + 5)
    monkeypatch.setattr(algoperf, "_VALIDATION_TOKENS", 1000)
    assert samples.run_prepare(f"algoperf:{source}", tmp_path / "whole", tokenizer=None).complete

    subset = samples.run_prepare(source, tmp_path / "subset", "--max_tokens=1000", tokenizer=None)
    assert samples.all_tokens(subset.train) == joined(TRAIN[:180])
    assert samples.all_tokens(subset.validation) == joined(VALIDATION[:25])
    assert not subset.complete


@needs_tensorflow
def test_wrong_snapshots_are_refused(tmp_path):
    whole, cut = save(tmp_path / "whole"), save(tmp_path / "cut")
    largest = max((cut / "train").rglob("*.snapshot"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    for source, tokenizer, message in [
        (cut, None, "can't read the snapshot .*train"),
        (save(tmp_path / "wide", train=[[70_000]]), None, "outside GPT-2's vocabulary"),
        (save(tmp_path / "named", field="tokens"), None, "input_ids"),
        (whole, "bytes", "hold GPT-2 tokens already"),
    ]:
        with pytest.raises(UsageError, match=message):
            samples.run_prepare(source, tmp_path / "data", tokenizer=tokenizer)


@pytest.mark.skipif(HAS_TENSORFLOW, reason="needs TensorFlow to be absent")
def test_without_tensorflow_the_message_names_it(tmp_path):
    for name in ("train", "val"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "snapshot.metadata").touch()
    with pytest.raises(UsageError, match="pip install tensorflow"):
        samples.run_prepare(tmp_path, tmp_path / "data", tokenizer=None)
