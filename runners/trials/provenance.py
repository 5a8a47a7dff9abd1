"""Where a record comes from. Every kind of record carries this block."""

import importlib.metadata
import json
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

from timetrial.datasets.examples import Data
from timetrial.runners.plugins.loading import Plugin
from timetrial.workloads.adapter import Adapter

_PACKAGES = (
    *("timetrial", "numpy", "scipy", "torch", "triton", "jax", "jaxlib", "flax", "optax", "libtpu"),
    *("jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
    *("transformers", "mlcommons-loadgen"),
)
_SOURCE_ROOT = Path(__file__).resolve().parents[2]


def of_machine() -> dict[str, Any]:
    """The part that needs no workload."""
    return {"packages": _packages(), "git": _git()}


def of_run(
    framework: str,
    workload: Adapter,
    *,
    precision: dict[str, Any],
    devices: dict[str, Any],
    batch_size: int,
    plugin: Plugin | None = None,
    seed: dict[str, int] | None = None,
) -> dict[str, Any]:
    execution, data = workload.execution, workload.data
    return {
        "framework": framework,
        "workload": workload.task.record() | {"step_hint": workload.step_hint},
        "unit": workload.task.family.unit,
        "tokens_per_example": workload.task.tokens_per_example,
        "parameters": workload.parameter_count,
        "model_structure": workload.model.structure,
        "data": data and _of_data(data),
        "seed": seed,
        "precision": precision,
        "devices": devices,
        "execution": {
            "batch_size": batch_size,
            "micro_batch_size": execution.micro_batch_size,
            "attention": execution.attention,
            "compile": workload.compiled,
            "sharding": execution.sharding,
            "remat": execution.remat,
            "deterministic": execution.deterministic,
            **({"nudged": True} if execution.nudged else {}),
            **execution.narrow_formats,
        },
        "submission": plugin and {"path": str(plugin.files[0]), "sha256": plugin.sha256},
        **of_machine(),
    }


def _of_data(data: Data) -> dict[str, Any]:
    names = ("fingerprint", "source", "tokenizer", "revision", "left_out", "checksum")
    sampled = (data.sampled_fingerprint or data.fingerprint) if data.scores_as_before else None
    return {name: getattr(data, name) for name in names} | {"sampled_fingerprint": sampled}


def _packages() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def _git() -> dict[str, Any]:
    """timetrial's own commit: from its checkout, its image's build, or pip's note of a git URL."""
    if (_SOURCE_ROOT / ".git").exists():
        try:
            changes = _run_git("status", "--porcelain", "--untracked-files=no")
            return {"commit": _run_git("rev-parse", "HEAD"), "dirty": bool(changes)}
        except (OSError, subprocess.SubprocessError):
            pass  # No git, or a checkout that it doesn't trust: the commit may stay unknown.
    if built_from := os.environ.get("TIMETRIAL_BUILD_COMMIT"):
        commit = built_from.removesuffix("-dirty")
        return {"commit": commit, "dirty": commit != built_from}
    installed = importlib.metadata.distributions(name="timetrial")  # A bare copy has none.
    origin = next((each.read_text("direct_url.json") for each in installed), None)
    installed_from = json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return {"commit": installed_from, "dirty": False if installed_from else None}


def _run_git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(_SOURCE_ROOT), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
