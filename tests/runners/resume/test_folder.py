"""What a resume refuses, which checkpoints are kept, damage, and who owns the folder."""

import json
import os
import threading

import plugin_kit
import pytest
import resume_kit
import trials

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners import dispatch
from timetrial.runners.records import ownership


def contents(trial):
    return {file: file.read_bytes() for file in trial.rglob("*") if file.is_file()}


def test_a_resume_of_another_experiment_is_refused_by_name(lab, capsys):
    assert lab.run("pytorch", max_global_steps=5) == 0
    before = contents(lab.trial("pytorch"))
    lines = [json.dumps({"text": f"Line {n} of another text. " * 9}) for n in range(400)]
    (lab.path / "other.jsonl").write_text("\n".join(lines))
    other = [f"--source={lab.path}/other.jsonl", f"--data_dir={lab.path}/other"]
    assert dispatch.main(["prepare", *other, "--tokenizer=bytes"]) == 0

    wider = lab.workload(model={"width": 32}).rename(lab.path / "wider.toml")

    for changes, named in [
        ({"precision": "bf16"}, "its precision was 'fp32' and is now 'bf16'"),
        ({"batch_size": 4}, "its batch size was 8 and is now 4"),
        ({"workload": wider}, "its workload (model.width) was 16 and is now 32"),
        ({"data_dir": lab.path / "other"}, "its data was"),
        ({"rng_seed": 1}, "its seed (rng_seed) was 0 and is now 1"),
        ({"eval_every_steps": 2}, "its rules (eval_every_steps) was 5 and is now 2"),
    ]:
        capsys.readouterr()
        assert lab.run("pytorch", resume_last_run=True, **changes) == 2
        assert named in capsys.readouterr().err
    assert contents(lab.trial("pytorch")) == before


def test_checkpoints_without_the_record_of_their_start_are_not_trusted(lab, capsys):
    assert lab.run("pytorch", max_global_steps=5) == 0
    (lab.trial("pytorch") / "meta_data_0.json").unlink()
    assert lab.run("pytorch", resume_last_run=True, precision="bf16") == 2
    assert "no readable meta_data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*weights.pt", lambda file: file.write_bytes(file.read_bytes()[:-9] + b"9 flipped")),
        ("*state.json", lambda file: file.unlink()),
        ("commit_*", lambda file: file.write_bytes(file.read_bytes()[:50])),
    ],
    ids=["changed", "missing", "marker"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(lab, capsys, pattern, damage):
    trial = lab.trial("pytorch")
    assert lab.run("pytorch") == 0
    unbroken = resume_kit.ending(trial)
    resume_kit.rewind(trial, 10)
    damage(next((trial / "checkpoint_10").glob(pattern)))
    assert lab.run("pytorch", resume_last_run=True) == 0
    said = capsys.readouterr()
    assert "checkpoint_10 is damaged" in said.err
    assert "Resuming at step 5" in said.out
    assert resume_kit.ending(trial) == unbroken


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_is_touched(lab, capsys):
    trial = lab.trial("pytorch")
    assert lab.run("pytorch", max_global_steps=1) == 0
    (marker,) = trial.glob("checkpoint_1/commit_*")
    for text, named in [("{", "is damaged. Start again"), ('{"format_version": 2}', "a newer")]:
        marker.write_text(text)
        before = contents(trial)
        assert lab.run("pytorch", resume_last_run=True) == 2
        assert named in capsys.readouterr().err
        assert contents(trial) == before


def test_the_flags_choose_which_checkpoints_are_kept(lab, capsys):
    trial = lab.trial("pytorch")
    assert lab.run("pytorch") == 0
    assert resume_kit.steps(trial) == [1, 5, 10]
    unbroken = resume_kit.ending(trial)

    newest = {"save_intermediate_checkpoints": False}
    assert lab.run("pytorch", overwrite=True, max_global_steps=5, **newest) == 0
    assert lab.run("pytorch", resume_last_run=True, **newest) == 0
    assert [folder.name for folder in trial.glob("checkpoint_*")] == ["checkpoint_10"]
    assert resume_kit.ending(trial) == unbroken

    assert lab.run("pytorch", overwrite=True, max_global_steps=5, save_checkpoints=False) == 0
    assert not list(trial.glob("checkpoint_*"))
    assert lab.run("pytorch", resume_last_run=True) == 2
    assert "has no checkpoint to go on from" in capsys.readouterr().err


def test_a_trial_that_failed_to_start_is_recorded_and_retried(lab, monkeypatch):
    fragile = """
        import os
        plain_init = init_optimizer_state
        def init_optimizer_state(workload, *arguments):
            workload.metrics_logger.append_scalar_metrics({"start": 1 / int(os.environ["N"])}, 0)
            return plain_init(workload, *arguments)
    """
    flags = {"submission_path": plugin_kit.write(lab.path, "pytorch", fragile)}
    trial = lab.trial("pytorch")
    monkeypatch.setenv("N", "0")
    with pytest.raises(ZeroDivisionError):
        lab.run("pytorch", **flags)
    assert trials.result(trial)["status"] == "failed"
    monkeypatch.setenv("N", "1")
    assert lab.run("pytorch", resume_last_run=True, max_global_steps=5, **flags) == 0
    assert lab.run("pytorch", resume_last_run=True, **flags) == 0
    assert [row["start"] for row in trials.rows(trial, "measurements.csv")].count("1.0") == 1


def test_training_goes_on_while_a_checkpoint_is_written(lab, monkeypatch):
    """The write of step 1's checkpoint lasts until step 4 has begun."""
    later_step, write = threading.Event(), Folder.write_bytes

    def slow_write(folder, name, content):
        assert folder.name != "checkpoint_1" or later_step.wait(timeout=120)
        write(folder, name, content)

    monkeypatch.setattr(Folder, "write_bytes", slow_write)
    sets = "def on_step(workload, global_step):\n    global_step == 3 and seen[0].set()"
    plugin = plugin_kit.write(lab.path, "pytorch", sets)
    plugin_kit.seen.append(later_step)
    assert lab.run("pytorch", submission_path=plugin) == 0
    assert resume_kit.steps(lab.trial("pytorch")) == [1, 5, 10]


def test_a_full_disk_is_a_clear_error_that_keeps_the_last_checkpoint(lab, monkeypatch, capsys):
    trial, flags = lab.trial("pytorch"), {"save_intermediate_checkpoints": False}
    write = Folder.write_bytes

    def write_to_full_disk(folder, name, content):
        if folder.name == "checkpoint_10" and "arrays" in name:
            raise OSError(28, os.strerror(28))
        write(folder, name, content)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write_bytes", write_to_full_disk)
        assert lab.run("pytorch", **flags) == 1
    assert capsys.readouterr().err == (
        f"error: can't write {trial}/checkpoint_10: No space left on device. "
        "The last checkpoint is intact.\n"
    )
    assert trials.result(trial)["status"] == "failed"
    assert resume_kit.steps(trial) == [5]
    assert not list(trial.glob("checkpoint_10/*"))
    assert lab.run("pytorch", resume_last_run=True, **flags) == 0
    assert "Resuming at step 5" in capsys.readouterr().out


@pytest.mark.parametrize("how", ["resume_last_run", "overwrite"])
def test_a_live_run_stops_writing_once_another_takes_its_trial(lab, capsys, how):
    """The second run takes place inside a step of the first."""
    trial, left = lab.trial("pytorch"), {}
    calls = "def on_step(workload, global_step):\n    global_step == 7 and seen and seen.pop()()"
    flags = {"submission_path": plugin_kit.write(lab.path, "pytorch", calls)}

    def second_run():
        while resume_kit.steps(trial) != [1, 5]:
            threading.Event().wait(0.01)
        assert lab.run("pytorch", **flags) == 2
        assert lab.run("pytorch", max_global_steps=8, **flags, **{how: True}) == 0
        left.update(contents(trial))

    plugin_kit.seen.append(second_run)
    assert lab.run("pytorch", **flags) == 1
    assert "another run has taken over" in capsys.readouterr().err
    assert contents(trial) == left
    assert list(trials.losses(trial)) == [1, 5, 8]


def test_of_two_runs_that_start_together_one_is_refused(tmp_path):
    first = ownership.claim(Folder.at(tmp_path), 0)
    with pytest.raises(UsageError, match="another run has just started"):
        ownership.claim(Folder.at(tmp_path), 0)
    first.check()


def test_a_host_that_does_not_share_the_folder_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "CACHE_SEC", 0)
    claim = ownership.claim(Folder.at(tmp_path / "here"), 0)
    claim.wait_until_visible()
    with pytest.raises(UsageError, match="--experiment_dir that all hosts share"):
        ownership.Claim(Folder.at(tmp_path / "there"), 0, claim.token).wait_until_visible()
