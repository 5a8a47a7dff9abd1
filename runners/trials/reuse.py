"""Lets JAX trials share compiled code, which lives in a process and belongs to one workload object.

So a process keeps its workloads from trial to trial, for as long as no plug-in leaves a trace.
"""

import dataclasses
import json
import sys
from collections.abc import Hashable
from typing import Any

from timetrial.datasets.examples import Data
from timetrial.runners.base.job import Job
from timetrial.runners.plugins.plugin_files import members_of
from timetrial.runners.trials import libraries
from timetrial.workloads.adapter import Adapter

#: Tracing sets these, and compiled code isn't traced again.
_KEPT_AS_THEY_ARE = ("micro_batch_size_was_read", "kernels_used")
_RECIPE = "timetrial.submissions.jax_recipe"


@dataclasses.dataclass
class Checked:
    """A workload, and what the checks before a trial found out about it."""

    workload: Adapter
    eval_columns: list[str]
    audit: dict[str, Any]
    #: The probe's findings, from the first trial.
    precision: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        own = vars(self.workload).items()
        self._members = {name: value for name, value in own if name not in _KEPT_AS_THEY_ARE}

    def as_new(self, data: Data) -> Adapter:
        vars(self.workload).update(self._members, data=data)
        return self.workload


class Shelf:
    """What a process keeps. Make it once JAX and the recipe are loaded."""

    def __init__(self) -> None:
        self.workloads: dict[Hashable, Checked] = {}
        self.trials = 0
        #: Whether the last trial left the process as it found it.
        self.is_clean = True
        self._usual_packages = set(libraries.preload(_RECIPE))

    def begin(self) -> None:
        self._before, self._search_path = _public_state(), list(sys.path)
        self.trials, self.is_clean = self.trials + 1, False

    def end(self, is_touched: bool, packages: dict[str, str], own_modules: list[str]) -> None:
        """Any other library than the usual ones may hold state that can't be seen from here."""
        for name in own_modules:
            sys.modules.pop(name, None)
        sys.path[:] = self._search_path
        now = _public_state()
        pairs = ((own, now[name]) for name, own in self._before.items() if name in now)
        is_same = all(a.keys() == b.keys() and all(a[k] is b[k] for k in a) for a, b in pairs)
        self.is_clean = is_same and not is_touched and packages.keys() <= self._usual_packages


def key(job: Job, data: Data) -> Hashable:
    """Equal for the trials that one workload object can serve."""
    options = job.options
    return (
        json.dumps(job.task.record(), default=repr),
        options.execution,
        (data.fingerprint, data.revision),
        repr((job.point or {}).get("dropout_rate")),  # Tracing reads it from the workload.
        options.micro_batch_size and job.plugin_path,  # Each plug-in must show that it obeys.
    )


def _public_state() -> dict[str, dict[str, Any]]:
    """What a user's code could reach and change: the modules' public names, and JAX's options."""
    state = {
        name: {k: v for k, v in members_of(module).items() if k[0] != "_" and not members_of(v)}
        for name, module in list(sys.modules.items())
        if name[0] != "_" and "._" not in name
    }
    options = sys.modules["jax"].config.values.items()
    # The runner sets these for each trial.
    own = (
        "jax_default_matmul_precision",
        "jax_enable_compilation_cache",
        "jax_compilation_cache_dir",
    )
    return state | {"": {name: value for name, value in options if name not in own}}
