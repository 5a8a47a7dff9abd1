"""However a trial ends, it leaves a record that counts, and an ordinary mishap no traceback."""

import os
import signal
import subprocess
import time

import plugin_kit
import psutil
import pytest
import trials

from timetrial.runners import dispatch
from timetrial.runners.trials import setup


def score(lab, capsys):
    capsys.readouterr()
    flags = [f"--submission_directory={lab.path}", f"--output_dir={lab.path}/report"]
    assert dispatch.main(["score", *flags]) == 0
    return capsys.readouterr().out


def start(lab, plugin="", **flags):
    flags["submission_path"] = plugin_kit.write(lab.path, "pytorch", plugin)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = trials.command("run", *lab.flags("pytorch", **flags))
    return subprocess.Popen(command, cwd=lab.path, start_new_session=True, **pipes)


@pytest.mark.parametrize(
    "source",
    [
        "sys.exit()",
        "def get_batch_size(name): sys.exit(0)",
        "def init_optimizer_state(*unused): sys.exit('bye')",
        "def on_step(workload, global_step): global_step == 7 and sys.exit(0)",
    ],
)
def test_sys_exit_is_a_failure_that_the_score_counts(lab, capsys, source):
    plugin = plugin_kit.write(lab.path, "pytorch", f"import sys\n{source}")
    assert (
        lab.run("pytorch", submission_path=plugin, batch_size=None, workload=lab.workload(target=2))
        == 1
    )
    assert f") in {plugin}, line " in capsys.readouterr().err
    assert "0 of 1   miss (incomplete" in score(lab, capsys)


def test_a_trial_that_died_as_it_started_joins_the_others_column_and_can_run_again(lab, capsys):
    flags = {"workload": lab.workload(target=2), "max_global_steps": 1}
    assert lab.run("pytorch", experiment_name="good", **flags) == 0
    with pytest.raises(ZeroDivisionError):
        lab.run("pytorch", submission_path=plugin_kit.write(lab.path, "pytorch", "1 / 0"), **flags)
    score(lab, capsys)
    times = (lab.path / "report/time_to_targets.csv").read_text()
    assert times.split() == ["submission,tiny", "good,inf", "run,inf"]
    assert lab.run("pytorch", **flags) == 0
    assert not (lab.trial("pytorch") / "started.json").exists()


@pytest.mark.slow
def test_a_study_that_is_killed_before_its_first_file_stays_in_the_score(lab, capsys):
    killed_second = """
        import os, pathlib
        count = len(list(pathlib.Path().glob("load_*")))
        pathlib.Path(f"load_{count}").touch()
        count == 1 and os.kill(os.getpid(), 9)
    """
    process = start(lab, killed_second, num_studies=3, workload=lab.workload(target=200))
    assert "1 of 3 trials failed" in process.communicate()[0]
    assert "2 of 3" in (table := score(lab, capsys)) and "(incomplete, non-standard)" in table


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "hang", "status", "exit_status"),
    [
        (1, "time.sleep(1e6)", "out_of_time", 1),
        (600, "os.kill(os.getpid(), 15); time.sleep(1e6)", "interrupted", 143),
        # In a library, where Python's signal handlers never get to run.
        (
            600,
            "threading.Timer(1, os.kill, (os.getpid(), 15)).start(); stick()",
            "interrupted",
            143,
        ),
    ],
)
def test_a_step_that_hangs_ends_the_trial_and_shows_where(lab, budget, hang, status, exit_status):
    source = f"""
        import ctypes, os, threading, time
        def stick():
            mutex, lock = ctypes.create_string_buffer(64), ctypes.CDLL(None).pthread_mutex_lock
            lock(mutex), lock(mutex)
        def on_step(workload, global_step):
            if global_step == 3:
                {hang}
    """
    process = start(lab, source, grace_sec=2, workload=lab.workload(budget_sec=budget))
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == exit_status, printed
    assert "in on_step" in printed and "error: step 4 was still running 2 s past" in printed
    result = trials.result(lab.trial("pytorch"))
    assert (result["status"], result["steps"]) == (status, 3)


@pytest.mark.slow
def test_so_does_one_that_holds_the_interpreters_lock(lab):
    source = "import ctypes\ndef on_step(w, n): n == 3 and ctypes.PyDLL(None).sleep(10**6)"
    process = start(lab, source, grace_sec=1, workload=lab.workload(budget_sec=1))
    assert "in on_step" in process.communicate(timeout=300)[0]
    assert process.returncode == 1


@pytest.mark.slow
def test_ctrl_c_while_a_sweeps_next_process_starts(lab):
    process = start(lab, num_studies=2)

    def has_child():
        children = psutil.Process(process.pid).children()
        return any("spawn_main" in " ".join(child.cmdline()) for child in children)

    while not has_child():
        time.sleep(0.005)
    time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    printed = process.communicate(timeout=300)[0]
    assert (process.returncode, "Traceback" in printed, "failed" in printed) == (130, False, False)


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"]])
def test_help_with_no_reader(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    ran = subprocess.run(trials.command(*arguments), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (141, b"")


def test_a_model_too_large_for_memory_is_refused_before_it_is_built(lab, capsys, monkeypatch):
    huge = lab.workload(model={"width": 2**26})
    assert lab.run("pytorch", workload=huge) == 2
    assert "too large for this machine's memory" in capsys.readouterr().err
    assert not (lab.path / "run").exists()

    monkeypatch.setattr(setup, "_BYTES_PER_PARAMETER", 0)
    assert lab.run("pytorch", workload=huge) == 1
    assert "error: out of memory" in capsys.readouterr().err


def test_too_many_trials_are_refused(lab, capsys):
    flags = {"tuning_ruleset": "external", "tuning_search_space": "adamw"}
    assert lab.run("pytorch", num_tuning_trials=10**12, **flags) == 2
    assert "over the limit of 100,000" in capsys.readouterr().err


@pytest.mark.parametrize(
    "kept", [lambda text: text[:-3], lambda text: text[: text.index("\n1.0") + 1]]
)
def test_a_log_segment_that_is_cut_short_gets_a_warning(lab, capsys, kept):
    logs = "def on_step(w, n): w.metrics_logger.append_scalar_metrics({'n': n - 1.0}, n)"
    flags = {
        "submission_path": plugin_kit.write(lab.path, "pytorch", logs),
        "resume_last_run": True,
        "diagnostics": False,  # Their pauses would start further segments.
    }
    assert lab.run("pytorch", max_global_steps=5, **flags) == 0
    (segment,) = lab.trial("pytorch").glob("log/*.000002.csv")
    segment.write_text(kept(segment.read_text()))
    assert lab.run("pytorch", **flags) == 0
    assert capsys.readouterr().err.count(f"{segment} is cut short") == 1
    assert all(row["global_step"] for row in trials.rows(lab.trial("pytorch"), "measurements.csv"))
