"""The command with real child processes."""

import gzip
import json
import re
import sys

import pytest
from optional_tools import peer_timetrial
from trials import timetrial

from timetrial.benchmarks import result_files
from timetrial.common.storage import Folder
from timetrial.runners import dispatch
from timetrial.workloads import registry


def flops_per_token(lab):
    task = registry.find_task(str(lab.workload()))
    return task.family.flops_per_token(task.config)


def bench(lab, *flags, run=lambda *arguments: dispatch.main(arguments)):
    usual = [f"--workload={lab.workload()}", f"--output_dir={lab.path / 'out'}", "--steps=2"]
    usual += ["--repeats=1", "--notorch_compile", "--precision=fp32"]
    return run("bench", *usual, *flags)


def by_row(folder):
    found = result_files.read_all(Folder.at(folder)).values()
    names = ("framework", "precision", "contender")
    return {" ".join(record["dimensions"][name] for name in names): record for record in found}


@pytest.mark.slow
def test_ours_and_plain_get_a_row_a_record_and_a_trace(lab, capsys):
    assert bench(lab, f"--data_dir={lab.data_dir}", "--profile", "--contenders=ours,plain") == 0
    rows, table = by_row(lab.path / "out"), capsys.readouterr().out
    assert rows.keys() == {f"{f} fp32 {c}" for f in ("pytorch", "jax") for c in ("ours", "plain")}
    per_step = 8 * 16 * flops_per_token(lab)
    for record in rows.values():
        metrics = record["metrics"]
        assert (record["status"], record["reason"], metrics["mfu"]) == ("ok", None, None)
        assert metrics["tokens_per_sec"] * metrics["step_sec"] == pytest.approx(8 * 16)
        assert min(metrics["first_step_sec"], metrics["peak_memory_bytes"]) > 0
        assert metrics["eval_tokens_per_sec"] > 0
        assert 0 < metrics["data_wait_share"] < 1
        assert metrics["flops_per_sec"] * metrics["step_sec"] == pytest.approx(per_step)
        assert metrics["matmul_flops_per_sec"] > 0
        assert per_step < record["fingerprint"]["flops"] < 1.5 * per_step
        assert record["provenance"]["data"]["source"] == "sotu"
        assert f"{metrics['tokens_per_sec']:,.0f}" in table
    assert "adamw/jax" in rows["jax fp32 ours"]["provenance"]["submission"]["path"]
    traces = list((lab.path / "out").glob("*.trace.json.gz"))
    assert len(traces) == len(rows)
    assert all(json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"] for trace in traces)

    # `compare` reads these records: B is half as fast in one row, and has failed in another.
    for sample in rows["jax fp32 ours"]["samples"]:
        sample |= {
            "tokens_per_sec": sample["tokens_per_sec"] / 2,
            "step_sec": sample["step_sec"] * 2,
        }
    rows["pytorch fp32 plain"] |= {"status": "failed", "samples": []}
    for name, record in rows.items():
        result_files.write(Folder.at(lab.path / "worse"), name, record)
    assert dispatch.main(["compare", str(lab.path / "out"), str(lab.path / "worse")]) == 1
    text = capsys.readouterr().out
    assert re.search(r"jax fp32 ours .* 0\.500 ", text)
    assert re.search(r"jax fp32 plain .* 1\.000 ", text)
    assert re.search(r"pytorch fp32 plain .* failed in B", text)


@pytest.mark.slow
@pytest.mark.peer
def test_the_peer_is_measured_in_its_own_environment(lab):
    done = bench(lab, "--contenders=peer", "--profile", run=peer_timetrial)
    assert done.returncode == 0, done.stderr
    record = by_row(lab.path / "out")["pytorch fp32 peer"]
    metrics = record["metrics"]
    assert (record["status"], record["reason"]) == ("ok", None)
    assert metrics["tokens_per_sec"] * metrics["step_sec"] == pytest.approx(8 * 16)
    assert "eval_tokens_per_sec" not in metrics
    per_step = 8 * 16 * flops_per_token(lab)
    assert per_step < record["fingerprint"]["flops"] < 1.5 * per_step
    (trace,) = (lab.path / "out").glob("*.trace.json.gz")
    assert json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]


@pytest.mark.slow
def test_two_ranks_exchange_every_gradient_once_in_fp32(lab):
    flags = ("--framework=pytorch", "--contenders=ours", "--precision=bf16", "--devices=2")
    assert bench(lab, *flags, "--micro_batch_size=4") == 0
    (record,) = by_row(lab.path / "out").values()
    assert record["provenance"]["devices"]["count"] == 2
    assert record["dimensions"]["batch_size"] == 16
    (collective,) = record["fingerprint"]["collectives"]
    floats = registry.find_task(str(lab.workload())).config.param_spec().size + 1  # And the loss.
    assert (collective["kind"], collective["dtype"]) == ("all-reduce", "f32")
    assert collective["bytes"] == 4 * floats


@pytest.mark.slow
def test_the_empty_plugin_in_two_environments(lab, capsys):
    flags = ("--framework=pytorch", "--contenders=empty", "--steps=50")
    assert bench(lab, *flags, f"--other_python={sys.executable}") == 0
    for side in ("a", "b"):
        (record,) = by_row(lab.path / "out" / side).values()
        assert record["samples"][0]["steps"] == 50
        assert 0 < record["metrics"]["data_step_sec"] < record["metrics"]["step_sec"]
    text = capsys.readouterr().out
    assert all(part in text for part in ("last tenth", "speed of B / A", "inconclusive"))


@pytest.mark.slow
@pytest.mark.gpu
def test_the_headline_table_on_a_gpu_at_two_layers(tmp_path):
    flags = ("--layers=2", "--batch_size=4", "--repeats=1", f"--output_dir={tmp_path}")
    child = timetrial("bench", *flags, timeout=3600)
    assert child.returncode == 0, child.stderr
    rows = {name: row for name, row in by_row(tmp_path).items() if row["status"] != "skipped"}
    assert {"pytorch bf16 ours", "pytorch bf16 plain"} <= rows.keys()
    for name, record in rows.items():
        assert (record["status"], record["reason"]) == ("ok", None), name
        assert record["provenance"]["devices"]["platform"] == "gpu"
        assert record["provenance"]["execution"]["compile"]
        # Above 100%, the clock would have stopped before the device did.
        assert record["metrics"]["mfu"] is None or 0 < record["metrics"]["mfu"] < 1
        assert record["metrics"]["peak_memory_bytes"] > 12 * 80e6  # Weights and two moments.
        assert record["fingerprint"]["flops"] > 0
