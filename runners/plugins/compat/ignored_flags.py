"""Flags of AlgoPerf's other workloads, which its launch scripts pass to every run."""

from absl import flags

_NAMES = ("pytorch_eval_num_workers", "imagenet_v2_data_dir", "librispeech_tokenizer_vocab_path")


def define(values: flags.FlagValues) -> None:
    for name in _NAMES:
        flags.DEFINE_string(name, None, "Accepted and ignored.", flag_values=values)
