"""What a test does without a tool that `make test` doesn't install."""

import os
import subprocess
from pathlib import Path

import pytest

_PEER = Path(__file__).resolve().parents[2] / ".venv-peer"


def lacking(name, advice):
    """Skips the test, or fails it if TIMETRIAL_REQUIRE lists `name`."""
    if name in os.environ.get("TIMETRIAL_REQUIRE", "").split(","):
        pytest.fail(advice)
    pytest.skip(advice)


def peer_python(*arguments, env=(), cwd=None, timeout=600):
    """Runs the Python that has PyTorch and transformers, and no JAX. Mark the test `peer`."""
    if not (_PEER / ".has-peer").exists():
        lacking("peer", "needs `make peer-env`")
    return subprocess.run(
        [_PEER / "bin" / "python", *map(str, arguments)],
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | dict(env),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def peer_timetrial(*arguments, **options):
    """`trials.timetrial`, in that environment."""
    return peer_python("-m", "timetrial.runners.dispatch", *arguments, **options)
