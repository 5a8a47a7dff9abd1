"""`timetrial plan` for PyTorch's --sharding=fsdp."""

import json

import pytest
from trials import ROOT

from timetrial.runners import dispatch

pytestmark = pytest.mark.slow


def plan(folder, *flags):
    usual = ["--framework=pytorch", "--sharding=fsdp", "--precision=bf16", "--notorch_compile"]
    assert dispatch.main(["plan", f"--output_dir={folder}/records", *usual, *flags]) == 0
    (file,) = (folder / "records").iterdir()
    return json.loads(file.read_text())


def test_the_3b_example_fits_eight_40_gb_gpus(tmp_path):
    workload = ROOT / "examples" / "workloads" / "fsdp_3b.toml"
    record = plan(tmp_path, f"--workload={workload}", "--topology=a100-40gb:8", "--remat")
    weights, memory = 4 * record["metrics"]["parameters"], record["train"]["memory"]
    assert record["metrics"]["fits"] == 1
    assert memory["arguments"] == pytest.approx(4 * weights / 8, rel=1e-3)
    # Each block's input is kept, and its gathered weights are not.
    assert 19 * 8 * 1024 * 3072 * 4 < memory["temporaries"] < weights
    assert record["resume"]["restoring_bytes"] > 2 * weights


def test_a_model_that_no_gpu_can_start_doesnt_fit_though_its_step_does(lab, capsys):
    workload = lab.workload(model={"width": 2**14, "layers": 5})
    flags = ("--topology=a100-40gb:16", "--batch_size=16", "--submission_path=muon")
    record = plan(lab.path, f"--workload={workload}", *flags)
    assert record["train"]["fits"] and not record["metrics"]["fits"]
    assert "each GPU has the whole model" in capsys.readouterr().out
