"""`--workload=laptop` and `--workload=algoperf`."""

import os
import re

import cluster_kit
import family_samples as samples
import pytest
import trials

from timetrial.runners import dispatch
from timetrial.workloads import families


def test_each_of_algoperfs_nine_has_a_twin():
    official, twins = (families.groups()[name] for name in ("algoperf", "laptop"))
    kin = [[families.built_in()[name].family for name in group] for group in (official, twins)]
    assert len(set(kin[0])) == 9 and kin[0] == kin[1]


def test_with_no_data_each_workload_says_what_it_needs(lab, capsys):
    assert lab.run("pytorch", workload="algoperf") == 2
    printed = capsys.readouterr().err
    assert re.findall(r"skips (\w+):", printed) == families.groups()["algoperf"]
    assert "error: none of the workloads has its data" in printed


def test_only_run_and_prepare_take_a_group(capsys):
    assert dispatch.main(["calibrate", "--workload=laptop"]) == 2
    assert "mnist_resnet" in capsys.readouterr().err.partition("Name one of: ")[2]


def test_prepare_converts_a_workloads_data(tmp_path, capsys):
    assert dispatch.main(["prepare", f"--workload={samples.workload(tmp_path, 'dlrm')}"]) == 0
    assert "tiny: train 64, validation 16." in capsys.readouterr().out
    assert dispatch.main(["prepare", "--workload=wmt", "--tokenizer=gpt2"]) == 2


@pytest.mark.slow
def test_the_others_go_on_and_a_resume_finishes_the_rest(lab, monkeypatch, capfd):
    members = [
        lab.workload("first"),
        "wmt",
        samples.workload(lab.path, "dlrm"),
        lab.workload("last"),
    ]
    monkeypatch.setitem(families.groups(), "laptop", [*map(str, members)])
    train = lab.path / "own/train.csv"
    rows = train.read_text()
    train.write_text(rows + "a broken row\n")

    def statuses():
        status = lab.run("pytorch", workload="laptop", resume_last_run=True)
        printed = capfd.readouterr().out
        return status, printed, re.findall(r"^\w+ +(?:ppl|bleu|loss) +(no data|\w+)", printed, re.M)

    assert statuses()[::2] == (1, ["stopped", "no data", "failed", "stopped"])
    train.write_text(rows)
    status, printed, found = statuses()
    assert (status, found) == (1, ["stopped", "no data", "stopped", "stopped"])
    assert "2 of 3 trials are finished" in printed


@pytest.mark.slow
def test_on_several_ranks_too_a_failure_costs_only_its_workload(lab):
    plugin = lab.path / "picky.py"
    plugin.write_text(
        (trials.ROOT / "submissions/template/pytorch/submission.py").read_text()
        + """
import os

def data_selection(workload, input_queue, *unused):
    assert workload.task.name != "first" or os.environ["RANK"] == "0"
    return next(input_queue)
"""
    )
    members = [str(lab.workload(name)) for name in ("first", "last")]
    startup = f"from timetrial.workloads import families; families.groups()['laptop'] = {members}"
    (lab.path / "sitecustomize.py").write_text(startup)
    flags = lab.flags("pytorch", workload="laptop", submission_path=plugin)
    path = os.pathsep.join(filter(None, (str(lab.path), os.environ.get("PYTHONPATH"))))
    (finished,) = cluster_kit.torchrun(flags, env={"PYTHONPATH": path})
    assert finished.returncode == 1
    assert trials.result(lab.trial("pytorch", workload="last"))["status"] == "stopped"
    assert re.search(r"^first +ppl +failed", finished.stdout, re.M), finished.stdout
