"""Ways to cut a trial short, and to tell whether it then ends as an unbroken one does."""

import csv
import shutil

import trials

from timetrial.common.storage import Folder
from timetrial.runners.checkpoints import store

#: For `plugin_kit.write`. With FAULT="<what> <where> <rank>" set, the process that has this rank
#: sends itself the signal <what> in step <where>, or half-way through writing a file whose path
#: matches <where>. The plug-in's text, and so its hash, is the same with and without.
FAULTS = """
import os, re, signal, sys, time
from timetrial.common.storage import Folder

WHAT, WHERE, VICTIM = os.environ.get("FAULT", "none none none").split()
IS_VICTIM = VICTIM == os.environ.get("RANK", "0")

def strike():
    if WHAT == "raise":
        raise RuntimeError("this rank gives up")
    to_launcher = WHAT.startswith("launcher-")
    os.kill(os.getppid() if to_launcher else os.getpid(), getattr(signal, WHAT.split("-")[-1]))
    if to_launcher:  # Until it comes back, or the run might be over first.
        while not signal.getsignal(signal.SIGTERM).signal:
            time.sleep(0.01)

def on_step(workload, global_step):
    if workload.metrics_logger is not None:
        workload.metrics_logger.append_scalar_metrics({"own": global_step}, global_step)
    if IS_VICTIM and WHERE == str(global_step):
        strike()

def write_half(folder, name, content, whole=Folder.write_bytes):
    if not re.search(WHERE, folder.file(name)):
        return whole(folder, name, content)
    with folder.writing(name) as file:
        file.write(content[: len(content) // 2])
        file.flush()
        strike()

if IS_VICTIM and not WHERE.isdigit():
    Folder.write_bytes = write_half
"""


def checkpoints(trial):
    return store.committed(Folder.at(trial))


def steps(trial):
    return sorted(checkpoint.step for checkpoint in checkpoints(trial))


def ending(trial):
    """The newest weights' bytes on each rank, and every eval but for its times."""
    newest = checkpoints(trial)[0]
    weights = [newest.read(rank, only="weights") for rank in range(len(newest.ranks()))]
    digests = [{name: hash(content) for name, content in files.items()} for files in weights]
    keys = ("global_step", "tokens", "train/loss", "validation/loss")
    return newest.step, digests, [[row[key] for key in keys] for row in rows(trial)]


def rows(trial, name="eval_measurements.csv"):
    """Also from a URL."""
    return list(csv.DictReader(Folder.at(trial).read_bytes(name).decode().splitlines()))


def rewind(trial, step):
    """Leaves what a kill would have, had no later checkpoint than that of `step` been written."""
    for folder in trial.glob("checkpoint_*"):
        if int(folder.name.partition("_")[2]) > step:
            shutil.rmtree(folder)
    (trial / "result.json").unlink(missing_ok=True)


def assert_resumes_exactly(lab, framework, from_steps=(1, 5), **flags):
    """Runs unbroken, then again from each of the steps. The second resume follows the first."""
    trial = lab.trial(framework)
    assert lab.run(framework, **flags) == 0
    unbroken = ending(trial)
    assert len({row[-1] for row in unbroken[2]}) > 1, "the plug-in doesn't train"
    for count, step in enumerate(from_steps, 1):
        rewind(trial, step)
        assert lab.run(framework, resume_last_run=True, **flags) == 0
        assert ending(trial) == unbroken
        made_by = {int(row["global_step"]): int(row["preemption_count"]) for row in rows(trial)}
        assert all((attempt == count) == (at > step) for at, attempt in made_by.items())
        assert trials.result(trial)["status"] == "stopped"
