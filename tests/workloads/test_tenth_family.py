"""A new family is one folder. Here it is added to a copy of the package, and nothing is edited."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import trials
from trials import ROOT

from timetrial.workloads import families, registry


@pytest.fixture(scope="module")
def with_spirals(tmp_path_factory):
    """The variables under which Python imports that copy."""
    home = tmp_path_factory.mktemp("tenth")
    shutil.copytree(ROOT / "src/timetrial", home / "timetrial")
    shutil.copytree(
        ROOT / "tests/workloads/tenth_family", home / "timetrial/workloads/families/spirals"
    )
    return {"PYTHONPATH": str(home)}


def python(variables, *arguments):
    ran = subprocess.run(
        [sys.executable, "-P", *arguments],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def test_it_is_found_and_joins_no_group(with_spirals):
    program = (
        "from timetrial.workloads import families as f; print(sorted(f.built_in()), f.groups())"
    )
    names = sorted([*registry.workload_names(), "spirals"])
    assert python(with_spirals, "-c", program).strip() == f"{names} {families.groups()}"


@pytest.mark.slow
def test_it_trains_by_its_name_as_a_standard_workload(with_spirals, tmp_path):
    flags = (
        "--workload=spirals",
        "--submission_path=muon",
        "--rng_seed=0",
        "--max_global_steps=1000",
    )
    ran = trials.timetrial("run", *flags, f"--experiment_dir={tmp_path}", env=with_spirals)
    assert ran.returncode == 0, ran.stderr
    result = trials.result(*tmp_path.glob("*/spirals_pytorch/trial_1"))
    assert (result["status"], result["non_standard"]) == ("reached", [])


@pytest.mark.slow
def test_the_contract_suite_runs_on_it(with_spirals):
    chosen = ("tests/workloads/test_contract.py", "-k", "spirals and not two_ranks")
    assert "7 passed" in python(
        with_spirals, "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen
    )


def test_no_other_source_has_a_familys_parameter_names():
    twins = [families.built_in()[name].config.param_spec() for name in families.groups()["laptop"]]
    parts = {part for spec in twins for name in spec.tensors for part in name.split(".")}
    own = {re.sub(r"_?\d+$", "", part) for part in parts if "_" in part} | {"lm_head"}
    # Users' models have these too.
    own -= {"in_proj", "out_proj", "q_proj", "kv_proj", "layer_norm", "self_attention"}
    pattern = re.compile(rf"\b({'|'.join(name for name in own if '_' in name)})")
    sources = [
        file for folder in (ROOT / "src/timetrial").iterdir() for file in folder.rglob("*.py")
    ]
    outside = [file for file in sources if "families" not in file.parts]
    assert len(outside) > 200
    assert {
        file.name: found for file in outside if (found := pattern.findall(file.read_text()))
    } == {}
