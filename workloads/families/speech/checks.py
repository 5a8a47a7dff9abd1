"""Reads every utterance once: a bad one then ends no trial half-way, and all are hashed."""

import concurrent.futures
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from timetrial.common import machine
from timetrial.common.errors import UsageError
from timetrial.datasets import examples, host, references, speech, vocabularies
from timetrial.datasets.ledger import Ledger, Spot
from timetrial.datasets.vocabularies import Vocabulary
from timetrial.workloads.families.speech import features
from timetrial.workloads.families.speech.config import SpeechConfig, subsampled


def of_preprocessed(
    stems: Sequence[tuple[Spot, str]], config: SpeechConfig, vocabulary: Vocabulary
) -> dict[str, np.ndarray]:
    """What `speech.Preprocessed` takes."""
    host.notify(f"Checking {len(stems):,} recordings.")
    ledger = Ledger("recording")
    for spot, _ in stems:
        ledger.keep(spot)
    split = speech.Preprocessed([stem for _, stem in stems], config.samples, config.label_width)
    with concurrent.futures.ThreadPoolExecutor(machine.usable_cores()) as pool:
        keys = pool.map(split.key, range(len(split)), itertools.repeat(config.vocab_size))
        shown = tqdm(keys, total=len(split), leave=False, disable=None)
        return _hashed(list(shown), {}, vocabulary) | ledger.arrays()


def of_recordings(
    rows: Sequence[tuple[Spot, Path, str]], config: SpeechConfig, vocabulary: Vocabulary
) -> dict[str, np.ndarray]:
    """What `speech.Recordings` takes."""
    host.notify(f"Checking {len(rows):,} recordings.")
    ledger, transcripts, keys = Ledger("transcript"), [], []
    unknown = references.Collector(vocabulary, ledger)
    for spot, path, text in rows:
        # Before any resampling, whose last bits depend on the machine.
        (audio, rate), ids = speech.read_mono(path), vocabulary.encode(text, add_eos=True)
        if not np.isfinite(audio).all():
            raise UsageError(f"{spot}: {path} has a sample that isn't finite.")
        _check_fit(spot, -(-len(audio) * speech.SAMPLE_RATE // rate), ids, config)
        unknown.add(spot, [text], [ids])
        ledger.keep(spot)
        transcripts.append(ids)
        keys.append(examples.key(audio, np.array([rate, *ids], np.int32)))
    return {
        "ids": np.fromiter(itertools.chain(*transcripts), np.int32),
        "ends": np.cumsum([len(ids) for ids in transcripts], dtype=np.int64),
        **_hashed(keys, unknown.arrays(), vocabulary),
        **ledger.arrays(),
    }


def _hashed(
    keys: list[int], texts: Mapping[str, np.ndarray], vocabulary: Vocabulary
) -> dict[str, np.ndarray]:
    arrays = {"keys": np.array(keys, np.uint64), **texts}
    parts = examples.digest(len(keys), arrays), vocabularies.fingerprint(vocabulary)
    return arrays | {"fingerprint": np.array([examples.joined(parts)])}


def _check_fit(spot: Spot, samples: int, ids: list[int], config: SpeechConfig) -> None:
    if samples > config.samples or len(ids) > config.label_width:
        raise UsageError(
            f"{spot} has {samples:,} samples at 16 kHz and {len(ids)} tokens. Raise "
            f"`model.samples` ({config.samples:,}) or `model.label_width` ({config.label_width})."
        )
    frames = subsampled(min(-(-samples // features.HOP), config.frames))
    if frames < len(ids) + sum(a == b for a, b in itertools.pairwise(ids)):
        raise UsageError(
            f"{spot}: {len(ids)} tokens can't be aligned with its {frames} frames of 40 ms. "
            "Correct the text, or raise `model.vocab_size`."
        )
