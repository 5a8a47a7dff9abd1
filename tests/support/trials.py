"""A tiny workload on real text, and two ways to run a command on it."""

import csv
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from timetrial.runners import dispatch

ROOT = Path(__file__).resolve().parents[2]
FRAMEWORKS = ("pytorch", "jax")
SLOW_IN_JAX = ("pytorch", pytest.param("jax", marks=pytest.mark.slow))
_TINY_FILE = Path(__file__).with_name("tiny.toml")
TINY = tomllib.loads(_TINY_FILE.read_text())


@dataclasses.dataclass
class Lab:
    """One test's scratch folder, with the tiny workload's file in it."""

    path: Path
    data_dir: Path

    def workload(self, name="tiny", model=(), **changes):
        """Writes a variant of the tiny workload. A None takes a key out."""
        import tomli_w  # A GPU machine may lack it, so the GPU tests take the workload as it is.

        table = TINY | changes | {"name": name, "model": TINY["model"] | dict(model)}
        file = self.path / f"{name}.toml"
        file.write_text(tomli_w.dumps({k: v for k, v in table.items() if v is not None}))
        return file

    def flags(self, framework, **changes):
        """The flags of `timetrial run`. A None takes one out."""
        flags = {
            "framework": framework,
            "workload": changes.get("workload") or shutil.copy(_TINY_FILE, self.path),
            "submission_path": "adamw",
            "tuning_ruleset": "self",
            "data_dir": self.data_dir,
            "experiment_dir": self.path,
            "experiment_name": "run",
            "batch_size": 8,
            "max_global_steps": 10,
            "rng_seed": 0,
        } | changes
        return [f"--{name}={value}" for name, value in flags.items() if value is not None]

    def run(self, framework, **changes):
        """Runs in this process, which saves the framework's import. Returns the exit status."""
        return dispatch.main(["run", *self.flags(framework, **changes)])

    def trial(self, framework, name="run", number=1, workload="tiny"):
        return self.path / name / f"{workload}_{framework}" / f"trial_{number}"


def command(*arguments):
    return [sys.executable, "-m", "timetrial.runners.dispatch", *map(str, arguments)]


def timetrial(*arguments, env=(), cwd=None, timeout=600):
    """Runs a command in a process of its own."""
    return subprocess.run(
        command(*arguments),
        env=os.environ | dict(env),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def result(trial):
    return json.loads((trial / "result.json").read_text())


def rows(trial, name="eval_measurements.csv"):
    with (trial / name).open(newline="") as file:
        return list(csv.DictReader(file))


def losses(trial):
    """The validation loss of each eval, by step."""
    return {int(row["global_step"]): float(row["validation/loss"]) for row in rows(trial)}
