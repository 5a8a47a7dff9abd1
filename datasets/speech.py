"""Utterances and their transcripts, each padded with zeros and given with its length."""

import abc
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from timetrial.common.errors import UsageError, require
from timetrial.datasets import examples
from timetrial.datasets.decoded import Decoded
from timetrial.datasets.examples import Batch
from timetrial.datasets.paths import Paths

SAMPLE_RATE, FULL_SCALE = 16_000, 32_768
_HASHED_UTTERANCES = 16


def padded(values: np.ndarray, length: int) -> tuple[np.ndarray, np.int64]:
    row = np.zeros((length, *values.shape[1:]), np.float32)
    row[: len(values)] = values
    return row, np.int64(len(values))


class _Utterances(Decoded):
    def __init__(self, paths: Sequence[str], samples: int, label_width: int) -> None:
        self._paths, self._samples, self._label_width = Paths(paths), samples, label_width

    def __len__(self) -> int:
        return len(self._paths)

    @abc.abstractmethod
    def load(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The audio, at 16 kHz and on a 16-bit scale, and the ids."""

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of whole numbers, since a resampler's last bits depend on the machine."""
        loaded = (self.load(n) for n in examples.spread(len(self), _HASHED_UTTERANCES))
        outlines = [
            (len(audio), round(float(abs(audio).mean())), ids.tolist()) for audio, ids in loaded
        ]
        return hashlib.sha256(repr((len(self), outlines)).encode()).hexdigest()

    def decode(self, index: int, seed: int) -> Batch:
        audio, ids = self.load(index)
        if len(audio) > self._samples or len(ids) > self._label_width:
            raise UsageError(
                f"{self._paths[index]} has {len(audio):,} samples and {len(ids)} tokens. "
                f"`model.samples` is {self._samples:,}, and `model.label_width` is "
                f"{self._label_width}."
            )
        return {"inputs": padded(audio, self._samples), "targets": padded(ids, self._label_width)}


class Preprocessed(_Utterances):
    """AlgoPerf's two .npy files for each. A path is what their names start with."""

    def load(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        audio, ids = (_vector(f"{self._paths[index]}_{part}.npy") for part in ("audio", "targets"))
        return audio, ids


class Recordings(_Utterances):
    """Sound files. `transcripts` has all their `ids`, and where each one's `ends`."""

    def __init__(
        self,
        paths: Sequence[str],
        samples: int,
        label_width: int,
        transcripts: Mapping[str, np.ndarray],
    ) -> None:
        super().__init__(paths, samples, label_width)
        self._ids, self._ends = transcripts["ids"], transcripts["ends"]

    def load(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        start = self._ends[index - 1] if index else 0
        return read_sound(Path(self._paths[index])), self._ids[start : self._ends[index]]


def read_sound(path: Path) -> np.ndarray:
    """Its channels are averaged, and another rate is resampled."""
    soundfile = require("soundfile", "speech")
    try:
        with path.open("rb") as file:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}.") from None
    except soundfile.LibsndfileError as error:
        raise UsageError(f"can't read {path} as sound: {error.error_string}") from None
    audio = channels.mean(axis=1) * FULL_SCALE
    if rate == SAMPLE_RATE:
        return audio
    from scipy import signal

    common = math.gcd(rate, SAMPLE_RATE)
    return signal.resample_poly(audio, SAMPLE_RATE // common, rate // common)


def _vector(path: str) -> np.ndarray:
    try:
        return np.load(path).ravel()
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(
            f"can't read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
