"""`--executor=slurm` against a real Slurm, which `.ci/slurm-server` starts."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import optional_tools
import plugin_kit
import pytest
import resume_kit
import trials

import timetrial
from timetrial.runners import dispatch

pytestmark = pytest.mark.slow

#: While the file `hold` is beside it, a trial that has reached step 6 crawls, and says so.
HOLDS = """
import os, signal, time
from pathlib import Path
import helper

HERE = Path(__file__).parent
def on_step(workload, global_step):
    assert helper.VERSION == 1
    if global_step >= 6 and (HERE / "hold").exists():
        (HERE / f"held_{os.environ['SLURM_JOB_ID']}").touch()
        while (HERE / "hold").exists() and not signal.getsignal(signal.SIGTERM).signal:
            time.sleep(0.1)
"""
SWEEP = {"tuning_ruleset": "external", "grid": "learning_rate=[0.1,0.2]"}


@pytest.fixture(autouse=True)
def cluster():
    if not os.environ.get("TIMETRIAL_TEST_SLURM"):
        optional_tools.lacking("slurm", "needs `.ci/slurm-server`")


@pytest.fixture
def holding(lab):
    (lab.path / "helper.py").write_text("VERSION = 1")
    (lab.path / "hold").touch()
    plugin = plugin_kit.write(lab.path, "pytorch", HOLDS)
    yield {"submission_path": plugin, "eval_every_steps": 4}
    dispatch.main(["cancel", str(lab.path)])


def submit(lab, **flags):
    command = trials.command("run", *lab.flags("pytorch", executor="slurm", **flags))
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def until(condition, limit_sec=150):
    deadline = time.monotonic() + limit_sec
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def held_job(lab):
    return until(lambda: [*lab.path.glob("held_*")])[0].name.removeprefix("held_")


def states(folder, capsys):
    capsys.readouterr()
    assert dispatch.main(["status", str(folder)]) == 0
    return [line for line in capsys.readouterr().out.splitlines() if "trial_" in line]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def queued_count(lab):
    plans = lab.path.glob("**/.timetrial/timetrial-*.json")
    return sum(len(json.loads(plan.read_text())["trials"]) for plan in plans)


def test_arrays_give_the_local_losses_and_names_stay_text(lab, capsys, monkeypatch):
    monkeypatch.chdir(lab.path)
    top = lab.path / 'it\'s $(touch pwned) `touch pwned`; "x"'
    flags = SWEEP | {"experiment_dir": top, "num_studies": 2}
    own = {"slurm_max_jobs": 2, "slurm_setup": "export KEY=s3cret\ntouch set_up"}
    assert lab.run("pytorch", executor="slurm", **flags, **own) == 0
    assert re.findall(r"Queued (\d) as job", capsys.readouterr().out) == ["3", "1"]
    assert lab.run("pytorch", experiment_name="local", **flags) == 0
    for trial in (found := [*top.glob("run/*/*/trial_*")]):
        assert trials.losses(trial) == trials.losses(top / "local" / trial.relative_to(top / "run"))
        assert "other jobs could use the node" in str(trials.result(trial)["non_standard"])
        assert "s3cret" not in (trial / "flags_0.json").read_text()
    assert len(found) == 4
    assert ((lab.path / "set_up").exists(), [*lab.path.glob("**/pwned")]) == (True, [])
    scripts = "".join(file.read_text() for file in top.glob(".timetrial/*/*_submission.sh"))
    assert "--array=0-2%2" in scripts
    assert "--dependency=afterany:" in scripts
    assert all("finished" in line for line in states(top / "run", capsys))

    assert lab.run("pytorch", executor="slurm", **flags, **own) == 0
    assert queued_count(lab) == 4
    assert len(timetrial.load(top).trials) == 8


def test_a_killed_submitter_attaches_and_a_requeued_job_resumes_its_frozen_code(
    lab, holding, capsys
):
    flags = holding | SWEEP | {"slurm_max_jobs": 1, "rng_seed": None}
    first = submit(lab, **flags)
    job = held_job(lab)
    first.kill()
    first.communicate()
    running, queued = states(lab.path, capsys)
    assert re.search(r"running +4 +ppl \d.* up to \d", running)
    assert "queued" in queued

    assert lab.run("pytorch", executor="slurm", **flags | {"grid": "learning_rate=[0.5,1]"}) == 2
    assert lab.run("pytorch", executor="slurm", overwrite=True, **flags) == 2
    assert re.search("(?s)queued with other settings.*Drop --overwrite", capsys.readouterr().err)

    source = holding["submission_path"].read_text()
    (lab.path / "helper.py").unlink()
    holding["submission_path"].write_text(source.replace("momentum=0.9", "momentum=0.0"))
    second = submit(lab, **flags)
    slurm("scontrol", "requeue", job)
    until(lambda: 7 in resume_kit.steps(lab.trial("pytorch")))
    (lab.path / "hold").unlink()
    output = second.communicate(timeout=300)[0]
    assert second.returncode == 0, output
    assert queued_count(lab) == 2

    (lab.path / "helper.py").write_text("VERSION = 1")
    holding["submission_path"].write_text(source)
    result = trials.result(lab.trial("pytorch"))
    assert result["preemption_count"] == 1
    seed = result["provenance"]["seed"]["rng_seed"]
    assert lab.run("pytorch", experiment_name="local", rng_seed=seed, **holding | SWEEP) == 0
    for n in (1, 2):
        endings = [resume_kit.ending(lab.trial("pytorch", name, n)) for name in ("run", "local")]
        assert endings[0][0] == endings[1][0]


def test_two_ranks_save_at_the_time_limit_and_go_on(lab, holding):
    submitter = submit(lab, slurm_ranks=2, slurm_time=10, **holding)
    # Slurm warns of the limit a quarter of the time before it, at its next check.
    slurm("scontrol", "update", f"job={held_job(lab)}", "TimeLimit=2")
    until(lambda: 7 in resume_kit.steps(lab.trial("pytorch")))
    (lab.path / "hold").unlink()
    output = submitter.communicate(timeout=300)[0]
    assert submitter.returncode == 0, output
    result = trials.result(lab.trial("pytorch"))
    assert (result["steps"], result["preemption_count"], queued_count(lab)) == (10, 1, 1)
    assert result["provenance"]["devices"]["processes"] == 2


@pytest.mark.parametrize("framework", trials.FRAMEWORKS)
def test_two_nodes_train_as_one_process_does(lab, framework):
    assert lab.run(framework, executor="slurm", slurm_nodes=2) == 0
    assert lab.run(framework, experiment_name="local") == 0
    assert trials.result(lab.trial(framework))["provenance"]["devices"]["processes"] == 2
    expected = trials.losses(lab.trial(framework, "local"))
    assert trials.losses(lab.trial(framework)) == pytest.approx(expected, rel=1e-4)


def test_a_trial_that_fails_is_not_retried_and_its_log_is_named(lab, capsys):
    plugin = plugin_kit.write(lab.path, "pytorch", "def on_step(workload, n): 1 / (n - 3)")
    assert lab.run("pytorch", executor="slurm", submission_path=plugin) == 1
    log = re.search(r"FAILED: ZeroDivisionError.* Its log is (\S+)", capsys.readouterr().err)[1]
    assert Path(log).read_text().count("ZeroDivisionError") == 1
    (line,) = states(lab.path, capsys)
    assert re.search(f"failed .*ZeroDivisionError.*{re.escape(log)}", line)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"slurm_partition": "nowhere"}, "(?i)invalid partition"),
        ({"hparams": "learning_rat=0.1", "tuning_ruleset": "external"}, "learning_rate"),
        ({"slurm_ranks": 3}, "doesn't divide among 3"),
    ],
)
def test_a_mistake_is_found_before_anything_is_queued(lab, capsys, flags, message):
    assert lab.run("pytorch", executor="slurm", **flags) == 2
    assert re.search(message, capsys.readouterr().err)
    assert [path.name for path in lab.path.iterdir()] == ["tiny.toml"]


def test_cancel_ends_a_sweeps_jobs_and_its_submitter_and_no_others(lab, holding, capsys):
    other = slurm("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true").strip()
    submitter = submit(lab, slurm_max_jobs=1, **holding | SWEEP)
    held_job(lab)
    shutil.copytree(lab.path, copy := lab.path.with_name(f"{lab.path.name}_copy"), symlinks=True)
    assert dispatch.main(["cancel", str(copy)]) == 0
    assert dispatch.main(["cancel", str(lab.path / "run")]) == 0
    assert re.findall(r"Jobs cancelled: (\d)", capsys.readouterr().out) == ["0", "2"]
    assert "cancelled" in submitter.communicate(timeout=120)[0]
    assert submitter.returncode == 143
    until(lambda: all("stopped" in line for line in states(lab.path, capsys)))
    assert trials.result(lab.trial("pytorch"))["status"] == "interrupted"
    assert slurm("squeue", "--noheader", f"--jobs={other}", "--format=%T") == "PENDING\n"
    slurm("scancel", other)


def test_a_paper_takes_its_table_and_runs_its_rounds_in_an_image(lab, monkeypatch):
    """The stand-in for Apptainer notes its arguments, and runs the command that follows them."""
    program, image = lab.path / "bin" / "apptainer", lab.path / "my image.sif"
    program.parent.mkdir()
    program.write_text(
        f'#!/bin/bash\nprintf "%s\\n" "$@" >{lab.path}/arguments\n'
        'while [ "$1" != python ]; do shift; done; shift\n'
        f'PYTHONPATH={trials.ROOT}/src exec {trials.command()[0]} "$@"\n'
    )
    program.chmod(0o755)
    image.touch()
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    (lab.path / "paper.toml").write_text(
        f'workloads = ["{lab.workload().name}"]\nframework = "pytorch"\nseeds = 1\n'
        "set = { budget_steps = 8 }\ntuning = { trials = 2 }\n"
        "optimizers.adamw.tune = { learning_rate = [0.01, 0.03] }\n"
        '[slurm]\nimage = "my image.sif"\ntime = "0:20:00"\nsetup = ["true", "true"]\n'
    )
    places = {"experiment_dir": lab.path / "runs", "data_dir": lab.data_dir}
    found = timetrial.paper(lab.path / "paper.toml", executor="slurm", **places)
    assert (found["failed"], found["trials_left"], queued_count(lab)) == ([], 0, 3)
    assert found["results"]["median"].notna().all()
    arguments = (lab.path / "arguments").read_text().splitlines()
    assert str(image) in arguments
    assert f'--mount=type=bind,"src={lab.data_dir}","dst={lab.data_dir}"' in arguments
    assert all("--time=20" in f.read_text() for f in lab.path.glob("**/*_submission.sh"))


def test_calibrate_queues_its_seeds_as_a_limit_on_jobs_allows(lab, monkeypatch, capsys):
    limited = lab.path / "bin" / "sbatch"
    limited.parent.mkdir()
    limited.write_text(
        '#!/bin/bash\nif grep -qs -e --array -- "$1"; then\n'
        "  echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1\nfi\n"
        f'exec {shutil.which("sbatch")} "$@"\n'
    )
    limited.chmod(0o755)
    monkeypatch.setenv("PATH", f"{limited.parent}:{os.environ['PATH']}")
    flags = {"workload": lab.workload(step_hint=40), "data_dir": lab.data_dir, "num_seeds": 2}
    flags |= {"experiment_dir": lab.path, "framework": "pytorch", "executor": "slurm"}
    assert dispatch.main(["calibrate", *(f"--{k}={v}" for k, v in flags.items())]) == 0
    assert "target_rule" in (lab.path / "tiny_calibrated.toml").read_text()
    assert (capsys.readouterr().out.count("Queued 1 as job"), queued_count(lab)) == (2, 2)
