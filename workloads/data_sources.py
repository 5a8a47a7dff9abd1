"""The usual kinds of `DataSource`: AlgoPerf's data, a file in a package, and a user's folder.

Each takes a function that reads the splits, and adds what all share: finding the data, its
fingerprint, and the reasons why a run on it is non-standard.
"""

import dataclasses
import importlib.metadata
from collections.abc import Callable
from pathlib import Path

from timetrial.common.errors import UsageError, check_installed
from timetrial.datasets import host, survey
from timetrial.datasets.examples import SPLITS, Data, Reordered, joined
from timetrial.workloads import families
from timetrial.workloads.family import DataFlags, DataSource
from timetrial.workloads.task import Task


def algoperf(
    read: Callable[[Task, Path, DataFlags], Data],
    *,
    folders: tuple[str, ...],
    is_in: Callable[[Path], bool],
    expected: str,
    test_target: float,
    test_examples: int,
    validation_slack: int = 0,
    extra_metrics: tuple[str, ...] = (),
) -> DataSource:
    """AlgoPerf's data, as its users keep it.

    Args:
        folders: where they keep it, under --data_dir.
        is_in: whether a folder holds it.
        expected: what that folder holds and where to get it, for a message.
        validation_slack: how many validation examples a whole copy may lack.
    """

    def locate(task: Task, data_dir: str) -> str:
        root = _on_disk(task, data_dir)
        for place in filter(is_in, places(root, folders)):
            return str(place)
        twin = families.twin_of(task.family)
        raise UsageError(
            f"there is no data for {task.name} in {root / folders[0]} or in {root}. It needs "
            f"{expected}\nIts twin, {twin.name}, needs no download."
        )

    def open(task: Task, location: str, flags: DataFlags) -> Data:
        data, base = read(task, Path(location), flags), _base(task)
        # A few long examples may be left out of training, depending on the user's tokenizer.
        share = len(data.eval_train or data.train) / (base.num_train_examples or 1)
        missing = (base.num_validation_examples or 0) - len(data.validation)
        is_whole = abs(share - 1) < 1e-3 and 0 <= missing <= validation_slack
        return _completed(task, data, location, is_whole)

    of_test = {"test_target_value": test_target, "num_test_examples": test_examples}
    return DataSource(locate=locate, open=open, properties=of_test, extra_metrics=extra_metrics)


def packaged(
    read: Callable[[Task, Path], Data], package: str, file: str, fixes: tuple[str, ...] = ()
) -> DataSource:
    """A file in an installed package, which is never imported. `fixes` names the settings that
    the data decides."""

    def locate(task: Task, data_dir: str) -> str:
        for module in task.family.libraries:
            check_installed(module, "laptop")
        base = _base(task)
        for key in fixes:
            if getattr(task.config, key) != (fixed := getattr(base.config, key)):
                raise UsageError(
                    f"the data of {base.name} needs `model.{key}` to be {fixed}. To train on "
                    "your own, set `dir` under [data]."
                )
        for installed in importlib.metadata.distributions(name=package):
            if (path := Path(str(installed.locate_file(file)))).exists():
                return str(path)
        raise UsageError(
            f"{base.name} takes its data from the package {package}. Install "
            "timetrial's 'laptop' extra: pip install '.[laptop]' in its checkout."
        )

    def open(task: Task, location: str, flags: DataFlags) -> Data:
        return _check_size(task, _completed(task, read(task, Path(location)), location))

    return DataSource(locate=locate, open=open)


def own_folder(read: Callable[[Task, Path], Data]) -> DataSource:
    """The folder that a workload file names under [data]."""

    def locate(task: Task, data_dir: str) -> str:
        if not (root := _on_disk(task, data_dir)).is_dir():
            raise UsageError(f"{task.name} has its data in {root}, which is not a folder.")
        return str(root)

    def open(task: Task, location: str, flags: DataFlags) -> Data:
        data = _completed(task, read(task, Path(location)), location)
        return survey.surveyed(_check_size(task, data))

    return DataSource(locate=locate, open=open)


def places(given: Path, folders: tuple[str, ...]) -> list[Path]:
    """Where the data may be, given the folder above all data or any on the way down."""
    inner = [folder.partition("/")[2] for folder in folders]
    return [*dict.fromkeys(given / each for each in (*folders, "", *inner))]


def _base(task: Task) -> Task:
    """The built-in workload on the same data."""
    kin = families.tasks_of(task.family)
    return next(each for each in kin if each.data.source == task.data.source)


def _on_disk(task: Task, data_dir: str) -> Path:
    for module in task.family.libraries:
        check_installed(module, task.family.extra)
    if "://" in (given := task.data.dir or data_dir):
        raise UsageError(f"{task.name} reads its data from a disk, not from {given}. Mount that.")
    return host.absolute(given)


def _check_size(task: Task, data: Data) -> Data:
    if (needed := task.num_validation_examples or 0) > (held := len(data.validation)):
        raise UsageError(f"`num_validation_examples` is {needed:,}, and the data has {held:,}.")
    return data


def _completed(task: Task, data: Data, location: str, is_whole: bool = True) -> Data:
    splits = {name: split for name in SPLITS if (split := getattr(data, name)) is not None}
    for name in (name for name, split in splits.items() if not len(split)):
        raise UsageError(f"the data in {location} has no examples for the split {name!r}.")
    fingerprint = joined(split.fingerprint for split in splits.values())
    sampled = joined(split.sampled_fingerprint for split in splits.values())
    departures: tuple[str, ...] = ()
    if not is_whole:
        departures = (f"not the full data that {task.name} is defined on",)
    elif task.data.fingerprint not in (None, fingerprint, sampled):
        departures = (f"not the data that {task.name} was calibrated on",)
    return dataclasses.replace(
        data,
        eval_train=Reordered(data.eval_train or data.train),
        fingerprint=fingerprint,
        sampled_fingerprint=sampled,
        source=task.data.source or "files",
        departures=departures,
    ).with_fair_parts(task.num_validation_examples)
