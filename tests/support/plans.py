"""Runs `timetrial plan` in a compiler's own environment, cut off from every network."""

import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from optional_tools import lacking
from trials import ROOT

# The smallest shape that the splash kernel takes, with a vocabulary as odd as GPT-2's.
SMALL = """
base = "sotu_lm"
batch_size = 8
eval_batch_size = 8
[model]
vocab_size = 257
width = 128
heads = 1
layers = 1
mlp_width = 128
context = 128
"""


@functools.cache
def _without_network():
    for command in (["unshare", "-n"], ["unshare", "-rn"]) if shutil.which("unshare") else ():
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    return None


def python(kind, *arguments, cwd, env=()):
    """`kind` is gpu or tpu. Only libtpu would look for anything on a network."""
    environment = ROOT / f".venv-{kind}"
    isolation = _without_network() if kind == "tpu" else []
    if not (environment / f".has-{kind}").exists() or isolation is None:
        lacking(f"{kind}_compiler", f"needs `make {kind}-env`, and for a TPU `unshare -n`")
    # The command must set these itself.
    own = {k: v for k, v in os.environ.items() if not k.startswith(("TPU_", "JAX_", "XLA_"))}
    return subprocess.run(
        [*isolation, environment / "bin" / "python", *arguments],
        env=own | dict(env),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1200,
    )


def run(folder, *flags, workload=SMALL, plugin=None):
    """`workload` and `plugin` are the files' contents."""
    (folder / "small.toml").write_text(workload)
    if plugin:
        (folder / "plugin.py").write_text(plugin)
        flags = ("--submission_path=plugin.py", *flags)
    arguments = ["plan", "--workload=small.toml", "--output_dir=records", *flags]
    kind = "tpu" if any(flag.startswith("--topology=v") for flag in flags) else "gpu"
    return python(kind, "-m", "timetrial.runners.dispatch", *arguments, cwd=folder)


@functools.cache
def plan(*flags, **files):
    """The record and the printed text. Tests that ask for the same plan share it."""
    with tempfile.TemporaryDirectory() as scratch:
        done = run(Path(scratch), *flags, **files)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        (file,) = Path(scratch, "records").iterdir()
        assert file.name.endswith(".record.json")
        return json.loads(file.read_text()), done.stdout
