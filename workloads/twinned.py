"""The task of a family with three kinds of data: AlgoPerf's, its laptop twin's, and a user's."""

import abc
import dataclasses
import importlib.metadata
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from timetrial.common.errors import UsageError, check_installed
from timetrial.datasets import host, survey
from timetrial.datasets.examples import Data, Examples, Reordered, joined
from timetrial.workloads import family, settings
from timetrial.workloads.definition import Definition

MAX_DEPTH, MAX_SIZE = 1000, 2**24


@dataclasses.dataclass(frozen=True)
class Splits:
    train: Examples
    validation: Examples
    test: Examples | None = None
    #: As in `Data`.
    eval_train: Examples | None = None
    detokenize: Callable[[list[int]], str] | None = None
    scores_as_before: bool = True
    contents: Mapping[str, str] = dataclasses.field(default_factory=dict)
    left_out: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Official:
    """AlgoPerf's data, beside what the definition says of it."""

    #: Where its users keep it, under --data_dir.
    folders: tuple[str, ...]
    #: What that folder holds, and where to get it.
    expected: str
    test_target: float
    test_examples: int
    #: How many validation examples a whole copy may lack.
    validation_slack: int = 0

    def places(self, given: Path) -> list[Path]:
        """Where the data may be, given the folder above all data or any on the way down."""
        inner = [folder.partition("/")[2] for folder in self.folders]
        return [*dict.fromkeys(given / each for each in (*self.folders, "", *inner))]


@dataclasses.dataclass(frozen=True)
class Twin:
    """The twin's data: a file in a package, which is never imported."""

    package: str
    file: str
    #: The model's settings that this data fixes.
    fixes: tuple[str, ...]


class Task(family.Task):
    """`built_in` is AlgoPerf's workload and then its twin. Their `model` is a frozen dataclass
    with a method `layout`."""

    sizes_follow_data = True
    official_data: ClassVar[Official]
    twin_data: ClassVar[Twin]
    #: The modules that its data and metrics need, and the extra that brings them.
    libraries: ClassVar[tuple[str, ...]] = ()
    extra: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if cls.built_in:
            official = cls.built_in[0]
            cls.official = (official.name,)
            cls.bench_rows = official.batch_size // 4  # AlgoPerf runs on four GPUs.
            cls.model_rules = {
                key: _rule(key, usual) for key, usual in vars(official.model).items()
            }

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self.shape = definition.model
        self.is_official, self.is_twin = (
            definition.data.source == each.data.source for each in self.built_in
        )

    @classmethod
    def model_from(cls, table: Mapping[str, Any]) -> Any:
        values = {key: tuple(v) if isinstance(v, list) else v for key, v in table.items()}
        return type(cls.built_in[0].model)(**values)

    @abc.abstractmethod
    def holds_official(self, folder: Path) -> bool: ...

    @abc.abstractmethod
    def open_official(self, folder: Path) -> Splits: ...

    @abc.abstractmethod
    def open_twin(self, file: Path) -> Splits: ...

    @abc.abstractmethod
    def open_own(self, folder: Path) -> Splits: ...

    @abc.abstractmethod
    def made_up(self, examples: int) -> Splits:
        """Random ones of the right shapes. There may be fewer, which are then repeated."""

    def properties(self) -> dict[str, Any]:
        data = self.official_data
        of_test = {"test_target_value": data.test_target, "num_test_examples": data.test_examples}
        return of_test if self.is_official else {}

    def locate(self, data_dir: str) -> str:
        for module in self.libraries:
            check_installed(module, "laptop" if self.is_twin else self.extra)
        if self.is_twin:
            return str(self._twin_file())
        given, name = self.definition.data.dir or data_dir, self.definition.name
        if "://" in given:
            raise UsageError(f"{name} reads its data from a disk, not from {given}. Mount that.")
        root = host.absolute(given)
        if not self.is_official:
            if not root.is_dir():
                raise UsageError(f"{name} has its data in {root}, which is not a folder.")
            return str(root)
        places = self.official_data.places(root)
        for place in (place for place in places if self.holds_official(place)):
            return str(place)
        raise UsageError(
            f"there is no data for {name} in {places[0]} or in {root}. It needs "
            f"{self.official_data.expected}\nIts twin, {self.built_in[1].name}, needs no download."
        )

    def open(self, location: str) -> Data:
        read = self.open_official if self.is_official else self.open_own
        splits = (self.open_twin if self.is_twin else read)(Path(location))
        parts = {name: getattr(splits, name) for name in ("train", "validation", "test")}
        for name in (name for name, part in parts.items() if part is not None and not len(part)):
            raise UsageError(f"the data in {location} has no examples for the split {name!r}.")
        fingerprint = joined(part.fingerprint for part in parts.values() if part)
        sampled = joined(part.sampled_fingerprint for part in parts.values() if part)
        data = Data(
            **parts,
            eval_train=Reordered(splits.eval_train or splits.train),
            detokenize=splits.detokenize,
            fingerprint=fingerprint,
            source=self.definition.data.source or "files",
            departures=self._departures(splits, (fingerprint, sampled)),
            sampled_fingerprint=sampled,
            scores_as_before=splits.scores_as_before,
            contents=splits.contents,
            left_out=splits.left_out,
        )
        if not (self.is_official or self.is_twin):
            data = survey.surveyed(data)
        return data.with_fair_parts(self.definition.num_validation_examples)

    def synthetic(self, examples: int) -> Data:
        splits = self.made_up(examples)
        train, validation = (
            Reordered(each, examples) for each in (splits.train, splits.validation)
        )
        return Data(train, validation, "synthetic", "synthetic", detokenize=splits.detokenize)

    def _twin_file(self) -> Path:
        twin, definition = self.twin_data, self.built_in[1]
        for key in twin.fixes:
            if getattr(self.shape, key) != (fixed := getattr(definition.model, key)):
                raise UsageError(
                    f"the data of {definition.name} needs `model.{key}` to be {fixed}. To train on "
                    "your own, set `dir` under [data]."
                )
        installed = importlib.metadata.distributions(name=twin.package)
        for file in (Path(str(each.locate_file(twin.file))) for each in installed):
            if file.exists():
                return file
        raise UsageError(
            f"{definition.name} takes its data from the package {twin.package}. Install "
            "timetrial's 'laptop' extra: pip install '.[laptop]' in its checkout."
        )

    def _departures(self, splits: Splits, fingerprints: tuple[str, str]) -> tuple[str, ...]:
        definition, name = self.definition, self.definition.name
        train, validation = len(splits.eval_train or splits.train), len(splits.validation)
        if self.is_official:
            official = self.built_in[0]
            # A few long examples may be left out of training, depending on the user's tokenizer.
            is_whole = abs(train / (official.num_train_examples or 1) - 1) < 1e-3
            missing = (official.num_validation_examples or 0) - validation
            if not is_whole or not 0 <= missing <= self.official_data.validation_slack:
                return (f"not the full data that {name} is defined on",)
        elif (needed := definition.num_validation_examples or 0) > validation:
            raise UsageError(
                f"`num_validation_examples` is {needed:,}, and the data has {validation:,}."
            )
        is_same = definition.data.fingerprint in (None, *fingerprints)
        return () if is_same else (f"not the data that {name} was calibrated on",)


def check_multiple(shape: Any, key: str, factor: int, of: str) -> None:
    """For a model's settings. `of` names the factor."""
    if (value := getattr(shape, key)) % factor:
        raise UsageError(f"`model.{key}` ({value}) must be a multiple of {of}.")


def _rule(key: str, usual: Any) -> settings.Rule:
    """A setting is of the kind that it has in AlgoPerf's workload."""
    low = 0 if key.endswith("_count") or usual == 0 else 1
    high = MAX_DEPTH if re.search("layers|levels|steps|blocks|_count", key) else MAX_SIZE

    def is_whole(value: Any) -> bool:
        return type(value) is int and low <= value <= high

    if isinstance(usual, bool):
        return "true or false", lambda v: isinstance(v, bool)
    if isinstance(usual, float):
        return "a number from 0 up to 1", lambda v: type(v) in (int, float) and 0 <= v < 1
    if isinstance(usual, tuple):
        return (
            f"a list of 1 to 16 whole numbers from {low} to {high:,}",
            lambda v: isinstance(v, list) and 0 < len(v) <= 16 and all(map(is_whole, v)),
        )
    return f"a whole number from {low} to {high:,}", is_whole
