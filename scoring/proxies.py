"""How well each built-in small workload ranks AlgoPerf's entries, as docs/proxies.md explains."""

from collections.abc import Sequence

from timetrial.scoring import text
from timetrial.scoring.trials import Trial
from timetrial.scoring.verdicts import correlation

#: The first columns of `timetrial correlate`: the real workload, the entries and the correlation.
#: The interval follows from those. A workload needs no row.
MEASURED = {
    "criteo1tb_proxy": ("criteo1tb", 8, 0.43),
    "fastmri_proxy": ("fastmri", 8, 0.76),
    "finewebedu_lm_proxy": ("finewebedu_lm", 8, 0.71),
    "imagenet_resnet_proxy": ("imagenet_resnet", 8, 0.38),
    "imagenet_vit_proxy": ("imagenet_vit", 8, -0.05),
    "librispeech_conformer_proxy": ("librispeech_conformer", 8, 0.55),
    "librispeech_deepspeech_proxy": ("librispeech_deepspeech", 8, 0.57),
    "ogbg_proxy": ("ogbg", 8, 0.57),
    "wmt_proxy": ("wmt", 8, 0.62),
    "b3db_gnn": ("ogbg", 13, 0.05),
    "cmudict_transformer": ("wmt", 13, -0.18),
    "digits_conformer": ("librispeech_conformer", 13, 0.49),
    "digits_deepspeech": ("librispeech_deepspeech", 13, 0.70),
    "flights_dlrm": ("criteo1tb", 13, 0.72),
    "mni_unet": ("fastmri", 13, 0.49),
    "mnist_resnet": ("imagenet_resnet", 13, 0.24),
    "mnist_vit": ("imagenet_vit", 13, -0.22),
    "sotu_lm": ("finewebedu_lm", 13, 0.46),
}


def notes(workload: str) -> list[str]:
    """For a table of results on the unchanged built-in `workload`."""
    if workload not in MEASURED:
        return []
    real, entries, value = MEASURED[workload]
    found = correlation.interval(value, entries)
    ends = correlation.spelled(found.low, found.high)
    return [
        f"At its default length, {workload} ranks {entries} AlgoPerf entries with a correlation of "
        f"{value:.2f} ({ends}, {text.confidence(found)}) to {real}."
    ]


def notes_on(trials: Sequence[Trial]) -> list[str]:
    """The trials are of one workload."""
    return notes(trials[0].workload) if all(trial.is_built_in for trial in trials) else []
