"""A workload as a value. A user's file writes a `Definition`, as docs/own_workload.md shows. That
file, a TOML file and a built-in workload all become one record, a `Task`."""

import contextlib
import dataclasses
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, Self

from timetrial.common.errors import UsageError
from timetrial.common.metrics import PERPLEXITY, Metric
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.examples import Data, Reordered
from timetrial.datasets.items import Items
from timetrial.workloads import family, losses, settings, source_file
from timetrial.workloads.execution import FRAMEWORKS
from timetrial.workloads.family import ConfigT, DataFlags, DataSource, EvalOutputs, Family
from timetrial.workloads.source_file import SourceFile

__all__ = ["Arrays", "Definition", "Items", "Metric"]

_RULES: dict[str, settings.Rule] = settings.OF_ANY_WORKLOAD | {
    "metric": (
        "a task.Metric, with a name such as 'accuracy' and higher_is_better True or False",
        lambda v: (
            isinstance(v, Metric)
            and isinstance(v.name, str)
            and v.name.isidentifier()
            and isinstance(v.higher_is_better, bool)
        ),
    ),
    "loss": settings.one_of(losses.TYPES),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Definition:
    """The rules of a workload. Its file holds one as `DEFINITION`.

    Attributes:
        metric: what the target is set in: `loss`, one that comes with a ready-made loss, or one
            that the file's `metrics` function returns.
        budget_sec: how long a trial may train.
        batch_size: the default, and the one that `step_hint` assumes.
        step_hint: the number of steps that schedules are planned for. Only one of the next two
            budgets can take its place.
        budget_steps: trains for just so many steps, whatever the time and the target.
        budget_tokens: the same, in examples.
        name: the default is the file's.
        target: None until `timetrial calibrate` has measured one.
        loss: `cross_entropy`, `binary_cross_entropy`, `squared_error` or `absolute_error`. Without
            it, the file defines `pytorch_loss`, `pytorch_objective` or their like for JAX.
        eval_period_sec: the training time between evals. By default they are 1/50 of the budget
            apart, and closer near the target.
        eval_every_steps: evaluates by steps instead.
        eval_batch_size: the default is `batch_size`. It changes a result only with an objective
            or with ragged items, whose evals have just these batches on any number of devices.
        num_validation_examples: how many an eval scores, as a fixed random sample. The default
            is all.
        num_eval_train_examples: the most of the training split. The default is as many again.
        reference_precision: that of evals, and the default for training.
    """

    metric: Metric
    budget_sec: float
    batch_size: int
    step_hint: int | None = None
    budget_steps: int | None = None
    budget_tokens: int | None = None
    name: str | None = None
    target: float | None = None
    loss: str | None = None
    eval_period_sec: float | None = None
    eval_every_steps: int | None = None
    eval_batch_size: int | None = None
    num_validation_examples: int | None = None
    num_eval_train_examples: int | None = None
    reference_precision: str = "fp32"

    def __post_init__(self) -> None:
        optional = {field.name for field in dataclasses.fields(self) if field.default is None}
        given = {k: v for k, v in vars(self).items() if v is not None or k not in optional}
        settings.check(given, _RULES)
        if not (self.step_hint or self.budget_steps or self.budget_tokens):
            raise UsageError("DEFINITION needs a `step_hint`, `budget_steps` or `budget_tokens`.")
        name, rises = self.metric.name, self.metric.higher_is_better
        if losses.is_higher_better(name) not in (None, rises):
            raise UsageError(f"the metric {name!r} needs higher_is_better={not rises}.")


@dataclasses.dataclass(frozen=True)
class DataChoice:
    """The data that a workload's target was set on."""

    #: A key of `Family.data`. It is also the `timetrial prepare` source of a language model.
    source: str | None = None
    #: None accepts any tokenizer that fits the vocabulary.
    tokenizer: str | None = None
    #: Where a workload file says that the data is.
    dir: str | None = None
    fingerprint: str | None = None
    #: The keys under [data] that choose a table's columns, such as `label`.
    columns: dict[str, Any] | None = None


#: What a record of format 1 means by the keys that it lacks.
IMPLIED_BY_OLD_RECORDS = {
    **dict.fromkeys(("eval_every_steps", "file", "budget_steps", "budget_tokens")),
    **{"metric": dataclasses.asdict(PERPLEXITY), "family": "lm"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(Generic[ConfigT]):
    """One workload: its code, its model's settings, its data, and `Definition`'s rules."""

    name: str
    family: Family[ConfigT]
    config: ConfigT
    data: DataChoice = DataChoice()
    #: The user's .py file, if the workload comes from one.
    file: SourceFile | None = None

    metric: Metric
    target: float | None
    budget_sec: float
    eval_period_sec: float
    eval_every_steps: int | None = None
    #: None follows the budget of steps or tokens.
    step_hint: int | None
    budget_steps: int | None = None
    budget_tokens: int | None = None
    batch_size: int
    eval_batch_size: int
    #: For the three sizes, None leaves it to the data.
    num_train_examples: int | None = None
    num_validation_examples: int | None = None
    num_eval_train_examples: int | None = None
    reference_precision: str = "fp32"

    # Records hold neither of the last two.
    #: The --workload that runs this built-in one among others, such as `laptop`.
    group: str | None = dataclasses.field(default=None, compare=False)
    #: Whether AlgoPerf or a user stated the period, so that no evals are added near the target.
    has_stated_period: bool = dataclasses.field(default=False, compare=False)

    def record(self) -> dict[str, Any]:
        """As records store it, in values that JSON can hold."""
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.compare}
        values["family"], values["model"] = self.family.name, values.pop("config")
        return {
            key: dataclasses.asdict(v) if dataclasses.is_dataclass(type(v)) else v
            for key, v in values.items()
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Task":
        """Undoes `record`, of this release or an earlier one."""
        values = {**IMPLIED_BY_OLD_RECORDS, **record}
        parts = {"data": DataChoice, "metric": Metric, "file": SourceFile}
        values |= {key: kind(**values[key]) for key, kind in parts.items() if values[key]}
        values["family"] = family.named(values["family"])
        config = settings.make_config(values["family"].config, values.pop("model"))
        return cls(**values, config=config)

    def with_config(self, /, **changes: Any) -> Self:
        config = settings.make_config(self.family.config, self.record()["model"] | changes)
        return dataclasses.replace(self, config=config)

    def with_budget(self, steps: int | None, tokens: int | None, hint: int | None) -> Self:
        """A None changes nothing, but a new budget brings its own step hint."""
        if not (steps or tokens):
            return dataclasses.replace(self, step_hint=hint or self.step_hint)
        return dataclasses.replace(self, budget_steps=steps, budget_tokens=tokens, step_hint=hint)

    @property
    def tokens_per_example(self) -> int:
        return self.family.tokens_per_example(self.config)

    def steps_hinted(self, batch_size: int) -> int:
        by_tokens = -(-(self.budget_tokens or 1) // (batch_size * self.tokens_per_example))
        return self.step_hint or self.budget_steps or by_tokens

    def frameworks(self) -> list[str]:
        """Those that it has a model for. It imports none of them."""
        text = b"".join(self.sources().values())
        named = [name for name in FRAMEWORKS if f"{name}_model".encode() in text]
        return named or [name for name in FRAMEWORKS if self.family.has_module(name)]

    @property
    def data_source(self) -> DataSource:
        return self.family.data[self.data.source]

    def locate(self, data_dir: str) -> str:
        return self.data_source.locate(self, data_dir)

    def open(self, location: str, flags: DataFlags = types.MappingProxyType({})) -> Data:
        return self.data_source.open(self, location, flags)

    def synthetic(self, count: int) -> Data | None:
        """That many random examples, if their shapes are known without real ones."""
        if self.family.synthetic is None:
            return None
        data = self.family.synthetic(self.config, count)
        train, validation = (Reordered(each, count) for each in (data.train, data.validation))
        return dataclasses.replace(
            data, train=train, validation=validation, fingerprint="synthetic", source="synthetic"
        )

    def compute_metrics(self, data: Data, outputs: EvalOutputs) -> dict[str, float]:
        return self.family.compute_metrics(self, data, outputs)

    def sources(self) -> dict[str, bytes]:
        """The user's files, by a relative name."""
        return source_file.contents(Path(self.file.path)) if self.file else {}

    def explaining(self, doing: str) -> contextlib.AbstractContextManager[None]:
        """Inside, an error in a user's code becomes a message that names its line."""
        return source_file.explaining(self.file, doing) if self.file else contextlib.nullcontext()
