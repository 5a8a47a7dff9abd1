"""Greedy CTC decoding, and the word error rate."""

import itertools
from collections.abc import Iterable

from timetrial.datasets.vocabularies import PAD


def collapse(path: Iterable[int]) -> list[int]:
    return [token for token, _ in itertools.groupby(path) if token != PAD]


def count_errors(pairs: Iterable[tuple[str, str]]) -> tuple[int, int]:
    """The word edits from the transcripts to their references, and the references' words."""
    from rapidfuzz.distance import Levenshtein

    words = [(transcript.split(), reference.split()) for transcript, reference in pairs]
    return sum(itertools.starmap(Levenshtein.distance, words)), sum(len(each) for _, each in words)


def as_published(text: str) -> str:
    """AlgoPerf's targets rest on splitting the printed form of a TensorFlow string. That adds two
    words that always match, and glues a quote mark to the first and the last real one."""
    return f"tf.Tensor({text.encode()!r}, shape=(), dtype=string)"
