"""Utterances and their transcripts, each padded with zeros and given with its length."""

import abc
import copy
import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError, require
from timetrial.datasets import examples, ledger
from timetrial.datasets.decoded import Decoded
from timetrial.datasets.examples import Batch
from timetrial.datasets.shared_memory import Paths
from timetrial.datasets.vocabularies import PAD

SAMPLE_RATE, FULL_SCALE = 16_000, 32_768
_HASHED_UTTERANCES = 16


def padded(values: np.ndarray, length: int) -> tuple[np.ndarray, np.int64]:
    row = np.zeros((length, *values.shape[1:]), np.float32)
    row[: len(values)] = values
    return row, np.int64(len(values))


class _Utterances(Decoded):
    """`checked` has what reading them all gave: `keys`, a `fingerprint` and a ledger's arrays."""

    def __init__(
        self,
        paths: Sequence[str],
        samples: int,
        label_width: int,
        checked: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._paths, self._samples, self._label_width = Paths(paths), samples, label_width
        self._checked = checked or {}

    def __len__(self) -> int:
        return len(self._paths)

    @abc.abstractmethod
    def load(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The audio, at 16 kHz and on a 16-bit scale, and the ids."""

    @property
    def fingerprint(self) -> str:
        return str(self._checked["fingerprint"][0])

    @property
    def sampled_fingerprint(self) -> str:
        """Of whole numbers, since a resampler's last bits depend on the machine."""
        earlier: Any = self.of_revision(examples.LAST_SAMPLED_REVISION)
        loaded = map(earlier.load, examples.spread(len(self), _HASHED_UTTERANCES))
        outlines = [
            (len(audio), round(float(abs(audio).mean())), ids.tolist()) for audio, ids in loaded
        ]
        return hashlib.sha256(repr((len(self), outlines)).encode()).hexdigest()

    @property
    def keys(self) -> np.ndarray:
        return self._checked["keys"]

    def place(self, index: int) -> str:
        return ledger.place(self._checked, index)

    def decode(self, index: int, seed: int) -> Batch:
        audio, ids = self._fitting(index)
        return {"inputs": padded(audio, self._samples), "targets": padded(ids, self._label_width)}

    def _fitting(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        audio, ids = self.load(index)
        if len(audio) > self._samples or len(ids) > self._label_width:
            raise UsageError(
                f"{self._paths[index]} has {len(audio):,} samples and {len(ids)} tokens. "
                f"`model.samples` is {self._samples:,}, and `model.label_width` is "
                f"{self._label_width}."
            )
        return audio, ids


class Preprocessed(_Utterances):
    """AlgoPerf's two .npy files for each. A path is what their names start with."""

    def load(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        audio, ids = (_vector(f"{self._paths[index]}_{part}.npy") for part in ("audio", "targets"))
        return audio, ids

    def key(self, index: int, vocab_size: int) -> int:
        """It checks the example too."""
        audio, ids = self._fitting(index)
        if not np.isfinite(audio).all():
            raise UsageError(f"{self._paths[index]}_audio.npy has a sample that isn't finite.")
        for wrong in ids[~((ids >= 0) & (ids < vocab_size))][:1]:
            raise UsageError(
                f"{self._paths[index]}_targets.npy has the id {wrong}, and `model.vocab_size` is "
                f"{vocab_size:,}."
            )
        return examples.key(audio.astype(np.float32), ids.astype(np.int32))


class Recordings(_Utterances):
    """Sound files. `checked` also has all their transcripts' `ids`, and where each one `ends`."""

    #: An unknown character's id is CTC's blank, which no target may hold. Revision 2 left it in.
    _keeps_unknown = False

    def of_revision(self, revision: int) -> "Recordings":
        earlier = copy.copy(self)
        earlier._keeps_unknown = revision <= examples.LAST_SAMPLED_REVISION
        earlier._loaded = None
        return earlier

    def load(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        ends = self._checked["ends"]
        ids = self._checked["ids"][ends[index - 1] if index else 0 : ends[index]]
        return read_sound(Path(self._paths[index])), ids if self._keeps_unknown else ids[ids != PAD]


def read_sound(path: Path) -> np.ndarray:
    """Its channels are averaged, and another rate is resampled."""
    audio, rate = read_mono(path)
    if rate == SAMPLE_RATE:
        return audio
    from scipy import signal

    common = math.gcd(rate, SAMPLE_RATE)
    return signal.resample_poly(audio, SAMPLE_RATE // common, rate // common)


def read_mono(path: Path) -> tuple[np.ndarray, int]:
    """The samples, on a 16-bit scale, and their own rate."""
    soundfile = require("soundfile", "speech")
    try:
        with path.open("rb") as file:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}.") from None
    except soundfile.LibsndfileError as error:
        raise UsageError(f"can't read {path} as sound: {error.error_string}") from None
    return channels.mean(axis=1) * FULL_SCALE, rate


def _vector(path: str) -> np.ndarray:
    try:
        return np.load(path).ravel()
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(
            f"can't read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
