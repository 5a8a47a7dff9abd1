import gzip
import json
import os

import plugin_kit
import pytest
import trials
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trials import FRAMEWORKS

from timetrial.common.storage import Folder
from timetrial.runners import dispatch
from timetrial.runners.base import console
from timetrial.runners.records import measurements, ownership

LOGGING = """
    total = torch.zeros(())
    def on_step(workload, global_step):
        total.add_(1)
        row = {"total": total, "note": "=1+1, or\\nso"} | ({"late": 0.5} if global_step > 6 else {})
        workload.metrics_logger.append_scalar_metrics(row, global_step)
"""


def strict(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_a_launch_script_for_algoperf_gets_algoperfs_files(lab):
    upstream = [
        *("--pytorch_eval_num_workers=4", "--imagenet_v2_data_dir=", "--notorch_compile"),
        *("--librispeech_tokenizer_vocab_path", "/none", "--set_pytorch_max_split_size=true"),
        *("--save_checkpoints=True", "--use_wandb=false", "--capture_jax_trace=False"),
    ]
    assert dispatch.main(["run", *lab.flags("pytorch"), *upstream]) == 0
    trial = lab.trial("pytorch")
    assert {path.name for path in trial.iterdir()} >= {
        *("eval_measurements.csv", "measurements.csv", "hparams.json", "flags_0.json"),
        *("meta_data_0.json", "checkpoint_1", "checkpoint_5", "checkpoint_10", "result.json"),
    }
    last = trials.rows(trial)[-1]
    assert list(last) == [
        *("accumulated_eval_time", "accumulated_logging_time", "accumulated_submission_time"),
        *("global_step", "preemption_count", "score", "total_duration", "train/loss", "train/ppl"),
        *("validation/loss", "validation/num_examples", "validation/ppl", "tokens"),
    ]
    assert last["score"] == last["accumulated_submission_time"]
    assert last["validation/num_examples"] == "13"
    assert strict(trial / "meta_data_0.json")["workload.step_hint"] == 100
    assert strict(trial / "flags_0.json")["set_pytorch_max_split_size"] is True

    result = strict(trial / "result.json")
    provenance = result["provenance"]
    assert result["format_version"] == 1
    assert result["wall_time_sec"] == pytest.approx(sum(result["time_buckets_sec"].values()))
    assert min(result[key] for key in ("peak_memory_bytes", "data_wait_sec", "first_step_sec")) > 0
    assert provenance["workload"]["model"]["width"] == 16
    assert provenance["precision"]["realisation"] == "ieee_fp32"
    assert len(provenance["data"]["fingerprint"]) == len(provenance["submission"]["sha256"]) == 64
    assert {"torch", "python", "timetrial"} <= provenance["packages"].keys()
    assert provenance["git"].keys() == {"commit", "dirty"}


def test_a_plugins_rows_reach_the_csv_and_tensorboard_as_they_were_when_logged(lab):
    assert lab.run("pytorch", submission_path=plugin_kit.write(lab.path, "pytorch", LOGGING)) == 0
    rows = trials.rows(lab.trial("pytorch"), "measurements.csv")
    own = [row for row in rows if row["total"]]
    assert [(row["global_step"], row["total"]) for row in own] == [
        (str(step), str(step + 1.0)) for step in range(10)
    ]
    assert [row["late"] for row in own] == [""] * 7 + ["0.5"] * 3
    assert {row["note"] for row in own} == {"'=1+1, or\nso"}
    assert [row["global_step"] for row in rows if row["score"]] == ["1", "5", "10"]

    events = EventAccumulator(str(lab.trial("pytorch"))).Reload()
    assert [event.value for event in events.Scalars("total")] == list(range(1, 11))
    logged = {event.step: event.value for event in events.Scalars("validation/loss")}
    assert logged == pytest.approx(trials.losses(lab.trial("pytorch")))


def test_logging_a_row_touches_no_earlier_row(tmp_path, monkeypatch):
    log = measurements.Measurements(ownership.claim(Folder.at(tmp_path), 0), [], {}, [])
    log.write([{"global_step": step, "loss": 1.0} for step in range(100_000)])
    before = (tmp_path / "measurements.csv").stat()
    monkeypatch.setattr(Folder, "read_bytes", lambda *unused: pytest.fail("read old rows"))
    log.write([{"global_step": 100_000, "loss": 2.0}])
    after = (tmp_path / "measurements.csv").stat()
    log.close(assemble=False)
    assert after.st_ino == before.st_ino
    assert 0 < after.st_size - before.st_size < 40


@pytest.mark.slow
def test_weights_and_biases_gets_the_evals_offline(lab):
    folders = {f"WANDB_{kind}_DIR": str(lab.path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    ran = trials.timetrial("run", *lab.flags("pytorch", use_wandb=True), env=folders)
    assert ran.returncode == 0, ran.stderr
    (stored,) = lab.trial("pytorch").glob("wandb/offline-run-*/*.wandb")
    for loss in trials.losses(lab.trial("pytorch")).values():
        assert repr(loss).encode() in stored.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "flag"), list(zip(FRAMEWORKS, ("profile", "capture_jax_trace"), strict=True))
)
def test_a_profile_is_a_chrome_trace_of_the_steps(lab, framework, flag):
    assert lab.run(framework, eval_every_steps=10, **{flag: True}) == 0
    trace = json.loads(gzip.decompress((lab.trial(framework) / "trace_rank0.json.gz").read_bytes()))
    names = [event.get("name", "") for event in trace["traceEvents"]]
    assert any(("aten::mm" if framework == "pytorch" else "gradients") in name for name in names)
    assert "steps were profiled" in trials.result(lab.trial(framework))["non_standard"]


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    screen, terminal = os.openpty()
    with open(terminal, "w") as stream:
        monkeypatch.setattr("sys.stderr", stream)
        monkeypatch.setattr("tqdm.std._screen_shape_wrapper", lambda: lambda _: (100, 20))
        bar = console.ProgressBar(unit="tokens", leader=True)
        bar.show(step=1200, loss=2.5, tokens=100_000, training_sec=50, share_used=0.25)
        bar.close()
        print("END", file=stream, flush=True)
        shown = ""
        while "END" not in shown:  # One read may get only the first write.
            shown += os.read(screen, 10_000).decode(errors="replace")
    os.close(screen)
    assert "step 1,200  loss 2.500  2,000 tokens/s" in shown
    assert "25% of budget" in shown
