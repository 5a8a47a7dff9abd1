"""What the runner tells the report: the file, each search, and where the confirming runs are."""

import dataclasses
from typing import Any

from timetrial.common.storage import Folder
from timetrial.scoring.trial_facts import spelled

Point = dict[str, Any]
#: The keys of a setting that give a trial's length.
BUDGETS = ("budget_steps", "budget_tokens", "tokens_per_parameter")


@dataclasses.dataclass(frozen=True)
class Tried:
    """One tuning trial. `value` is on the paper's metric, and infinite if it has none."""

    point: Point
    value: float
    status: str
    folder: str


@dataclasses.dataclass(frozen=True)
class Tuned:
    """One optimizer in one setting. Its points hold only the tuned hyperparameters."""

    name: str
    label: str
    fixed: Point
    #: Each hyperparameter's list or range, before any widening.
    space: dict[str, Any]
    tried: list[Tried]
    #: None if no trial had a result.
    best: Point | None
    #: `lower` or `upper`, for each hyperparameter whose best value is at that end.
    edges: dict[str, str]
    was_cut_short: bool
    confirming: list[Folder]

    def changes_of_one(self) -> list[tuple[str, Tried]]:
        """The trials that differ from the best point in one hyperparameter, with its name."""
        found, best = [], self.best or {}
        for trial in self.tried:
            names = [name for name in best if spelled(trial.point[name]) != spelled(best[name])]
            found += [(names[0], trial)] if len(names) == 1 else []
        return found


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    workload: str
    #: The keys of [vary], with this setting's values.
    varied: dict[str, Any]
    #: The baseline comes first.
    optimizers: list[Tuned]
    #: Only the baseline runs, to extend its curve of losses.
    is_for_fit: bool
    #: Its workload is a built-in one, changed at most in its budget and its evals' cadence.
    is_built_in: bool

    @property
    def name(self) -> str:
        return described(self.workload, self.varied)


@dataclasses.dataclass(frozen=True)
class ReportInput:
    title: str
    command: str
    file_name: str
    file_text: str
    root: Folder
    metric: str
    method: str
    #: The most tuning trials for an optimizer in a setting.
    budget: int
    seeds: int
    settings: list[Setting]

    @property
    def optimizers(self) -> list[Tuned]:
        """For what is the same in all settings."""
        return self.settings[0].optimizers

    def unequal_tuning(self) -> list[str]:
        untuned = [each.label for each in self.optimizers if not each.space]
        if len(untuned) in (0, len(self.optimizers)):
            return []
        return [
            f"{', '.join(untuned)} had no tuning, and so gets no verdict in a tuned rival's favour."
        ]


def described(workload: str, varied: dict[str, Any]) -> str:
    """Such as `sotu_lm, width 64, budget_steps 400`."""
    values = (f"{key.removeprefix('model.')} {spelled(value)}" for key, value in varied.items())
    return ", ".join(filter(None, (workload, *values)))
