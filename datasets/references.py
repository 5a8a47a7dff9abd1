"""The true texts of targets whose ids can't spell them, since the tokenizer lacks characters."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from timetrial.datasets import examples, vocabularies
from timetrial.datasets.examples import Batch, Examples
from timetrial.datasets.ledger import Ledger, Spot

#: In an eval's batch and outputs: a row of UTF-8 for each example, of zeros where the ids will do.
KEY = "true_texts"


class Collector:
    """Notes the unknown characters of the examples that a ledger is about to keep."""

    def __init__(self, vocabulary: "vocabularies.Vocabulary | None", ledger: Ledger) -> None:
        self._vocabulary, self._ledger, self._texts = vocabulary, ledger, dict[int, bytes]()

    def add(self, spot: Spot, texts: Sequence[str], ids: Sequence[Sequence[int]]) -> None:
        """The last of the texts is the target."""
        if self._vocabulary is None or not any(vocabularies.PAD in each for each in ids):
            return
        whole = [vocabularies.normalized(self._vocabulary, text) for text in texts]
        characters = dict.fromkeys("".join(whole).replace(" ", ""))
        unknown = (c for c in characters if self._vocabulary.piece_to_id(c) == vocabularies.PAD)
        what = "The characters in {} that the tokenizer lacks, but for the metric's references"
        self._ledger.leave_out(what, spot, "".join(unknown))
        if vocabularies.PAD in ids[-1]:
            self._texts[len(self._ledger)] = whole[-1].encode()

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "true_rows": np.array(list(self._texts), np.int64),
            "true_texts": np.array(list(self._texts.values()), np.bytes_),
        }


class _WithTexts(examples.Wrapped):
    def __init__(self, inner: Examples, rows: np.ndarray, texts: np.ndarray) -> None:
        super().__init__(inner)
        self._rows, self._texts = rows, texts

    @property
    def keys(self) -> np.ndarray | None:
        return self._examples.keys

    def place(self, index: int) -> str:
        return self._examples.place(index)

    def of_revision(self, revision: int) -> Examples:
        if revision > examples.LAST_SAMPLED_REVISION:
            return super().of_revision(revision)
        return self._examples.of_revision(revision)

    def read_share(
        self, indices: np.ndarray, seeds: np.ndarray, rows: np.ndarray, devices: int
    ) -> Batch:
        nearest = self._rows.searchsorted(indices[rows]).clip(max=len(self._rows) - 1)
        texts = self._texts[nearest].view(np.uint8).reshape(len(rows), -1)
        texts[self._rows[nearest] != indices[rows]] = 0
        return self._examples.read_share(indices, seeds, rows, devices) | {KEY: texts}


def attached(split: Examples, arrays: Mapping[str, np.ndarray]) -> Examples:
    """The split for evals, with what a `Collector` stored."""
    if not has_any(arrays):
        return split
    return _WithTexts(split, arrays["true_rows"], arrays["true_texts"])


def has_any(arrays: Mapping[str, np.ndarray]) -> bool:
    return len(arrays.get("true_rows", ())) > 0


def carried(batch: Mapping[str, Any]) -> Batch:
    """What a model's `eval_outputs` must pass on."""
    return {KEY: batch[KEY]} if KEY in batch else {}


def restored(texts: list[str], outputs: Mapping[str, Any]) -> list[str]:
    """`texts` are what the targets' ids spell."""
    if KEY not in outputs:
        return texts
    true = (row.tobytes().rstrip(b"\0").decode() for row in outputs[KEY])
    return [whole or text for whole, text in zip(true, texts, strict=True)]
