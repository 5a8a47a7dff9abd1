"""The image's entry point, without an image. docker/check-image tries the real one."""

import signal
import subprocess
import sys
import time

import pytest
from trials import ROOT

from timetrial.runners.commands import run_flags

PATH = ROOT / "docker/entrypoint.py"
SOTU = ["-w", "sotu_lm", "-s", "adamw", "--tuning_ruleset=self"]
STANDALONE = ["--standalone", "--local_addr=127.0.0.1"]


def options_of(command):
    return run_flags.parse(command[command.index("run") + 1 :])


def started(*arguments):
    return subprocess.Popen(
        [sys.executable, PATH, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_short_options_and_flags_mix(entrypoint):
    arguments = "-d fineweb -f jax -s a.py -w finewebedu_lm -t space.json -m 10 -o true -c False"
    extra = ["-e", "my run; $HOME", "--rng_seed", "-5", "--precision=bf16"]
    options = options_of(entrypoint.command_for([*arguments.split(), *extra]))
    assert options == run_flags.Options(
        framework="jax",
        submission_path="a.py",
        workload="finewebedu_lm",
        data_dir="/data/fineweb",
        experiment_dir="/experiment_runs",
        experiment_name="my run; $HOME",
        tuning_search_space="space.json",
        max_global_steps=10,
        overwrite=True,
        save_checkpoints=False,
        rng_seed=-5,
        precision="bf16",
    )


def test_algoperfs_long_options_and_those_for_its_buckets_are_taken(entrypoint):
    arguments = """
        --dataset imagenet --framework jax --submission_path a.py --workload imagenet_vit
        --overwrite true --save_checkpoints false --keep_container_alive false -a false -r false
        -i true --rsync_data=true --data_bucket b --rng_seed -5 --tuning_ruleset self"""
    assert options_of(entrypoint.command_for(arguments.split())) == run_flags.Options(
        framework="jax",
        submission_path="a.py",
        workload="imagenet_vit",
        data_dir="/data/imagenet",
        experiment_dir="/experiment_runs",
        tuning_ruleset="self",
        overwrite=True,
        save_checkpoints=False,
        rng_seed=-5,
    )


@pytest.mark.parametrize("name", run_flags.SWITCHES)
def test_every_switch_takes_a_separate_value_or_none(entrypoint, name):
    for given, value in ((["false"], "false"), (["True"], "True"), ([], "true")):
        flags = entrypoint.long_flags([f"--{name}", *given, "-m", "3", f"--{name}", *given])
        assert flags[2:] == [f"--{name}={value}", "--max_global_steps=3", f"--{name}={value}"]


@pytest.mark.parametrize(("arguments", "status"), [([], 0), (["-f", "perl", *SOTU], 2)])
def test_the_container_is_kept_alive_until_a_signal_and_keeps_the_runs_status(arguments, status):
    with started("--keep_container_alive", "true", *arguments) as process:
        next(line for line in process.stdout if "stays alive" in line)
        assert process.poll() is None
        process.terminate()
        assert process.wait(timeout=300) == status


@pytest.mark.slow
def test_requirements_that_cannot_be_installed_stop_the_run(entrypoint, tmp_path, capfd):
    flags = ["-f", "perl", *SOTU, "--additional_requirements_path", str(tmp_path / "absent.txt")]
    assert entrypoint.main(flags) == 2
    assert "pip couldn't install" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "data_dir"),
    [
        (["-m", "", "-o", ""], "/data"),
        (["--data_dir", "/mnt"], "/mnt"),
        (["-d", "/mnt/x"], "/mnt/x"),
        (["-d", "s3://bucket/x"], "s3://bucket/x"),
    ],
)
def test_the_mounts_are_only_defaults(entrypoint, arguments, data_dir):
    command = entrypoint.command_for(["run", "-f", "jax", *SOTU, *arguments])
    assert options_of(command).data_dir == data_dir


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-f"], "-f must be followed by the value of --framework"),
        (["-o", "-f", "jax"], "-o must be followed by true or false"),
        (["-f", "jax", "-c", "perhaps"], "save_checkpoints"),
        (["-f", "jax", "-a", "perhaps"], "-a must be followed by true or false, not 'perhaps'"),
        (["-f", "jax", "--dataset"], "--dataset must be followed by the value"),
        (["-f", "jax", "-x", "1"], "unknown flag"),
        (["--workload="], "missing --workload"),
    ],
)
def test_a_mistake_is_one_line(entrypoint, capsys, arguments, message):
    assert entrypoint.main([*SOTU, *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("framework", "gpus", "variables", "torchrun_options"),
    [
        ("pytorch", 0, {}, None),
        ("pytorch", 1, {}, None),
        ("PyTorch", 4, {}, ["--nproc_per_node=4", *STANDALONE]),
        ("jax", 4, {}, None),
        ("pytorch", 4, {"LOCAL_RANK": "1"}, None),
        ("pytorch", 4, {"PET_NPROC_PER_NODE": "2"}, STANDALONE),
        ("pytorch", 1, {"PET_NNODES": "2"}, ["--nproc_per_node=1"]),
    ],
)
def test_torchrun_follows_the_gpus(
    entrypoint, monkeypatch, framework, gpus, variables, torchrun_options
):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpus > 0)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    command = entrypoint.command_for(["-f", framework, *SOTU])
    launcher = ["torchrun", *torchrun_options, "--no_python"] if torchrun_options else []
    assert command[: command.index(sys.executable)] == launcher
    assert options_of(command).workload == "sotu_lm"


def test_gpus_that_only_nvml_can_see_get_no_ranks(entrypoint, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert entrypoint.command_for(["-f", "pytorch", *SOTU])[0] == sys.executable


def test_a_command_wins_over_a_program_of_its_name(entrypoint, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    assert entrypoint.command_for(["compare", "-m"])[0] == sys.executable
    assert entrypoint.command_for(["bash", "-c", "ls"]) == ["bash", "-c", "ls"]


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ([], 0, "--max_global_steps"),
        (["scroe"], 2, "'score'"),
        (["sh", "-c", "echo bye; exit 7"], 7, "bye"),
    ],
)
def test_the_exit_status_passes_through(arguments, status, text):
    with started(*arguments) as process:
        assert text in process.communicate(timeout=300)[0]
    assert process.returncode == status


def test_a_program_takes_the_entry_points_place():
    """So that every signal reaches it."""
    with started("sh", "-c", "echo $$") as process:
        assert int(process.communicate(timeout=300)[0]) == process.pid


def two_ranks(script):
    return started("torchrun", *STANDALONE, "--nproc_per_node=2", "--no_python", "sh", "-c", script)


@pytest.mark.slow
def test_a_ranks_exit_status_passes_through_torchrun():
    with two_ranks('[ "$RANK" = 1 ] && exit 7; exec sleep 300') as process:
        output = process.communicate(timeout=600)[0]
    assert process.returncode == 7
    assert "Traceback" not in output


@pytest.mark.slow
def test_a_signal_reaches_every_rank_and_repeats_do_not_cut_them_short(tmp_path):
    on_signal = f'trap "" TERM; echo saving; sleep 2; touch "{tmp_path}/$RANK"; exit 143'
    script = f"trap '{on_signal}' TERM; echo ready; for _ in $(seq 600); do sleep 0.1; done"
    with two_ranks(script) as process:
        for word in ("ready", "saving"):
            lines = (line for line in process.stdout if line == f"{word}\n")
            assert next(lines) == next(lines)
            process.send_signal(signal.SIGTERM)
        time.sleep(0.5)  # Signals that arrive together count as one.
        process.send_signal(signal.SIGTERM)
        assert process.wait(timeout=300) == 143
        assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
