"""Translating: German to English, spelling to sounds, or a user's pairs."""

import dataclasses
import functools
import itertools
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import (
    conversions,
    examples,
    host,
    ledger,
    pairs,
    references,
    split_files,
    tables,
    tfrecords,
    vocabularies,
)
from timetrial.datasets.examples import Examples, Reordered
from timetrial.datasets.ledger import Spot
from timetrial.datasets.vocabularies import EOS
from timetrial.workloads import losses, settings, twinned
from timetrial.workloads.translation.bleu import Bleu
from timetrial.workloads.translation.built_in import OFFICIAL, TWIN

_TOKENIZER = "wmt_sentencepiece_model"
_CORPORA = {"train": "wmt17_translate", "validation": "wmt14_translate", "test": "wmt14_translate"}
_ENCODED_AT_ONCE = 4096
_SAMPLED_REFERENCES = 512
_SIDES = ("source", "target")
_PHONES = (
    "AA AE AH AO AW AY B CH D DH EH ER EY F G HH IH IY JH K L M N NG OW OY P R S SH T TH UH UW V "
    "W Y Z ZH"
)
#: The twin's tokens.
_SYMBOLS = ["?", "?", "?", *string.ascii_lowercase, *_PHONES.split()]

_Texts = Iterator[tuple[Spot, list[str]]]


class Task(twinned.Task):
    built_in = (OFFICIAL, TWIN)
    official_data = twinned.Official(
        folders=("wmt",),
        expected=(
            "wmt17_translate/ and wmt14_translate/, which TFDS builds as de-en, and the "
            f"{_TOKENIZER} that AlgoPerf's data set-up trains."
        ),
        test_target=30.7219,
        test_examples=3_003,
    )
    twin_data = twinned.Twin(
        "pocketsphinx", "pocketsphinx/model/en-us/cmudict-en-us.dict", fixes=("vocab_size",)
    )
    libraries, extra = ("sacrebleu", "sentencepiece"), "translation"
    figure_names = ("accuracy", "bleu", "loss")
    column_rules: ClassVar[Mapping[str, settings.Rule]] = dict.fromkeys(_SIDES, settings.TEXT)

    def __init__(self, definition: Any) -> None:
        super().__init__(definition)
        # An eval pass holds at most 2 GiB of logits on a device.
        self.most_eval_rows = 2**29 // (self.shape.length * self.shape.vocab_size)

    def holds_official(self, folder: Path) -> bool:
        return (folder / _CORPORA["train"]).is_dir()

    def open_official(self, folder: Path) -> twinned.Splits:
        advice, model = "AlgoPerf's data set-up trains it.", folder / _TOKENIZER
        vocabulary, files = vocabularies.read(model, self.shape.vocab_size, advice), {}
        for split, corpus in _CORPORA.items():
            home = folder / corpus / "de-en" / "1.0.0"
            if shards := tfrecords.shards(home, f"{corpus}-{split}"):
                files[split] = shards
            elif split != "test":
                raise UsageError(f"{home} has no {corpus}-{split}.tfrecord-*.")

        def read(split: str) -> Iterator[pairs.Pair]:
            return (
                (spot, ids, ()) for spot, ids, _ in _encoded(_records(files[split]), vocabulary)
            )

        return self._converted(files, read, vocabulary, [model])

    def open_own(self, folder: Path) -> twinned.Splits:
        found = tables.find(folder, "the columns `source` and `target`")
        columns = {side: side for side in _SIDES} | (self.definition.data.columns or {})
        read = {name: tables.with_columns(each, **columns) for name, each in found.splits.items()}
        train, names = found.splits["train"], [columns[side] for side in _SIDES]
        vocabulary = vocabularies.trained(
            lambda: (text for _, texts in _rows(read["train"], names) for text in texts),
            train,
            self.shape.vocab_size,
            names,
        )
        splits = self._converted(
            found.splits,
            lambda split: _encoded(_rows(read[split], names), vocabulary),
            vocabulary,
            train,
        )
        assert splits.detokenize is not None
        bleu, contents = _bleu_for(splits.validation, splits.detokenize), dict(splits.contents)
        contents["validation"] += f". {bleu}"
        unused = tables.left_out((table for each in read.values() for table in each), names)
        return dataclasses.replace(
            splits,
            scores_as_before=splits.scores_as_before and bleu == Bleu(),
            contents=contents,
            left_out=found.left_out + unused + splits.left_out,
        )

    def open_twin(self, file: Path) -> twinned.Splits:
        files = {name: [file] for name in ("train", "validation")}
        splits = self._converted(files, lambda split: _words(file, split != "train"), None, [])
        # Its few words that are too long are no part of it.
        return dataclasses.replace(splits, left_out=())

    def made_up(self, examples: int) -> twinned.Splits:
        draws, shape = np.random.RandomState(0), self.shape

        def sentence() -> list[int]:
            return [
                *draws.randint(EOS + 1, shape.vocab_size, draws.randint(shape.length // 4 + 1)),
                EOS,
            ]

        arrays = pairs.as_arrays(((sentence(), sentence()) for _ in range(64)), shape.length)
        packed, single = (pairs.Pairs(arrays, shape.length, packs) for packs in (True, False))
        return twinned.Splits(packed, Reordered(single), detokenize=str)

    def figures(self, scores: Mapping[str, Any]) -> dict[str, float]:
        assert self.data is not None and self.data.detokenize is not None
        ours, true = (
            _texts(scores[k], self.data.detokenize) for k in ("translations", "references")
        )
        sums = {key: scores[key] for key in ("loss", "count", "correct")}
        bleu = self._bleu(ours, references.restored(true, scores))
        return losses.figures(sums, "accuracy") | {"bleu": bleu}

    def properties(self) -> dict[str, Any]:
        fixed = {"pre_ln": True, "attention_temp": 1.0, "activation": "relu", "glu": False}
        return super().properties() | fixed

    @functools.cached_property
    def _bleu(self) -> Bleu:
        assert self.data is not None and self.data.detokenize is not None
        if self.is_official or self.is_twin or self.data.revision <= examples.LAST_SAMPLED_REVISION:
            return Bleu()
        return _bleu_for(self.data.validation, self.data.detokenize)

    def _converted(
        self,
        files: Mapping[str, list[Path]],
        read: Callable[[str], Iterable[pairs.Pair]],
        vocabulary: Any,
        tokenizer_files: Sequence[Path],
    ) -> twinned.Splits:
        """The twin has no `vocabulary`."""
        length, found, single, contents = self.shape.length, {}, {}, {}
        for split, paths in files.items():

            def convert(split: str = split) -> dict[str, np.ndarray]:
                host.notify(f"Packing the pairs of {split!r} in {files[split][0]}.")
                return pairs.converted(read(split), length, vocabulary)

            key = (length, self.shape.vocab_size, split, self.definition.data.columns)
            arrays = conversions.arrays("sentences", [*paths, *tokenizer_files], convert, key)
            found[split], count = arrays, len(arrays["sizes"])
            single[split] = references.attached(pairs.Pairs(arrays, length, False), arrays)
            contents[split] = ledger.contents(count, "pair", paths)
            if not count:
                reasons = "".join(f" Left out: {each}" for each in arrays["left_out"])
                raise UsageError(f"{paths[0]} has no examples for the split {split!r}.{reasons}")
        text = functools.partial(vocabularies.text_of, vocabulary) if vocabulary else _symbols
        return twinned.Splits(
            pairs.Pairs(found["train"], length, packed=True),
            Reordered(single["validation"]),
            single.get("test"),
            eval_train=single["train"],
            detokenize=text,
            scores_as_before=not any(references.has_any(found[n]) for n in found if n != "train"),
            contents=contents,
            left_out=ledger.left_out(found),
        )


def _bleu_for(validation: Examples, text: Callable[[list[int]], str]) -> Bleu:
    batch = validation.read_fixed(examples.spread(len(validation), _SAMPLED_REFERENCES))
    return Bleu.suiting(references.restored(_texts(batch["targets"], text), batch))


def _texts(rows: np.ndarray, text: Callable[[list[int]], str]) -> list[str]:
    return [text(_sentence(row)) for row in rows.tolist()]


def _sentence(row: list[int]) -> list[int]:
    """As AlgoPerf scores it, one that never ends is only its first token."""
    return row[: row.index(EOS)] if EOS in row else row[:1]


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


def _encoded(rows: _Texts, vocabulary: Any) -> Iterator[pairs.Pair]:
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
