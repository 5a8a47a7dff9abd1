"""WMT's records, packing, beam search and BLEU."""

import built_ins
import family_samples as samples
import jax
import numpy as np
import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from trials import FRAMEWORKS

from timetrial.common.errors import UsageError
from timetrial.datasets import pairs, references, vocabularies
from timetrial.workloads.families.translation import jax as jax_search
from timetrial.workloads.families.translation import metrics
from timetrial.workloads.families.translation import pytorch as pytorch_search
from timetrial.workloads.families.translation.metrics import Bleu

VALUES = built_ins.values("wmt")


@pytest.mark.parametrize("case", VALUES["bleu"])
def test_bleu_is_algoperfs(case):
    assert Bleu()(case["hypotheses"], case["references"]) == pytest.approx(case["score"], abs=1e-4)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_search_is_algoperfs(framework):
    case = VALUES["beam_search"]
    rows, length, size = case["batch"], case["max_length"], case["vocab_size"]
    table = np.float32(
        2 * np.random.RandomState(case["seed"]).standard_normal((rows, length, size, size))
    )
    each = np.arange(rows)[:, None]
    if framework == "jax":
        table = jax.numpy.asarray(table)
        best, scores = jax_search.beam_search(
            lambda n, last, _: (table[each, n, last], ()), (), rows, length
        )
    else:
        table = torch.tensor(table)
        best, scores = pytorch_search.beam_search(
            lambda n, last, _: table[each, n, last], rows, length, "cpu"
        )
    assert best.tolist() == [row + [0] * (length - 1 - len(row)) for row in case["best"]]
    assert scores.tolist() == pytest.approx(case["scores"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_cache_changes_no_translation(framework):
    def build(framework):
        workload = built_ins.build(
            "cmudict_transformer", framework, {"vocab_size": 12, "length": 9}
        )
        # A small table and large matrices, or each token would only predict itself.
        weights = built_ins.reference_weights(workload, 5)
        scaled = ((n, w * (1 if w.ndim == 1 or "embedding" in n else 3)) for n, w in weights)
        return workload, workload.with_weights(scaled)

    (workload, model), (plain, (module, _)) = build(framework), build("pytorch")
    rows = workload.sample(6, evaluates=True)
    found = np.asarray(workload.eval_outputs(model, workload.to_device(rows))["translations"])
    inputs, prefixes = (
        plain.to_device(rows)["inputs"].repeat_interleave(4, 0),
        torch.zeros(6, 4, 0).long(),
    )

    def uncached(n, last_BW, parents_BW):
        nonlocal prefixes
        prefixes = torch.cat(
            (prefixes[torch.arange(6)[:, None], parents_BW], last_BW[..., None]), -1
        )
        x = module._embed(prefixes.flatten(0, 1), None)
        sources = module._sources({"inputs": inputs}, (inputs > 0)[:, None, None])
        for layer, source in zip(module.decoder.decoder.layers, sources, strict=True):
            x = layer(x, torch.ones(n + 1, n + 1).bool().tril(), source)
        return module._logits(x[:, -1]).view(6, 4, -1)

    with torch.no_grad():
        expected = pytorch_search.beam_search(uncached, 6, 9, "cpu")[0].numpy()
    assert found.tolist() == expected.tolist()
    assert max(len(set(row)) for row in expected) > 2


@given(st.lists(st.tuples(st.integers(1, 8), st.integers(1, 8)), min_size=1, max_size=30))
def test_packing_keeps_every_pair_once(sizes):
    given = [
        ([n + 3] * source, [n + 103] * target)
        for n, (source, target) in enumerate([(1, 1), *sizes])
    ]
    packed = pairs.Pairs(pairs.as_arrays(given, 8), 8, packed=True)
    batch, found = packed.read_fixed(range(len(packed))), []
    for row in range(len(packed)):
        for segment in range(1, batch["inputs_segmentation"][row].max() + 1):
            places = {s: batch[f"{s}_segmentation"][row] == segment for s in ("inputs", "targets")}
            found.append(tuple(batch[side][row, at].tolist() for side, at in places.items()))
            for side, at in places.items():
                assert batch[f"{side}_position"][row, at].tolist() == list(range(at.sum()))
    assert sorted(found) == given
    np.testing.assert_equal(batch["weights"], batch["targets"] > 0)


def test_algoperfs_folder_is_read_with_its_tokenizer(tmp_path):
    texts = [(samples.sentence(n).upper() + " Ä", samples.sentence(n)) for n in range(40)]
    records = [{"de": [german.encode()], "en": [english.encode()]} for german, english in texts]
    for name, split, own in (
        ("wmt17", "train", records),
        ("wmt14", "validation", records[:13]),
        ("wmt14", "test", records[:3]),
    ):
        home = tmp_path / f"wmt/{name}_translate/de-en/1.0.0"
        samples.write_records(home / f"{name}_translate-{split}.tfrecord-00000-of-00001", own)
    file = samples.workload(tmp_path, "translation", {"length": 64}, data=None)
    with pytest.raises(UsageError, match=r"can't read the tokenizer .*wmt_sentencepiece_model"):
        samples.opened(file, tmp_path)
    model = vocabularies.train((text for pair in texts for text in pair), 64)
    samples.write(tmp_path / "wmt/wmt_sentencepiece_model", model.tobytes())
    opened = samples.opened(file, tmp_path)
    batch = opened.data.test.read_fixed(range(3))
    assert list(batch) == ["inputs", "targets", "weights"]
    sides = (
        [opened.data.detokenize(metrics._sentence(row)) for row in batch[s].tolist()]
        for s in ("inputs", "targets")
    )
    assert list(zip(*sides, strict=True)) == texts[:3]
    assert len(opened.data.train) < len(opened.data.eval_train) == 40


def test_a_perfect_translation_scores_100_and_an_endless_one_next_to_nothing(tmp_path):
    opened = samples.opened(samples.workload(tmp_path, "translation"))
    ids = opened.data.validation.read_fixed(range(13))["targets"]
    scores = dict.fromkeys(("loss", "count", "correct"), np.ones(13)) | {"references": ids}
    assert opened.metrics(scores | {"translations": ids})["bleu"] == pytest.approx(100)
    assert opened.metrics(scores | {"translations": np.where(ids == 2, 0, ids)})["bleu"] == 0


def copied(opened, edit=lambda ids: ids):
    """The BLEU of translations that are the references' ids."""
    batch = opened.data.validation.read_fixed(range(len(opened.data.validation)))
    scores = dict.fromkeys(("loss", "count", "correct"), np.ones(1)) | references.carried(batch)
    texts = {"references": batch["targets"], "translations": edit(batch["targets"])}
    return opened.metrics(scores | texts)["bleu"]


@pytest.mark.parametrize("letters", ["红绿蓝黑白灰", "あいうえおか", "กขคงจฉ"])
def test_a_language_without_spaces_has_a_bleu(tmp_path, letters):
    def row(n):
        return f"{samples.sentence(n)}\t{''.join(np.random.RandomState(n).choice([*letters], 7))}"

    samples.tables(tmp_path / "own", "source\ttarget", row, "tsv")
    opened = samples.opened(samples.workload(tmp_path, "translation", {"length": 32}))
    assert copied(opened) == pytest.approx(100)
    assert copied(opened, lambda ids: ids[::-1]) < 50


def test_chinese_is_scored_as_sacrebleus_zh_does():
    ours, true = ["今天天气很好, OK?", "我喜欢猫和狗"], ["今天的天气很好, OK?", "我喜欢猫和鸟"]
    expected = sacrebleu.corpus_bleu(ours, [true], tokenize="zh").score
    assert Bleu.suiting(true)(ours, true) == pytest.approx(expected) and 50 < expected < 90


def test_references_of_one_word_can_score_100():
    assert Bleu.suiting(samples.WORDS)(samples.WORDS, samples.WORDS) == pytest.approx(100)


def test_unseen_characters_stay_in_the_references_and_are_named(tmp_path):
    file, held_out = samples.workload(tmp_path, "translation"), tmp_path / "own/validation.tsv"
    samples.write(held_out, f"{held_out.read_text()}RED\tred red ßø\n")
    opened = samples.opened(file)
    assert "validation.tsv, line 18 ('ßø')" in opened.data.left_out[0]
    assert 90 < copied(opened) < 99.9


def test_a_long_pair_is_counted_and_half_a_pair_is_refused(tmp_path):
    file, train = samples.workload(tmp_path, "translation"), tmp_path / "own/train.tsv"
    samples.write(train, train.read_bytes() + b"RED\t" + b"red " * 40)
    data = samples.opened(file).data
    assert data.left_out == (
        "1 pair with a side above `model.length`, 16 tokens: train.tsv, line 66.",
    )
    assert data.contents["train"] == "64 pairs in train.tsv"
    samples.write(train, train.read_bytes() + b"\nRED\t\n")
    with pytest.raises(UsageError, match="line 67 lacks its source or its target"):
        samples.opened(file)
