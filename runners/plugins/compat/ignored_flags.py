"""What AlgoPerf's launch scripts pass to every run, and timetrial has no use for."""

from absl import flags


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("pytorch_eval_num_workers", None, "Accepted and ignored.", values)
