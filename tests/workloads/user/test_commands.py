"""Every command takes a .py workload."""

import io
import json
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import own_workloads
import pytest
import resume_kit
import torch
import trials
from optional_tools import peer_timetrial
from own_workloads import DIGITS
from trials import FRAMEWORKS, SLOW_IN_JAX

from timetrial.benchmarks import result_files
from timetrial.common.storage import Folder
from timetrial.runners import dispatch
from timetrial.workloads import registry


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_digits_example_reaches_its_target(lab, capsys, framework, mode):
    flags = {"workload": DIGITS, "precision": mode, "batch_size": None, "max_global_steps": 300}
    assert lab.run(framework, **flags) == 0
    trial = lab.trial(framework, workload="digits")
    result, accuracies = (
        trials.result(trial),
        [float(r["validation/accuracy"]) for r in trials.rows(trial)],
    )
    assert result["status"] == "reached" and max(accuracies[:-1]) < 0.98 <= accuracies[-1]
    assert result["tokens_to_target"] == 64 * result["steps"]
    assert "in 100% of the multiplications" in capsys.readouterr().out
    assert (trial / "source_0" / "workload" / "digits.py").read_bytes() == DIGITS.read_bytes()


@pytest.mark.slow
@pytest.mark.peer
def test_the_hugging_face_example_trains_and_resumes(lab):
    flags = {"workload": DIGITS.with_name("hugging_face.py"), "precision": "bf16"}
    flags |= {"submission_path": "muon", "max_global_steps": 50, "batch_size": None}
    trial, endings = lab.trial("pytorch", workload="hugging_face"), []
    for resumes in (False, True):
        done = peer_timetrial("run", *lab.flags("pytorch", resume_last_run=resumes, **flags))
        assert done.returncode == 0, done.stderr
        assert trials.result(trial)["provenance"]["precision"]["share_in_mode"] == 1
        endings.append(resume_kit.ending(trial))
        resume_kit.rewind(trial, 25)
    assert "Resuming at step 25" in done.stdout and endings[0] == endings[1]
    assert trials.losses(trial)[50] < trials.losses(trial)[1] - 2


FASTER = {"hparams": "learning_rate=0.05", "tuning_ruleset": None}
REGRESSION = """
def split(rows, seed):
    x, _ = arrays(rows, seed)
    return task.Arrays(inputs=x, targets=x[:, :3] / 100 + 0.5, weights=np.arange(rows) % 3)

def data():
    return {"train": split(96, 0), "validation": split(21, 1), "test": split(5, 2)}

def metrics(outputs, targets, weights):
    errors = np.square(outputs - targets).mean(1)
    return {"negated": -np.average(errors, weights=weights), "first": targets[0, 0]}
"""


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_a_metric_of_a_whole_split_may_be_negative_and_is_scored(lab, framework):
    settings = {
        "loss": "'squared_error'",
        "metric": "task.Metric('negated', True)",
        "target": -0.1,
    }
    path = own_workloads.write(lab.path, framework, REGRESSION, **settings)
    assert lab.run(framework, workload=path, max_global_steps=100, **FASTER) == 0
    *misses, last = rows = trials.rows(lab.trial(framework))
    assert (
        max(float(r["validation/negated"]) for r in misses)
        < -0.1
        <= float(last["validation/negated"])
    )
    for split in ("train", "validation", "test"):
        assert float(last[f"{split}/negated"]) == pytest.approx(-float(last[f"{split}/loss"]))
    assert float(last["validation/first"]) == pytest.approx(
        np.random.default_rng(1).normal() / 100 + 0.5
    )
    assert (last["test/num_examples"], "validation/ppl" in rows[0]) == ("5", False)

    report = lab.path / "report"
    assert (
        dispatch.main(["score", f"--submission_directory={lab.path}/run", f"--output_dir={report}"])
        == 0
    )
    assert last["score"][:5] in (report / "time_to_targets.csv").read_text()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_binary_targets_get_an_accuracy(tmp_path, framework):
    extra = (
        "def arrays(rows, seed): return np.ones((rows, 6)), np.eye(rows, 3) - np.eye(rows, 3, 2)"
    )
    path = own_workloads.write(tmp_path, framework, extra, loss="'binary_cross_entropy'")
    workload = own_workloads.build(path, framework)
    batch = workload.to_device(workload.sample(2))
    logits = workload.to_device({"x": np.array([[2.0, 1, 9], [-1, -2, -3]])})["x"]
    scores = {
        k: workload.to_host(v)
        for k, v in workload.model.eval_outputs(workload.model.loss, logits, batch).items()
    }
    # The targets are 1, 0, missing, and 0, 1, 0.
    expected = np.log1p(np.exp([-2, 1, -1, 2, -3])).mean()
    assert workload.task.compute_metrics(None, scores) == pytest.approx(
        {"loss": expected, "accuracy": 3 / 5}
    )


def test_a_resume_notices_an_edit_and_lets_the_file_move(lab, capsys):
    (lab.path / "sizes.py").write_text("WIDTH = 8\n")
    path = own_workloads.write(lab.path, "pytorch", "def unused():\n    import sizes\n")
    assert lab.run("pytorch", workload=path, max_global_steps=5) == 0

    moved = lab.path / "elsewhere"
    moved.mkdir()
    (moved / "tiny.py").write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    shutil.copy(lab.path / "sizes.py", moved)
    assert lab.run("pytorch", workload=moved / "tiny.py", resume_last_run=True) == 0
    assert "Resuming at step 5" in capsys.readouterr().out

    (lab.path / "sizes.py").write_text("WIDTH = 9\n")
    assert lab.run("pytorch", workload=path, resume_last_run=True, max_global_steps=15) == 2
    assert "file has been edited" in capsys.readouterr().err


def test_a_resume_notices_a_key_that_only_the_record_has(lab, capsys):
    assert lab.run("pytorch", max_global_steps=1) == 0
    record = lab.trial("pytorch") / "meta_data_0.json"
    record.write_text(record.read_text().replace('"mlp_width"', '"hidden_width"'))
    assert lab.run("pytorch", resume_last_run=True) == 2
    assert "model.hidden_width" in capsys.readouterr().err


def test_a_checkpoint_holds_the_whole_state_dict(lab):
    path = own_workloads.write(lab.path, "pytorch")
    assert lab.run("pytorch", workload=path) == 0
    files = resume_kit.checkpoints(lab.trial("pytorch"))[0].read(0)
    saved = [torch.load(io.BytesIO(files[name])) for name in ("weights.pt", "buffers.pt")]
    model = registry.get_workload(str(path), "pytorch").init_model_fn([0, 0])[0]
    model.load_state_dict(saved[0] | saved[1])
    assert model[1].num_batches_tracked == 10


def test_a_toml_file_sets_the_models_arguments(tmp_path):
    own_workloads.write(tmp_path, "pytorch", target=0.9)
    (tmp_path / "wide.toml").write_text('base = "tiny.py"\neval_period_sec = 2\nmodel.width = 32')
    workload = registry.get_workload(str(tmp_path / "wide.toml"), "pytorch")
    assert workload.param_shapes["0.weight"].shape_tuple == (32, 6)
    assert (workload.validation_target_value, workload.task.eval_every_steps) == (None, None)
    (tmp_path / "easy.toml").write_text('base = "tiny.py"\ntarget = 0.25')
    assert registry.find_task(str(tmp_path / "easy.toml")).target == 0.25


@pytest.mark.slow
def test_calibrate_sets_a_rising_target_from_the_worst_seed(lab):
    path = own_workloads.write(lab.path, "pytorch", step_hint=200)
    flags = [f"--workload={path}", f"--experiment_dir={lab.path}", "--num_seeds=2"]
    assert dispatch.main(["calibrate", *flags]) == 0
    file = lab.path / "tiny_calibrated.toml"
    written = tomllib.loads(file.read_text())
    worst = min(written["calibration"]["accuracy_at_target_step"])
    assert written["base"] == "tiny.py" and worst - 0.001 < written["target"] <= worst
    assert registry.find_task(str(file)).target == written["target"]

    path.write_text(path.read_text() + "DROPOUT = 0.5")
    assert lab.run("pytorch", workload=file, max_global_steps=1) == 0
    marks = trials.result(lab.trial("pytorch"))["non_standard"]
    assert "tiny.py has changed since tiny was calibrated" in marks


@pytest.mark.slow
def test_bench_measures_examples_a_second(lab, capsys):
    flags = [f"--workload={DIGITS}", f"--output_dir={lab.path}", "--precision=bf16"]
    assert dispatch.main(["bench", *flags, "--repeats=1", "--steps=3"]) == 0
    assert "examples/s" in capsys.readouterr().out
    found = result_files.read_all(Folder.at(lab.path)).values()
    assert sorted(r["dimensions"]["framework"] for r in found) == ["jax", "pytorch"]
    # Three products in each layer, but the first has no gradient for the images.
    flops = 2 * (2 * 64 * 9 * 16 + 3 * 16 * 9 * 16 * 32 + 3 * 512 * 10)
    for record in found:
        assert record["metrics"]["tokens_per_sec"] == pytest.approx(
            64 / record["metrics"]["step_sec"]
        )
        assert record["provenance"]["precision"]["flops_per_example"] == flops


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_plan_sizes_a_pytorch_model_in_its_mode(lab, compiles):
    def temporaries(mode):
        folder = lab.path / mode
        flags = [f"--workload={DIGITS}", "--framework=pytorch", "--topology=a100-40gb:4"]
        flags += [f"--precision={mode}", "--batch_size=65536", f"--torch_compile={compiles}"]
        assert dispatch.main(["plan", *flags, f"--output_dir={folder}"]) == 0
        (record,) = result_files.read_all(Folder.at(folder)).values()
        assert record["metrics"]["parameters"] == 10_026
        return record["metrics"]["train_temporary_bytes"]

    first_layer = 65536 // 4 * 16 * 64 * 4
    assert first_layer < temporaries("bf16") < 0.8 * temporaries("fp32") < 8 * first_layer


@pytest.mark.slow
def test_planning_imports_no_framework(lab):
    path = own_workloads.write(lab.path, "pytorch")
    program = f"""
import json, sys
from timetrial.workloads import registry
name = registry.find_task({str(path)!r}).name
print(json.dumps([name, "torch" in sys.modules]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert json.loads(done.stdout) == ["tiny", False]


def test_infer_refuses_what_is_no_language_model(lab, capsys):
    assert lab.run("pytorch", workload=own_workloads.write(lab.path, "pytorch")) == 0
    assert dispatch.main(["infer", str(lab.trial("pytorch")), f"--output_dir={lab.path}"]) == 2
    assert "serves language models" in capsys.readouterr().err
