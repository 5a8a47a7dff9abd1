"""`timetrial prepare`."""

from timetrial.common import flags
from timetrial.common.errors import UsageError
from timetrial.datasets.text import prepare_command
from timetrial.runners.base import console
from timetrial.runners.base.options import Options
from timetrial.runners.commands import run_flags
from timetrial.workloads import families, registry
from timetrial.workloads.user.workload import check_data

_USAGE = """
Usage: timetrial prepare --source=SOURCE --data_dir=FOLDER [flags]
       timetrial prepare --workload=NAME [--data_dir=FOLDER]

With --source, turns text into token shards, split into training and validation documents. With
--workload, checks and converts that workload's data, as its first run would. If the command is
interrupted, run it again to continue.
"""
_OF_A_WORKLOAD = ("workload", "imagenet_v2_data_dir", "librispeech_tokenizer_vocab_path")


def main(argv: list[str]) -> int:
    values = prepare_command.define_flags()
    run_flags.define(values, _OF_A_WORKLOAD)
    flags.parse(values, argv, _USAGE)
    if not values.workload:
        return prepare_command.run(values)
    for name in values:
        if values[name].present and name not in (*_OF_A_WORKLOAD, "data_dir"):
            raise UsageError(f"--{name} is for text. Drop it, or --workload.")
    options = Options(**run_flags.given(values))
    if options.workload not in families.groups():
        _prepare(options.workload, options)
        return 0
    status = 0
    for name in families.groups()[options.workload]:
        try:
            _prepare(name, options)
        except UsageError as error:
            console.warn(f"{name}: {error}")
            status = 1
    return status


def _prepare(workload: str, options: Options) -> None:
    task = registry.find_task(workload)
    data = task.open(task.locate(options.data_dir), options.data_paths)
    if task.file:
        check_data(task, data)
    # Evals take examples one by one, where training may pack several into a row.
    splits = {"train": data.eval_train or data.train, "validation": data.validation}
    splits |= {"test": data.test} if data.test else {}
    sizes = ", ".join(f"{name} {len(each):,}" for name, each in splits.items())
    console.say(f"{task.name}: {sizes}. Fingerprint {data.fingerprint[:16]}.")
    for name in (name for name in splits if name in data.contents):
        console.say(f"  {name}: {data.contents[name]}")
    for note in (*data.left_out, *data.remarks):
        console.warn(note)
    for reason in data.departures:
        console.warn(f"runs will be marked: {reason}.")
