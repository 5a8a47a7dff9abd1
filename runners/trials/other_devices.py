"""Reads a trial's checkpoints, also those that another number of devices wrote."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from timetrial.common import metrics
from timetrial.common.errors import UsageError
from timetrial.runners.base import seeds
from timetrial.runners.base.progress import Progress
from timetrial.runners.checkpoints import regrouping, store
from timetrial.runners.checkpoints.regrouping import Files, Layout, Move, Unmovable
from timetrial.runners.plugins.algorithm import Algorithm
from timetrial.runners.records import documents
from timetrial.runners.trials.setup import Setup
from timetrial.runners.trials.snapshot import Snapshots

#: The conditions that a change of the number of devices brings with it. They bear only on seconds.
HARDWARE = ("number of threads", "kind of device")
_COUNT_NAME = re.compile(r"(?i)(world|rank|device|gpu|process|replica)\w*\W*$")


class Checkpoints:
    """Every rank makes one, before the first step, and makes the same calls."""

    def __init__(self, setup: Setup, snapshots: Snapshots) -> None:
        self._setup, self._snapshots = setup, snapshots
        self._layout = _layout(setup.provenance)
        #: Of the checkpoint that was read last, if that is another than this attempt's.
        self.moved_from: Layout | None = None
        self._had_own_generators = False

    def newest(self) -> Files | None:
        """This rank's files. Raises UsageError if the state can't move to these devices."""
        return store.read_newest(self._setup.job.folder, self._setup.backend.ranks, self._read)

    def check_initial_state(self, files: Files) -> None:
        """Before a moved checkpoint is restored: refuses what the plug-in made for its own device.

        The saved values would replace those that `init_optimizer_state` has made for the new ones.
        """
        setup, origins, old = self._setup, self._snapshots.origins, self.moved_from
        assert old is not None
        ranks, saved = setup.backend.ranks, json.loads(files[regrouping.RUNNER_FILE])
        problems = []
        for path, was in saved.get("outline", {}).items():
            now, axis = origins.outline.get(path, "missing"), f"({self._layout.devices},"
            if now not in (was, was.replace(f"({old.devices},", axis) * self._has_device_axis):
                problems.append(f"{path} was {was}, and is now {now}")
        for path, was in (saved.get("initial") or self._saved_counts(files)).items():
            if (now := origins.initial.get(path, was)) != was:
                problems.append(f"{path} starts as {now} on these devices, and was {was}")
        if old.processes == 1:  # One rank's checkpoint can't show what differs between several.
            problems += self._initial_differences()
            states = ranks.gather(hashlib.sha256(setup.backend.generator_states()).digest())
            self._had_own_generators = len(set(states)) > 1
        if problem := next(filter(None, ranks.gather(next(iter(problems), ""))), None):
            raise self._refusal(problem)

    def after_restoring(self, files: Files, progress: Progress) -> None:
        """Of a moved checkpoint: gives each new rank what no old one had, and marks the trial."""
        setup, old = self._setup, self.moved_from
        assert old is not None
        backend = setup.backend
        for key in json.loads(files[regrouping.RUNNER_FILE])["is_current"]:
            setattr(progress, key, backend.checksum(setup.algorithm.params))
        if self._had_own_generators and backend.ranks.rank >= old.processes:
            backend.seed(seeds.derive(setup.job.trial_seed, progress.step, backend.ranks.rank))
        reasons = [f"{metrics.MIXED_SECONDS}, as the trial moved from {old} to {self._layout}"]
        if setup.workload.model.has_batch_statistics and old.devices != self._layout.devices:
            reasons.append("another number of devices changed the model's batch statistics")
        for reason in reasons:
            progress.mark_non_standard(reason)
            setup.warn(f"{reason}. See docs/checkpoints.md.")

    @property
    def _has_device_axis(self) -> bool:
        return type(self._setup.algorithm) is not Algorithm

    def _read(self, checkpoint: store.Checkpoint) -> Files:
        setup, rank = self._setup, self._setup.backend.ranks.rank
        self.moved_from = None
        provenance = documents.read_provenance(setup.job.folder, checkpoint.attempt)
        old = _layout(provenance or setup.provenance)._replace(processes=len(checkpoint.ranks()))
        if old == self._layout:
            return checkpoint.read(rank)
        self.moved_from = old
        move = Move(old, self._layout, rank, setup.batch_size, self._has_device_axis)
        try:
            regrouper = setup.backend.regrouper(move, setup.algorithm.params)
            files, self._had_own_generators = regrouping.regroup(checkpoint.read, move, regrouper)
        except Unmovable as error:
            raise self._refusal(str(error)) from None
        return files

    def _saved_counts(self, files: Files) -> dict[str, str]:
        """For a checkpoint without the initial values: those that look like its device count."""
        old, initial = self.moved_from or (), self._snapshots.origins.initial
        return {
            path: repr(node)
            for path, node, _ in regrouping.parts(json.loads(files[regrouping.STATE_FILE]))
            for was, now in zip(old, self._layout, strict=True)
            if node == was and initial.get(path) == repr(now) and _COUNT_NAME.search(path)
        }

    def _initial_differences(self) -> list[str]:
        setup, origins = self._setup, self._snapshots.origins
        codec = setup.backend.codecs(setup.algorithm.params)()
        own = origins.initial | origins.digests(codec, self._has_device_axis)
        by_rank = setup.backend.ranks.gather(own)
        return [
            str(Unmovable.differing(path))
            for path, value in own.items()
            if value is None or any(each.get(path) != value for each in by_rank)
        ]

    def _refusal(self, why: str) -> UsageError:
        return UsageError(
            f"can't resume {self._setup.job.folder} on {self._layout}: {why}.\n"
            f"Resume on {self.moved_from}, as before, or start again with --overwrite."
        )


def _layout(provenance: Mapping[str, Any]) -> Layout:
    return Layout(provenance["devices"]["count"], provenance["devices"]["processes"])
