"""One trial to run, and how it ended, as values that can cross to another process."""

import dataclasses
from pathlib import Path
from typing import Any

from timetrial.common.storage import Folder
from timetrial.datasets.examples import Data
from timetrial.runners.base import seeds
from timetrial.runners.base.options import Options
from timetrial.workloads.task import Task


@dataclasses.dataclass(frozen=True)
class Job:
    options: Options
    task: Task
    plugin_path: Path
    data_location: str
    #: The experiment's name, with any timestamp and `study_<k>`.
    experiment: str
    rng_seed: int
    study: int = 0
    #: From 1.
    trial: int = 1
    point: dict[str, Any] | None = None
    #: Refuses to go on with, or to skip, a trial that another plug-in began.
    same_plugin: bool = False
    #: Refuses a plug-in whose `Sources.digest` is another.
    plugin_digest: str | None = None
    #: Each eval goes to the parent process, which may answer that the trial is to stop.
    reports_evals: bool = False
    #: This command has made its folder already.
    is_reserved: bool = False
    #: It has its result already, and needs no process.
    is_finished: bool = False
    #: The trials and files of an old sweep, within --experiment_dir, that go once this can start.
    replaces: tuple[str, ...] = ()
    #: It ends where it would take its folder, having shown that the command is valid.
    is_rehearsal: bool = False
    #: For a new trial, `Rules.evals_close_in`.
    evals_close_in: bool = False
    #: On a cluster: the node's kind of CPU, and whether other jobs may run on the node.
    node_kind: str | None = None
    shares_node: bool = False

    @property
    def seed_record(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("rng_seed", "study", "trial", "trial_seed")}
        return own | ({"shared": True} if self.options.same_seed else {})

    def open_data(self) -> Data:
        return self.task.open(self.data_location, self.options.data_paths)

    @property
    def batch_size(self) -> int | None:
        """None leaves it to the plug-in."""
        return self.options.batch_size or (self.point or {}).get("batch_size")

    @property
    def trial_seed(self) -> int:
        number = 1 if self.options.same_seed else self.trial
        return seeds.derive(self.rng_seed, "study", self.study, "trial", number)

    @property
    def workload_folder(self) -> Folder:
        name = f"{self.experiment}/{self.task.name}_{self.options.framework}"
        return Folder.at(self.options.experiment_dir) / name

    @property
    def folder(self) -> Folder:
        return self.workload_folder / f"trial_{self.trial}"


@dataclasses.dataclass(frozen=True)
class Outcome:
    result: dict[str, Any]
    #: The signal that interrupted the trial, or 0.
    signal: int = 0
