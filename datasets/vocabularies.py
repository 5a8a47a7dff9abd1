"""SentencePiece models: a user's own, or one trained on the data at hand."""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from timetrial.common.errors import UsageError, require
from timetrial.datasets import conversions, examples

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

Vocabulary: TypeAlias = "SentencePieceProcessor"

#: The unknown piece is padding and CTC's blank too.
PAD, EOS = 0, 2
_MOST_TRAINING_CHARACTERS = 10**7
#: Scripts that put no spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, the Tai scripts,
#: Balinese, Javanese, Yi, kana and Han, with their punctuation.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u1950-\u1aaf\u1b00-\u1b7f\u2e80-\u312f\u3190-\ua4cf"
    "\ua980-\ua9ff\uaa60-\uaadf\uf900-\ufaff\uff61-\uff9f\U00020000-\U0003ffff]"
)


def read(path: Path, vocab_size: int, advice: str) -> Vocabulary:
    try:
        vocabulary = load(path.read_bytes())
    except OSError as error:
        raise UsageError(f"can't read the tokenizer {path}: {error.strerror}. {advice}") from None
    except RuntimeError:
        raise UsageError(f"{path} is not a binary SentencePiece model. {advice}") from None
    special_ids = (vocabulary.unk_id(), vocabulary.eos_id())
    if not 0 < len(vocabulary) <= vocab_size or special_ids != (PAD, EOS):
        raise UsageError(
            f"{path} has {len(vocabulary):,} pieces, with the end at {vocabulary.eos_id()}. "
            f"The model needs at most {vocab_size:,}, the end at {EOS} and the unknown at {PAD}."
        )
    return vocabulary


def load(model: bytes | np.ndarray) -> Vocabulary:
    """From a model's bytes."""
    vocabulary = require("sentencepiece", "translation").SentencePieceProcessor()
    vocabulary.LoadFromSerializedProto(bytes(model))
    return vocabulary


def train(texts: Iterable[str], vocab_size: int) -> np.ndarray:
    """The bytes of a unigram model of the first texts, with up to that many pieces."""
    sample, characters, model = [], 0, io.BytesIO()
    for text in texts:
        sample.append(text)
        if (characters := characters + len(text)) > _MOST_TRAINING_CHARACTERS:
            break
    try:
        require("sentencepiece", "translation").SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            num_threads=1,  # The pieces depend on their number.
            minloglevel=2,
        )
    except RuntimeError as error:
        cause = str(error).rpartition("] ")[2] or "there is no text"
        raise UsageError(f"can't train a tokenizer of `model.vocab_size` pieces: {cause}") from None
    return np.frombuffer(model.getvalue(), np.uint8)


def trained(
    texts: Iterable[str], sources: Sequence[Path], size: int, columns: list[str]
) -> Vocabulary:
    """A model of the texts in those columns of the sources. A cached one reads no text."""
    key = (size, columns)
    stored = conversions.arrays("pieces", sources, lambda: {"model": train(texts, size)}, key)
    return load(stored["model"])


def fingerprint(vocabulary: Vocabulary) -> str:
    """Of the pieces. Their scores differ by machine in the last bits, and act through the ids."""
    return examples.joined(vocabulary.id_to_piece(list(range(len(vocabulary)))))


def normalized(vocabulary: Vocabulary, text: str) -> str:
    """As a perfect model would write it: in NFKC and with single spaces, but with nothing lost."""
    return vocabulary.normalize(text).replace("\u2581", " ").strip()


def count_unspaced(text: str) -> int:
    return len(_UNSPACED.findall(text))


def spaced(text: str) -> str:
    """Each character of a script without spaces becomes a word. Other text stays as it is."""
    return _UNSPACED.sub(r" \g<0> ", text)


def text_of(vocabulary: Vocabulary, ids: list[int]) -> str:
    """A model may have more outputs than there are pieces. Those count as unknown."""
    return vocabulary.decode([each if each < len(vocabulary) else PAD for each in ids])
