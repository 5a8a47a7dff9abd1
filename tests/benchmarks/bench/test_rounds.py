"""The command's decisions, with stand-ins for the machine and for the measuring process."""

import json
import os
import re
import signal
import sys
import textwrap

import psutil
import pytest

from timetrial.benchmarks import result_files
from timetrial.benchmarks.bench import environments, launching
from timetrial.benchmarks.bench.environments import Support
from timetrial.common.storage import Folder
from timetrial.runners import dispatch

GPUS = Support("gpu", devices=4, has_tf32=True, has_peer=True)
# Notes how it was started, does what the test asks, and reports made-up figures.
WORKER = """
import json, os, pathlib, signal, subprocess, sys, time
folder, notes = pathlib.Path(sys.argv[1]), pathlib.Path(__file__).with_name("notes")
measurement = json.loads((folder / "measurement.json").read_text())
flags = measurement["flags"]
row = " ".join((flags["framework"], flags["precision"], measurement["contender"]))
with notes.open("a") as out:
    print(json.dumps({"row": row, "asked": measurement, "environment": dict(os.environ)}), file=out)
speed = {"ours": 300_000, "plain": 100_000, "peer": 150_000}[measurement["contender"]]
BEFORE
provenance = {"devices": {"kind": "NVIDIA H200", "count": 1}, "precision": {"realisation": "bf16"}}
sample = {"tokens_per_sec": speed, "step_sec": 1, "first_step_sec": 9, "peak_memory_bytes": 2**30}
sample |= {"provenance": provenance, "flops_per_token": 1_667_733_504}  # finewebedu_lm's
(folder / "sample.json").write_text(json.dumps(sample))
AFTER
"""


class Machine:
    def __init__(self, path, monkeypatch, capsys):
        self.path, self._capsys = path, capsys
        self.supports = {"pytorch": GPUS, "jax": GPUS}
        monkeypatch.setattr(environments, "inspect", lambda _, name: self.supports[name])
        command = [sys.executable, "-S", str(path / "worker.py")]
        monkeypatch.setattr(launching, "_command", lambda python, measurement: command)

    def bench(self, *flags, before="", after=""):
        source = WORKER.replace("BEFORE", textwrap.dedent(before)).replace("AFTER", after)
        (self.path / "worker.py").write_text(source)
        status = dispatch.main(["bench", f"--output_dir={self.path / 'out'}", *flags])
        self.out, self.err = self._capsys.readouterr()
        return status

    def starts(self):
        return [json.loads(line) for line in (self.path / "notes").read_text().splitlines()]

    def rows(self):
        found = result_files.read_all(Folder.at(self.path / "out"))
        return {" ".join(name.split("_")[-4:-1]): record for name, record in found.items()}


@pytest.fixture
def machine(tmp_path, monkeypatch, capsys):
    return Machine(tmp_path, monkeypatch, capsys)


def test_a_row_is_a_share_of_the_best_matmul_rate_of_its_framework_and_mode(machine):
    after = """
rate = {"ours": 4e14, "plain": 8e14}[measurement["contender"]] / (1 + (flags["framework"] == "jax"))
more = {"flops_per_token": 1e9, "matmul_flops_per_sec": rate}
(folder / "sample.json").write_text(json.dumps(sample | more))
"""
    flags = ("--precision=bf16", "--contenders=ours,plain", "--repeats=1")
    assert machine.bench(*flags, after=after) == 0
    assert re.search(r"pytorch +bf16 +ours .* 38% .*jax +bf16 +ours .* 75% ", machine.out, re.S)
    assert "GFLOP/s: pytorch bf16 800,000, jax bf16 400,000" in machine.out


@pytest.mark.slow
def test_the_headline_rows_run_first_and_later_rounds_go_there_and_back(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert machine.bench("--remat") == 0
    starts = machine.starts()
    order = [start["row"] for start in starts]
    assert order[:4] == [
        f"{f} {row}" for f in ("pytorch", "jax") for row in ("bf16 ours", "tf32 plain")
    ]
    assert order == order[:10] + order[9::-1] + order[:10]
    caches = {(start["row"], start["environment"]["TORCHINDUCTOR_CACHE_DIR"]) for start in starts}
    assert len(caches) == len({cache for _, cache in caches}) == 10
    for start in starts:
        measurement = start["asked"]
        assert (measurement["task"]["name"], measurement["flags"]["batch_size"]) == (
            "finewebedu_lm",
            16,
        )
        assert measurement["flags"].get("remat", False) == (measurement["contender"] == "ours")
        assert start["environment"]["CUDA_VISIBLE_DEVICES"] == "2"
    ours = machine.rows()["jax bf16 ours"]
    assert [sample["cold"] for sample in ours["samples"]] == [True, False, False]
    line = next(line for line in machine.out.splitlines() if line.startswith("jax"))
    assert line.split()[3:] == [
        "300,000",
        "3",
        "0%",
        "50.6%",
        "3.00",
        "2.00",
        "3.00",
        "9.0",
        "1.00",
    ]


def test_rivals_that_fail_or_are_missing_cost_only_their_own_rows(machine):
    machine.supports["jax"] = Support("cpu")
    failures = """
        if row == "pytorch tf32 plain": raise MemoryError("CUDA out of memory. Tried 3 GiB")
        if row == "pytorch bf16 plain": os.kill(os.getpid(), signal.SIGKILL)
        if row == "pytorch bf16 peer": raise ImportError("no Llama")
    """
    after = "if row == 'pytorch tf32 peer': sys.exit('error: no profiler')"
    assert machine.bench("--repeats=2", before=failures, after=after) == 0
    rows = machine.rows()
    assert {name: row["status"] for name, row in rows.items() if row["status"] != "ok"} == {
        "pytorch tf32 plain": "out_of_memory",
        "pytorch bf16 plain": "out_of_memory",
        "pytorch bf16 peer": "failed",
        **{
            f"jax {mode} {who}": "skipped" for mode in ("bf16", "tf32") for who in ("ours", "plain")
        },
    }
    for note in ("ImportError: no Llama", "jax doesn't see the GPU", "timed steps: no profiler"):
        assert note in machine.out
    assert rows["pytorch bf16 ours"]["metrics"]["processes"] == 2
    assert len(machine.starts()) == 6 + 2
    assert len(list((machine.path / "out").glob("*.log"))) == 4


def test_a_failure_of_ours_exits_1(machine):
    assert machine.bench("--repeats=1", before="assert row != 'jax tf32 ours'") == 1


def test_a_cpu_gets_the_small_workload_and_no_plain_tf32(machine):
    machine.supports = dict.fromkeys(machine.supports, Support())
    assert machine.bench("--framework=PyTorch", "--precision=tf32", "--reuse_compile_cache") == 0
    assert {start["row"] for start in machine.starts()} == {"pytorch tf32 ours"}
    assert machine.rows()["pytorch tf32 ours"]["metrics"]["first_step_sec"] is None
    assert all(part in machine.out for part in ("sotu_lm", "has no TF32", ".venv-peer/bin"))


def test_a_signal_ends_the_process_and_its_children_and_keeps_the_table(machine):
    hang = f"""
        if measurement["contender"] == "plain":
            child = subprocess.Popen(["sleep", "600"])
            notes.with_name("pids").write_text(f"{{os.getpid()}} {{child.pid}}")
            time.sleep(0.5)
            os.kill({os.getpid()}, signal.SIGTERM)
            time.sleep(600)
    """
    assert machine.bench(before=hang) == 128 + signal.SIGTERM
    assert "300,000" in machine.out
    assert machine.rows()["pytorch bf16 ours"]["status"] == "ok"
    for pid in map(int, (machine.path / "pids").read_text().split()):
        for _ in range(600):
            try:
                if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                    break
                psutil.Process(pid).wait(0.1)
            except psutil.TimeoutExpired:
                continue
            except psutil.NoSuchProcess:
                break
        else:
            pytest.fail(f"process {pid} is still running")


def test_the_time_limit_ends_a_process_that_hangs(machine):
    assert machine.bench("--time_limit_sec=1", before="time.sleep(600)") == 1
    assert {row["status"] for row in machine.rows().values()} == {"out_of_time"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--precision=bf61"], "Did you mean 'bf16'?"),
        (["--repeats=0"], "--repeats must be above 0"),
        (["--devices=8"], "the number of GPUs here is 4"),
        (["--devices=4", "--batch_size=6"], "doesn't divide among 4"),
        (["--framework=jax", "--contenders=peer"], "transformers has no JAX models"),
        (["--other_python=~/no/such/python"], "neither a Python nor an environment"),
        (["--data_dir=/no/such/data"], "there is no prepared data"),
        (["--output_dir=/dev/null/out"], "can't write to"),
    ],
)
def test_mistakes_are_refused_before_any_measuring(machine, flags, message):
    assert machine.bench(*flags) == 2
    assert message in machine.err
    assert not (machine.path / "notes").exists()


def test_a_python_without_timetrial_is_refused(tmp_path, capsys, monkeypatch):
    python = tmp_path / "bin" / "python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    assert dispatch.main(["bench", "--framework=jax", f"--other_python={tmp_path}"]) == 2
    assert "has no timetrial" in capsys.readouterr().err
