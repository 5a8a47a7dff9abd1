"""Translating: German to English, spelling to sounds, or a user's pairs."""

import functools
import itertools
import string
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import conversions, host, pairs, split_files, tfrecords, vocabularies
from timetrial.datasets.examples import Reordered
from timetrial.datasets.vocabularies import EOS
from timetrial.workloads import losses, twinned
from timetrial.workloads.translation.built_in import OFFICIAL, TWIN

_TOKENIZER = "wmt_sentencepiece_model"
_CORPORA = {"train": "wmt17_translate", "validation": "wmt14_translate", "test": "wmt14_translate"}
_ENCODED_AT_ONCE = 4096
_PHONES = (
    "AA AE AH AO AW AY B CH D DH EH ER EY F G HH IH IY JH K L M N NG OW OY P R S SH T TH UH UW V "
    "W Y Z ZH"
)
#: The twin's tokens.
_SYMBOLS = ["?", "?", "?", *string.ascii_lowercase, *_PHONES.split()]

_Texts = Iterator[tuple[str, str]]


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

    def __init__(self, definition: Any) -> None:
        super().__init__(definition)
        # An eval pass holds at most 2 GiB of logits on a device.
        self.most_eval_rows = 2**29 // (self.shape.length * self.shape.vocab_size)

    def holds_official(self, folder: Path) -> bool:
        return (folder / _CORPORA["train"]).is_dir()

    def open_official(self, folder: Path) -> twinned.Splits:
        advice, model = "AlgoPerf's data set-up trains it.", folder / _TOKENIZER
        vocabulary, found = vocabularies.read(model, self.shape.vocab_size, advice), {}
        for split, corpus in _CORPORA.items():
            home = folder / corpus / "de-en" / "1.0.0"
            if files := tfrecords.shards(home, f"{corpus}-{split}"):
                found[split] = self._converted(
                    split, [*files, model], _encoded(_records(files), vocabulary)
                )
            elif split != "test":
                raise UsageError(f"{home} has no {corpus}-{split}.tfrecord-*.")
        return self._splits(found, functools.partial(vocabularies.text_of, vocabulary))

    def open_own(self, folder: Path) -> twinned.Splits:
        if not (files := split_files.by_split(folder, "csv|tsv")):
            raise UsageError(f"{folder} needs train.tsv and validation.tsv, or .csv files.")
        train, size = files["train"], self.shape.vocab_size

        def tokenizer() -> dict[str, np.ndarray]:
            return {"model": vocabularies.train(itertools.chain.from_iterable(_rows(train)), size)}

        vocabulary = vocabularies.load(
            conversions.arrays("pieces", train, tokenizer, size)["model"]
        )
        found = {
            split: self._converted(split, [*paths, *train], _encoded(_rows(paths), vocabulary))
            for split, paths in files.items()
        }
        for split, arrays in found.items():
            if too_long := int(arrays["too_long"][0]):
                host.notify(
                    f"Left out of {split!r}: {too_long:,} pairs with a side above `model.length`, "
                    f"{self.shape.length} tokens."
                )
        return self._splits(found, functools.partial(vocabularies.text_of, vocabulary))

    def open_twin(self, file: Path) -> twinned.Splits:
        names = ("train", "validation")
        found = {
            name: self._converted(name, [file], _words(file, name != "train")) for name in names
        }
        return self._splits(found, lambda ids: " ".join(_SYMBOLS[each] for each in ids))

    def made_up(self, examples: int) -> twinned.Splits:
        draws, shape = np.random.RandomState(0), self.shape

        def sentence() -> list[int]:
            return [
                *draws.randint(EOS + 1, shape.vocab_size, draws.randint(shape.length // 4 + 1)),
                EOS,
            ]

        arrays = pairs.as_arrays(((sentence(), sentence()) for _ in range(64)), shape.length)
        return self._splits({"train": arrays, "validation": arrays}, str)

    def figures(self, scores: Mapping[str, Any]) -> dict[str, float]:
        assert self.data is not None and self.data.detokenize is not None
        texts = (
            [self.data.detokenize(_sentence(row)) for row in scores[key].tolist()]
            for key in ("translations", "references")
        )
        sums = {key: scores[key] for key in ("loss", "count", "correct")}
        return losses.figures(sums, "accuracy") | {"bleu": bleu(*texts)}

    def properties(self) -> dict[str, Any]:
        fixed = {"pre_ln": True, "attention_temp": 1.0, "activation": "relu", "glu": False}
        return super().properties() | fixed

    def _converted(self, split: str, sources: list[Path], ids: Iterable[Any]) -> Any:
        def convert() -> dict[str, np.ndarray]:
            host.notify(f"Packing the pairs of {split!r} in {sources[0]}.")
            return pairs.as_arrays(ids, self.shape.length)

        settings = (self.shape.length, self.shape.vocab_size, split)
        return conversions.arrays("pairs", sources, convert, settings)

    def _splits(self, found: dict[str, Any], text: Callable[[list[int]], str]) -> twinned.Splits:
        single = {name: pairs.Pairs(each, self.shape.length, False) for name, each in found.items()}
        return twinned.Splits(
            pairs.Pairs(found["train"], self.shape.length, packed=True),
            Reordered(single["validation"]),
            single.get("test"),
            eval_train=single["train"],
            detokenize=text,
        )


def bleu(translations: list[str], references: list[str]) -> float:
    import sacrebleu

    return sacrebleu.corpus_bleu(translations, [references], force=True).score


def _sentence(row: list[int]) -> list[int]:
    """As AlgoPerf scores it, one that never ends is only its first token."""
    return row[: row.index(EOS)] if EOS in row else row[:1]


def _records(paths: list[Path]) -> _Texts:
    for path in paths:
        with tfrecords.explained(path):
            for record in tfrecords.read(path):
                (german,), (english,) = tfrecords.features(record, "de", "en")
                yield german.decode(), english.decode()


def _rows(paths: list[Path]) -> _Texts:
    for place, row in (
        each for path in paths for each in split_files.records(path, "source", "target")
    ):
        if not (row["source"] and row["target"]):
            raise UsageError(f"{place} lacks its source or its target.")
        yield row["source"], row["target"]


def _encoded(texts: _Texts, vocabulary: Any) -> Iterator[tuple[list[int], list[int]]]:
    while some := list(itertools.islice(texts, _ENCODED_AT_ONCE)):
        sides = (vocabulary.encode(list(side), add_eos=True) for side in zip(*some, strict=True))
        yield from zip(*sides, strict=True)


def _words(file: Path, held_out: bool) -> Iterator[tuple[list[int], list[int]]]:
    """Each plain word's first pronunciation. Words that start alike share a split."""
    ids = {symbol: number for number, symbol in enumerate(_SYMBOLS)}
    for word, *phones in map(str.split, file.read_text(encoding="utf-8").splitlines()):
        if word.isascii() and word.isalpha() and split_files.is_held_out(word[:6]) == held_out:
            yield [*(ids[letter] for letter in word), EOS], [*(ids[each] for each in phones), EOS]
