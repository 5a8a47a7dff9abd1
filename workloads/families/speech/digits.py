"""Small workloads' utterances: strings of spoken digits, joined from recordings of single ones."""

from pathlib import Path

import numpy as np

from timetrial.datasets import conversions, speech
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.examples import Data
from timetrial.datasets.vocabularies import EOS
from timetrial.workloads.families.speech.config import SpeechConfig
from timetrial.workloads.task import Task

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TRAINING_STRINGS = 8000
_COLUMNS = ("features", "frames", "ids", "tokens")
_HELD_OUT_ONE_IN = 5
# A shorter recording could leave CTC too few frames, and a longer one is mostly silence.
_FRAMES = range(10, 40)


def read(task: Task[SpeechConfig], file: Path, held_out: int, noise: float) -> Data:
    """`held_out` counts the validation strings. `noise` is in the features' standard deviations."""
    sizes = task.config.samples, task.config.label_width, held_out, noise
    arrays = conversions.arrays("digits", [file], lambda: _as_arrays(file, *sizes), sizes)

    def examples(split: str) -> Arrays:
        features, frames, ids, tokens = (arrays[f"{split}.{name}"] for name in _COLUMNS)
        return Arrays(inputs=(features, frames), targets=(ids, tokens))

    return Data(examples("train"), examples("validation"), detokenize=text_of)


def _as_arrays(
    file: Path, frames: int, label_width: int, held_out: int, noise: float
) -> dict[str, np.ndarray]:
    """No recording is in both splits."""
    with np.load(file) as stored:
        features, digits, lengths = stored["X"].astype(np.float64), stored["y"], stored["lengths"]
    recordings = np.split((features - features.mean(0)) / features.std(0), lengths.cumsum()[:-1])
    draws, hiss, arrays = np.random.RandomState(0), np.random.RandomState(1), {}
    for split, count in (("train", _TRAINING_STRINGS), ("validation", held_out)):
        is_own = (np.arange(len(digits)) % _HELD_OUT_ONE_IN == 0) == (split == "validation")
        own, rows = np.flatnonzero(is_own & np.isin(lengths, _FRAMES)), []
        for chosen in draws.choice(own, (count, label_width - 1)):
            chosen = chosen[lengths[chosen].cumsum() <= frames][: draws.randint(1, label_width)]
            joined = np.concatenate([recordings[n] for n in chosen])
            joined = (joined + noise * hiss.standard_normal(joined.shape)).round(4)
            ids = np.append(digits[chosen] + EOS + 1, EOS)
            rows.append((*speech.padded(joined, frames), *speech.padded(ids, label_width)))
        for name, column in zip(_COLUMNS, zip(*rows, strict=True), strict=True):
            arrays[f"{split}.{name}"] = np.stack(column)
    return arrays


def text_of(ids: list[int]) -> str:
    return " ".join(WORDS[each - EOS - 1] for each in ids if each > EOS)
