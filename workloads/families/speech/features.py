"""From audio to log-mel frames, and SpecAugment's masks, on the arrays of either framework.

Shapes: B batch, T frames, F frequencies, M masks.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np

from timetrial.datasets.speech import FULL_SCALE, SAMPLE_RATE
from timetrial.workloads.spec import Tensor

WINDOW, HOP, MELS = 400, 160, 80
_FFT_SIZE, _PRE_EMPHASIS, _BAND_HZ = 512, 0.97, (125, 7600)
LOG_FLOOR = 1e-5
#: The widest masks, as shares of the real frames and of the frequencies.
_TIME_SHARE, _FREQUENCY_SHARE = 0.05, 27 / 80


def count_frames(samples: int) -> int:
    """A frame needs one sample more than it uses."""
    return (samples - WINDOW - 1) // HOP + 1


@functools.cache
def tables() -> dict[str, np.ndarray]:
    """A mel's triangle covers a few neighbouring bins. Row n of `bins` has the nth of those for
    each mel, and `heights` its weight. The statistics are AlgoPerf's, of LibriSpeech."""
    low, high = np.log1p(np.array(_BAND_HZ) / 700)
    edges = np.linspace(low, high, MELS + 2)
    places = np.log1p(np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE) / 700)
    triangles = (1 - abs(places[:, None] - edges[1:-1]) / (edges[1] - edges[0])).clip(min=0)
    bins = np.argsort(triangles == 0, axis=0, kind="stable")[: (triangles > 0).sum(0).max()]
    found = json.loads(Path(__file__).with_name("mel_statistics.json").read_bytes()) | {
        "window": np.hanning(WINDOW + 1)[:-1] / FULL_SCALE,
        "heights": np.take_along_axis(triangles, bins, axis=0),
    }
    indices = {"bins": bins, "previous": (np.arange(WINDOW) - 1).clip(min=0)}
    return {name: np.asarray(values, np.float32) for name, values in found.items()} | indices


def log_mel(frames: Tensor, table: Mapping[str, Tensor], library: ModuleType) -> Tensor:
    """`library` is `torch` or `jax.numpy`. There is no matmul, so it is fp32 in every mode."""
    emphasised = frames - _PRE_EMPHASIS * frames[..., table["previous"]]
    spectrum = library.fft.rfft(emphasised * table["window"], _FFT_SIZE)
    power, rows = spectrum.real**2 + spectrum.imag**2, range(len(table["bins"]))
    energies: Tensor = sum(power[..., table["bins"][n]] * table["heights"][n] for n in rows)
    return (library.log(energies.clip(LOG_FLOOR)) - table["mean"]) / table["std"]


def masked(
    draws_2BM: Tensor, time_masks: int, lengths_B: Tensor, frames_T: Tensor, bins_F: Tensor
) -> Tensor:
    """Where SpecAugment zeroes, as (B, T, F). The first masks are of time, and the others of
    frequency. `frames_T` and `bins_F` count from 0."""

    def covered(draws_2BM: Tensor, places: Tensor, size: Tensor, share: float) -> Tensor:
        widths = share * size * draws_2BM[0] // 1
        starts = draws_2BM[1] * (size - widths + 1) // 1
        offsets = places - starts[..., None]
        return ((offsets >= 0) & (offsets < widths[..., None])).any(1)

    in_time = covered(draws_2BM[..., :time_masks], frames_T, lengths_B[:, None], _TIME_SHARE)
    in_frequency = covered(draws_2BM[..., time_masks:], bins_F, len(bins_F), _FREQUENCY_SHARE)
    return in_time[:, :, None] | in_frequency[:, None]
