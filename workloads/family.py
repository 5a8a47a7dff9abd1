"""The code that a family's workloads share, as one record of facts and functions.

A family says what is computed, and the adapters say how: on which devices and in which precision.
Its folder has three modules. `workload.py` has the `FAMILY` and its `BUILT_IN` tasks, and imports
no framework. `pytorch.py` has `pytorch_model(config, workload)`, and `jax.py` has `jax_model`.
"""

import dataclasses
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from timetrial.datasets.examples import Data
from timetrial.workloads import settings

if TYPE_CHECKING:
    from timetrial.workloads.task import Task

ConfigT = TypeVar("ConfigT")
#: What a model's `eval_outputs` gave for a whole split: NumPy arrays with a row for each example.
EvalOutputs = Mapping[str, Any]
#: The flags that name a further part of the data, such as `imagenet_v2_data_dir`.
DataFlags = Mapping[str, str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSource:
    """One data set that a family reads. `data_sources` makes the usual kinds."""

    #: Finds the data, given --data_dir. It refuses data that is missing, if it can tell.
    locate: Callable[["Task", str], str]
    #: Opens what `locate` found.
    open: Callable[["Task", str, DataFlags], Data]
    #: Attributes of the workload on this data, under AlgoPerf's names.
    properties: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: Metrics that are computed on this data only.
    extra_metrics: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmallCase:
    """How `make gpu-check` shrinks a family's first workload."""

    #: Small settings that still get the full size's GPU kernels: heads of 64 or 128 numbers, and
    #: widths and lengths that tensor cores can take.
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: The settings that make a training step random, unless they are 0.
    random_settings: tuple[str, ...] = ()
    #: A ReLU whose input rounds to the other side of zero changes a gradient by far more.
    has_relus: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family(Generic[ConfigT]):
    #: The family's folder, as a package.
    package: str
    #: Makes the config from the keys under [model]. A dataclass's fields are `settings` types.
    config: type[ConfigT]
    #: By `DataChoice.source`. None is for the folder that a workload file names.
    data: Mapping[str | None, DataSource]
    #: Returns `loss` and the metrics of one split.
    compute_metrics: Callable[["Task[ConfigT]", Data, EvalOutputs], dict[str, float]]
    #: The keys that `compute_metrics` returns.
    metric_names: tuple[str, ...] = ()
    #: Makes random examples of the right shapes, about as many as asked, for `bench` and `plan`.
    synthetic: Callable[[ConfigT, int], Data] | None = None
    #: The keys under [data] that choose a table's columns.
    data_columns: Mapping[str, settings.Rule] = dataclasses.field(default_factory=dict)
    #: Whether evals on a user's folder take their sizes from that data, and not from the base.
    sizes_follow_data: bool = True
    #: The modules that the data and the metrics need, and the extra that installs them.
    libraries: tuple[str, ...] = ()
    extra: str = ""

    #: What a record's `tokens` count, and how many of those an example has.
    unit: str = "examples"
    tokens_per_example: Callable[[ConfigT], int] = lambda config: 1
    #: Of a forward and a backward pass. None leaves the count to the audit.
    flops_per_token: Callable[[ConfigT], float | None] = lambda config: None
    #: How many examples one device can evaluate at once.
    max_eval_rows: Callable[[ConfigT], int] = lambda config: sys.maxsize
    #: Further attributes of the workload, under AlgoPerf's names.
    properties: Callable[[ConfigT], Mapping[str, Any]] = lambda config: {}
    #: Whether a batch has a row for each example, so that micro-batches can split it.
    has_rows: bool = True
    has_attention: bool = False
    supports_remat: bool = False
    small_case: SmallCase = SmallCase()

    @property
    def name(self) -> str:
        return self.package.rpartition(".")[2]

    def has_module(self, name: str) -> bool:
        """Such as `jax` or `pytorch_peer`. It imports no framework."""
        return importlib.util.find_spec(f"{self.package}.{name}") is not None

    def model_function(self, framework: str, variant: str | None = None) -> Callable[..., Any]:
        """A `variant`, such as `plain`, is a model that `bench` measures beside the usual one."""
        name = f"{framework}_{variant}" if self.has_module(f"{framework}_{variant}") else framework
        return getattr(importlib.import_module(f"{self.package}.{name}"), f"{framework}_model")

    def __reduce__(self) -> tuple[Any, ...]:
        return in_package, (self.package,)


def in_package(package: str) -> Family:
    return importlib.import_module(f"{package}.workload").FAMILY


def named(name: str) -> Family:
    """By the name that records store. `user` is the family of users' .py files."""
    return in_package(f"{__package__}.{name if name == 'user' else f'families.{name}'}")
