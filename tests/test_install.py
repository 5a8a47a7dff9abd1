"""The package as pip installs it, used from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
import trials
from trials import ROOT


def call(*command, cwd, env=()):
    ran = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | dict(env), capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment with timetrial from a git URL, and with this environment's dependencies."""
    folder = tmp_path_factory.mktemp("install")
    source, environment = folder / "source", folder / "environment"
    leave_out = (".*", "experiments", "build", "tests", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(*leave_out))
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        call("git", *author, *arguments, cwd=source)
    call(sys.executable, "-m", "venv", "--without-pip", environment, cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", environment / "bin" / "python")
    call(*pip, "install", "--no-deps", f"git+file://{source}", cwd=folder)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return environment, packages, call("git", "rev-parse", "HEAD", cwd=source).strip()


@pytest.mark.slow
def test_it_holds_every_source_file_and_nothing_at_the_top_but_timetrial(installed):
    _, packages, _ = installed
    folders = ("benchmarks", "common", "datasets", "runners", "scoring", "submissions", "workloads")

    def files(root):
        found = (path for folder in folders for path in (root / folder).rglob("*.*"))
        return {path.relative_to(root) for path in found if path.suffix != ".pyc"}

    assert files(packages / "timetrial") == files(ROOT)
    assert {path.name for path in packages.iterdir() if not path.suffix} == {"timetrial"}


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "other"), [("pytorch", "jax"), ("jax", "torch")])
def test_a_baseline_runs_by_name_without_the_other_framework(installed, lab, framework, other):
    environment, packages, commit = installed
    (lab.path / "sitecustomize.py").write_text(f"import sys; sys.modules[{other!r}] = None")
    command = (environment / "bin" / "timetrial", "run", *lab.flags(framework, max_global_steps=1))
    call(*command, cwd=lab.path, env={"PYTHONPATH": str(lab.path)})
    provenance = trials.result(lab.trial(framework))["provenance"]
    assert provenance["submission"]["path"].startswith(str(packages.resolve()))
    assert provenance["git"] == {"commit": commit, "dirty": False}


def test_help_imports_no_framework_and_there_is_no_algoperf_package(tmp_path):
    program = """
import contextlib, importlib.util, sys
from timetrial.runners import dispatch
for arguments in ([], *([command] for command in dispatch._COMMANDS)):
    with contextlib.suppress(SystemExit):
        dispatch.main([*arguments, "--help"])
assert not {"torch", "jax"} & sys.modules.keys()
assert importlib.util.find_spec("algoperf") is None
"""
    assert "--precision" in call(sys.executable, "-c", program, cwd=tmp_path)


@pytest.mark.slow
def test_algoperfs_script_name_works_from_the_checkout(lab):
    flags = lab.flags("pytorch", submission_path="submissions/template/pytorch/submission.py")
    output = call(sys.executable, "runners/submission_runner.py", *flags, cwd=ROOT)
    assert f"Files: {lab.trial('pytorch')}" in output
