"""Translating: German to English, spelling to sounds, or a user's pairs."""

import dataclasses
import functools
import itertools
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.common.metrics import Metric
from timetrial.datasets import (
    conversions,
    ledger,
    pairs,
    references,
    split_files,
    tables,
    tfrecords,
    vocabularies,
)
from timetrial.datasets.examples import Data, Reordered
from timetrial.datasets.ledger import Spot
from timetrial.datasets.vocabularies import EOS
from timetrial.workloads import data_sources, settings
from timetrial.workloads.families import algoperf_task, proxy_task
from timetrial.workloads.families.translation import metrics
from timetrial.workloads.families.translation.config import TranslationConfig
from timetrial.workloads.family import DataFlags, DataSource, Family, SmallCase
from timetrial.workloads.task import DataChoice, Task

_TOKENIZER = "wmt_sentencepiece_model"
_CORPORA = {"train": "wmt17_translate", "validation": "wmt14_translate", "test": "wmt14_translate"}
_ENCODED_AT_ONCE = 4096
_SIDES = ("source", "target")
_PHONES = (
    "AA AE AH AO AW AY B CH D DH EH ER EY F G HH IH IY JH K L M N NG OW OY P R S SH T TH UH UW V "
    "W Y Z ZH"
)
#: The twin's tokens.
_SYMBOLS = ["?", "?", "?", *string.ascii_lowercase, *_PHONES.split()]

_Texts = Iterator[tuple[Spot, list[str]]]


def _has_official(folder: Path) -> bool:
    return (folder / _CORPORA["train"]).is_dir()


def _read_official(task: Task[TranslationConfig], folder: Path, flags: DataFlags) -> Data:
    advice, model = "AlgoPerf's data set-up trains it.", folder / _TOKENIZER
    vocabulary, files = vocabularies.read(model, task.config.vocab_size, advice), {}
    for split, corpus in _CORPORA.items():
        home = folder / corpus / "de-en" / "1.0.0"
        if shards := tfrecords.shards(home, f"{corpus}-{split}", optional=split == "test"):
            files[split] = shards
    encoded = {split: _encoded(_records(paths), vocabulary) for split, paths in files.items()}
    # Without their texts: the references are what the ids spell.
    bare = {split: ((spot, ids, ()) for spot, ids, _ in each) for split, each in encoded.items()}
    return _converted(task, files, bare, vocabulary, [model])


def _read_own(task: Task[TranslationConfig], folder: Path) -> Data:
    found = tables.find(folder, "the columns `source` and `target`")
    columns = {side: side for side in _SIDES} | (task.data.columns or {})
    read = tables.with_columns(found.splits, **columns)
    train, names = found.splits["train"], [columns[side] for side in _SIDES]
    texts = (text for _, pair in _rows(read["train"], names) for text in pair)
    vocabulary = vocabularies.trained(texts, train, task.config.vocab_size, names)
    encoded = {split: _encoded(_rows(each, names), vocabulary) for split, each in read.items()}
    splits = _converted(task, found.splits, encoded, vocabulary, train)
    assert splits.detokenize is not None
    bleu, contents = metrics.bleu_for(splits.validation, splits.detokenize), dict(splits.contents)
    contents["validation"] += f". {bleu}"
    return dataclasses.replace(
        splits,
        scores_as_before=splits.scores_as_before and bleu == metrics.Bleu(),
        contents=contents,
        left_out=found.left_out + tables.left_out(read, names) + splits.left_out,
    )


def _dictionary(one_in: int) -> DataSource:
    """The pronouncing dictionary, with one in so many of its training words."""

    def read(task: Task[TranslationConfig], file: Path) -> Data:
        train = itertools.islice(_words(file, held_out=False), 0, None, one_in)
        words = {"train": train, "validation": _words(file, held_out=True)}
        data = _converted(task, {split: [file] for split in words}, words, None, [], one_in)
        return dataclasses.replace(data, left_out=())  # Words that are too long are no part of it.

    file = "pocketsphinx/model/en-us/cmudict-en-us.dict"
    return data_sources.packaged(read, "pocketsphinx", file, fixes=("vocab_size",))


def _synthetic(config: TranslationConfig, count: int) -> Data:
    draws = np.random.RandomState(0)

    def sentence() -> list[int]:
        tokens = draws.randint(config.length // 4 + 1)
        return [*draws.randint(EOS + 1, config.vocab_size, tokens), EOS]

    arrays = pairs.as_arrays(((sentence(), sentence()) for _ in range(64)), config.length)
    packed, single = (pairs.Pairs(arrays, config.length, packs) for packs in (True, False))
    return Data(packed, Reordered(single), detokenize=str)


def _converted(
    task: Task[TranslationConfig],
    files: Mapping[str, list[Path]],
    rows: Mapping[str, Iterable[pairs.Pair]],
    vocabulary: "vocabularies.Vocabulary | None",
    tokenizer_files: Sequence[Path],
    *choices: object,
) -> Data:
    """A split's `rows` are read only if it isn't in the cache. The twin has no `vocabulary`.

    `choices` is whatever else the rows depend on.
    """
    length, found, single, contents = task.config.length, {}, {}, {}
    for split, paths in files.items():
        origin = f"{split!r} in {paths[0]}"
        convert = functools.partial(pairs.converted, rows[split], length, vocabulary, origin)
        key = (length, task.config.vocab_size, split, task.data.columns, *choices)
        arrays = conversions.arrays("sentences", [*paths, *tokenizer_files], convert, key)
        found[split], count = arrays, len(arrays["sizes"])
        single[split] = references.attached(pairs.Pairs(arrays, length, False), arrays)
        contents[split] = ledger.contents(count, "pair", paths)
        if not count:
            reasons = "".join(f" Left out: {each}" for each in arrays["left_out"])
            raise UsageError(f"{paths[0]} has no examples for the split {split!r}.{reasons}")
    text = functools.partial(vocabularies.text_of, vocabulary) if vocabulary else _symbols
    return Data(
        pairs.Pairs(found["train"], length, packed=True),
        Reordered(single["validation"]),
        single.get("test"),
        eval_train=single["train"],
        detokenize=text,
        scores_as_before=not any(references.has_any(found[n]) for n in found if n != "train"),
        contents=contents,
        left_out=ledger.left_out(found),
    )


def _records(paths: list[Path]) -> _Texts:
    for path in paths:
        with tfrecords.explained(path):
            for number, record in enumerate(tfrecords.read(path), 1):
                (german,), (english,) = tfrecords.features(record, "de", "en")
                yield Spot(path, number, "record"), [german.decode(), english.decode()]


def _rows(found: list[tables.Table], names: list[str]) -> _Texts:
    for spot, texts in tables.records(found, names):
        if not all(texts):
            raise UsageError(f"{spot} lacks its source or its target.")
        yield spot, texts


def _encoded(rows: _Texts, vocabulary: vocabularies.Vocabulary) -> Iterator[pairs.Pair]:
    while some := list(itertools.islice(rows, _ENCODED_AT_ONCE)):
        spots, texts = zip(*some, strict=True)
        sides = (vocabulary.encode(list(side), add_eos=True) for side in zip(*texts, strict=True))
        yield from zip(spots, zip(*sides, strict=True), texts, strict=True)


def _words(file: Path, held_out: bool) -> Iterator[pairs.Pair]:
    """Each plain word's first pronunciation. Words that start alike share a split."""
    ids = {symbol: number for number, symbol in enumerate(_SYMBOLS)}
    entries = map(str.split, file.read_text(encoding="utf-8").splitlines())
    for line, (word, *phones) in enumerate(entries, 1):
        if word.isascii() and word.isalpha() and split_files.is_held_out(word[:6]) == held_out:
            sides = [[*(ids[symbol] for symbol in side), EOS] for side in (word, phones)]
            yield Spot(file, line), sides, ()


def _symbols(ids: list[int]) -> str:
    return " ".join(_SYMBOLS[each] for each in ids)


FAMILY = Family(
    package=__package__,
    config=TranslationConfig,
    data={
        "wmt": data_sources.algoperf(
            _read_official,
            is_in=_has_official,
            folders=("wmt",),
            expected=(
                "wmt17_translate/ and wmt14_translate/, which TFDS builds as de-en, and the "
                f"{_TOKENIZER} that AlgoPerf's data set-up trains."
            ),
            test_target=30.7219,
            test_examples=3_003,
        ),
        "cmudict": _dictionary(one_in=1),
        "cmudict_few": _dictionary(one_in=120),
        None: data_sources.own_folder(_read_own),
    },
    synthetic=_synthetic,
    compute_metrics=metrics.compute_metrics,
    metric_names=("accuracy", "bleu", "loss"),
    data_columns=dict.fromkeys(_SIDES, settings.TEXT),
    libraries=("sacrebleu", "sentencepiece"),
    extra="translation",
    # An eval pass holds at most 2 GiB of logits on a device.
    max_eval_rows=lambda config: 2**29 // (config.length * config.vocab_size),
    properties=lambda config: {
        "pre_ln": True,
        "attention_temp": 1.0,
        "activation": "relu",
        "glu": False,
    },
    has_attention=True,
    supports_remat=True,
    small_case=SmallCase(
        config={
            "vocab_size": 128,
            "width": 128,
            "heads": 2,
            "layers": 1,
            "mlp_width": 128,
            "length": 16,
        },
        random_settings=("dropout_rate",),
    ),
)
OFFICIAL = algoperf_task(
    name="wmt",
    family=FAMILY,
    config=TranslationConfig(
        vocab_size=32_000,
        width=1024,
        heads=16,
        layers=6,
        mlp_width=1024,
        length=256,
        dropout_rate=0.1,
    ),
    data=DataChoice("wmt"),
    metric=Metric("bleu", higher_is_better=True),
    target=30.8491,
    budget_sec=16_114,
    eval_period_sec=644,
    step_hint=120_000,
    batch_size=128,
    eval_batch_size=128,
    num_train_examples=5_906_184,
    num_validation_examples=3_000,
    num_eval_train_examples=3_072,
)
TWIN = Task(
    name="cmudict_transformer",
    family=FAMILY,
    metric=OFFICIAL.metric,
    config=TranslationConfig(
        vocab_size=68, width=64, heads=4, layers=2, mlp_width=128, length=24, dropout_rate=0.0
    ),
    data=DataChoice(
        "cmudict", fingerprint="88b2f599f9ebd96a396f33cfe3935899a2563c5d62d106e4fa312bd8eeca7367"
    ),
    target=64.3,
    budget_sec=260,
    eval_period_sec=5.6,
    step_hint=1000,
    batch_size=32,
    eval_batch_size=32,
    num_validation_examples=256,
    num_eval_train_examples=32,
    group="laptop",
)
# So few words that, as on WMT, the model overfits without dropout.
PROXY = proxy_task(
    TWIN,
    name="wmt_proxy",
    config=dataclasses.replace(
        TWIN.config, heads=8, layers=1, mlp_width=64, length=16, dropout_rate=0.1
    ),
    data=DataChoice(
        "cmudict_few",
        fingerprint="0cc83fa596ca4c215612eaa7fa67cce6e8628c1754b912d7452ba8970be966db",
    ),
    target=48.0,
    steps=8000,
    batch_size=4,
    eval_batch_size=256,
    num_validation_examples=768,
    num_eval_train_examples=64,
)
BUILT_IN = (OFFICIAL, TWIN, PROXY)
