"""`timetrial prepare`: text to token shards."""

from absl import flags

from timetrial.common.errors import UsageError, unknown
from timetrial.common.flags import parse, require_flags
from timetrial.datasets.prepare import prepare_sotu


def main(argv: list[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_string("source", None, "The text to prepare.", flag_values=values)
    flags.DEFINE_string("data_dir", None, "The folder or URL to write to.", flag_values=values)
    parse(values, argv, "Usage: timetrial prepare --source=sotu --data_dir=FOLDER")
    require_flags(values, "source", "data_dir")
    if values.source != "sotu":
        raise UsageError(unknown("source", values.source, ["sotu"]))
    prepare_sotu(values.data_dir)
    return 0
