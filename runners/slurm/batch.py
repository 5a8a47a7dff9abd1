"""The folder of one array: its trials, their sources, their logs, and which of them succeeded."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import pickle
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import RESULT
from timetrial.runners.base.job import Job


@dataclasses.dataclass(frozen=True)
class Batch:
    path: Path

    @property
    def sources(self) -> Path:
        """For `frozen_sources`."""
        return self.path / "sources.pickle"

    def write(self, jobs: Sequence[Job], sources: Mapping[str, bytes]) -> None:
        self.path.mkdir(parents=True)
        self.sources.write_bytes(pickle.dumps(dict(sources)))
        each = [pickle.dumps(job) for job in jobs]  # Another release may not load one.
        (self.path / "trials.pickle").write_bytes(pickle.dumps((_version(), sys.path, each)))

    def read(self, index: int) -> tuple[Job, list[str]]:
        """The trial, and where the command that queued it looked for modules."""
        version, search_path, each = pickle.loads((self.path / "trials.pickle").read_bytes())
        if version != _version():
            raise UsageError(f"timetrial {version} queued this job, and {_version()} is here.")
        return pickle.loads(each[index]), search_path

    def note_success(self, index: int, trial: Folder) -> None:
        Folder.at(self.path).write_bytes(f"done_{index}", _digest_of_result(trial))

    def has_succeeded(self, index: int, trial: Folder) -> bool:
        """And the trial's folder still has that result."""
        with contextlib.suppress(FileNotFoundError):
            return (self.path / f"done_{index}").read_bytes() == _digest_of_result(trial)
        return False

    def note_failure(self, index: int) -> None:
        """Slurm soon forgets how a job ended."""
        (self.path / f"failed_{index}").touch()

    def has_failed(self, index: int) -> bool:
        return (self.path / f"failed_{index}").exists()

    def logs(self) -> dict[int, Path]:
        """By the trial's index, for the jobs that have started. Each is that of the first node."""
        names = (
            re.fullmatch(r"\d+(?:_(\d+))?_0_log\.out", n) for n in Folder.at(self.path).names()
        )
        return {int(match[1] or 0): self.path / match[0] for match in names if match}


def _digest_of_result(trial: Folder) -> bytes:
    return hashlib.sha256(trial.read_bytes(RESULT)).hexdigest().encode()


def _version() -> str:
    return importlib.metadata.version("timetrial")
