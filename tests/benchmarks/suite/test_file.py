"""Reading a suite file."""

import pytest
from trials import ROOT

from timetrial.benchmarks.suite import toml_file
from timetrial.common.errors import UsageError

RUN = """
[[case]]
name = "train"
command = "run"
flags = { workload = "sotu_lm", submission_path = "adamw", tuning_ruleset = "self" }
matrix = { framework = ["pytorch", "jax"], batch_size = [8], remat = [false] }
"""
BENCH = '[[case]]\nname = "b"\ncommand = "bench"\n'
INFER = '[[case]]\nname = "serve"\ncommand = "infer"\n'
PLAN = '[[case]]\nname = "p"\ncommand = "plan"\n'


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "my suite.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return toml_file.read(str(path))

    return read


def test_a_matrix_multiplies_and_an_infer_case_follows_each_trial(read):
    serve = INFER + 'trial = "train"\nmatrix.precision = ["fp32", "bf16"]\ntime_limit_sec = 5'
    suite = read("time_limit_sec = 60\n" + RUN + serve)
    assert suite.name == "my-suite"
    assert [case.id for case in suite.cases] == [
        "train_pytorch_batch_size-8_noremat",
        "train_jax_batch_size-8_noremat",
        *(
            f"serve_{f}_batch_size-8_noremat_{p}"
            for f in ("pytorch", "jax")
            for p in ("fp32", "bf16")
        ),
    ]
    first, last = suite.cases[0], suite.cases[-1]
    assert (first.time_limit_sec, last.time_limit_sec) == (60, 5)
    assert (last.trial, last.flags) == (suite.cases[1].id, {"precision": "bf16"})
    assert last.point["trial_framework"] == "jax"


def test_values_stay_text_on_the_command_line_and_out_of_file_names(read):
    folder = "../my data/$(HOME); " + "x" * 200
    (case,) = read(
        BENCH + f'flags = {{ precision = ["bf16", "tf32"] }}\nmatrix.data_dir = ["{folder}"]'
    ).cases
    assert case.id.startswith("b_my-data-HOME-xxx") and len(case.id) == 120
    assert case.arguments("out", None)[:2] == ["--precision=bf16,tf32", f"--data_dir={folder}"]


def test_a_name_may_be_in_any_script(read):
    (case,) = read(BENCH.replace('"b"', f'"b{"速" * 59}"')).cases
    assert case.id.startswith("b速速") and len(case.id.encode()) <= 120


def test_torchrun_starts_the_command(read):
    (case,) = read(RUN.replace(', "jax"', "") + "torchrun = 4").cases
    line = " ".join(case.command_line("python", "out", None))
    assert "torch.distributed.run" in line
    assert "--nproc-per-node=4 -m timetrial.runners.dispatch run " in line


def test_a_file_as_windows_saves_it_reads_the_same(read):
    saved = ("\ufeff" + RUN.replace('"run"', '"Run"') + "\n\n").replace("\n", "\r\n")
    assert read(saved) == read(RUN)


REFUSED = [
    ("", "there is no [[case]]"),
    ("[case]\nname = 'a'", "each start with [[case]]"),
    ("name = ", "not valid TOML"),
    (RUN.encode("utf-16"), "UTF-8"),
    ("a = " + "[" * 5000, "not valid TOML"),
    ("#" * 2**21, "over 1 MiB"),
    ("format_version = 2\n" + RUN, "1 in this release"),
    ("name = '../up'\n" + RUN, "letters, digits"),
    (BENCH + "time_limit = 5", "case 1 (b): unknown key 'time_limit'. Did you mean 'time_limit_"),
    (BENCH + "time_limit_sec = nan", "seconds above 0"),
    ("[[case]]\nname = 'a'", "`command` is missing"),
    (BENCH.replace("bench", "score"), "one of run, bench, plan, infer"),
    (BENCH + BENCH, "case 2 (b): an earlier case has this name"),
    (BENCH + "matrix.precision = ['bf16', 'BF16']", "both be called"),
    (BENCH + "matrix.precision = 'bf16'", "`matrix.precision` must be a list"),
    (BENCH + "matrix.precision = []", "not empty"),
    (BENCH + f"matrix = {{ steps = {[1] * 40}, layers = {[1] * 40} }}", "over 1,000 cases"),
    (BENCH + "flags.steps = 1\nmatrix.steps = [2]", "in both"),
    (BENCH + "flags.output_dir = 'x'", "can't set --output_dir"),
    (BENCH + "flags.--steps = 2", "only letters, digits and _"),
    (BENCH + "flags.steps = { a = 1 }", "`flags.steps` must be"),
    (BENCH + "at_least.mfu = '0.5'", "must be a number"),
    (BENCH + "torchrun = 2", "for run cases in PyTorch"),
    (BENCH + "gpus = 1\ntpus = 4", "not both"),
    (INFER, "either `trial`"),
    (INFER + "trial = 'train'\n" + RUN, "must name an earlier run case"),
    # By each command's own parser.
    (BENCH + "flags.precison = 'bf16'", "Did you mean '--precision'?"),
    (RUN.replace("sotu_lm", "sotu"), "unknown workload"),
    (RUN.replace('"self"', '"external"'), "needs --tuning_search_space"),
    (INFER + "trial_dir = 'x'\nflags.scenario = 'online'", "unknown --scenario"),
    (PLAN + "flags = { workload = 'sotu_lm', topology = 'v6e' }", "--topology"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_mistake_is_named(read, content, message):
    with pytest.raises(UsageError) as refusal:
        read(content)
    assert message in str(refusal.value)
    assert "my suite.toml" in str(refusal.value)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/suites/*.toml")), ids=lambda p: p.name)
def test_the_real_commands_accept_the_shipped_files_flags(path):
    # Reading a file passes every case through its command's parser, as the mistakes above show.
    assert {case.command for case in toml_file.read(str(path)).cases} >= {"run", "bench", "infer"}


def test_the_nightly_file_trains_sotu_lm_and_serves_each_result_offline():
    cases = toml_file.read(str(ROOT / "examples/suites/nightly.toml")).cases
    trained = [c.id for c in cases if c.command == "run" and c.flags["workload"] == "sotu_lm"]
    assert trained
    assert [c.trial for c in cases if c.flags.get("scenario") == "offline"] == trained
    (plan,) = (case for case in cases if case.command == "plan")
    assert (ROOT / "examples/suites" / plan.python).resolve() == (ROOT / ".venv-tpu").resolve()
