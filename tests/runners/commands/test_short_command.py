"""What a command needn't say: the framework and the ruleset. And the help that lists the rest."""

import re
import runpy
import sys

import own_workloads
import plugin_kit
import pytest
import trials
from trials import FRAMEWORKS, ROOT

from timetrial.common.errors import UsageError
from timetrial.runners import dispatch
from timetrial.runners.commands import calibrate, run_flags
from timetrial.workloads import registry

NOTE = "Using PyTorch. Pass --framework=jax for JAX."


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(plugin="adamw", workload="sotu_lm", **flags):
    """The options, and what was said."""
    flags, said = flags | {"submission_path": plugin, "workload": workload}, []
    return run_flags.parse([f"--{k}={v}" for k, v in flags.items()], said.append), said


def framework(*arguments, **flags):
    options, said = parse(*arguments, **flags)
    return options.framework, said


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    return next(iter(files))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"mine.py": "import torch.optim"}, "pytorch"),
        ({"mine.py": "def init():\n    from optax import lion"}, "jax"),
        ({"pytorch/submission.py": "import jax"}, "jax"),
        ({"mine.py": "import torch, helper", "helper.py": "import jax"}, "pytorch"),
        ({"mine.py": "import optax, torch\nfrom algoperf import pytorch_utils"}, "pytorch"),
        ({"a/mine.py": "from . import b", "a/b.py": "import c", "a/c.py": "import flax"}, "jax"),
        ({"mine.py": "import b, c", "b.py": "import jax", "c.py": "print 'old'"}, "jax"),
        ({"mine/jax/submission.py": "import jax, torch"}, "jax"),
        ({"mine/pytorch/submission.py": "from a_library import *"}, "pytorch"),
        ({"lion_jax.py": "from a_library import *"}, "jax"),
    ],
)
def test_the_framework_follows_from_the_plugin(tmp_path, files, expected):
    plugin = write(tmp_path, files)
    assert framework(plugin) == framework(f"adamw,{plugin}") == (expected, [])


@pytest.mark.parametrize("source", ["import jax, torch", "import numpy"])
def test_a_plugin_that_could_be_for_either_needs_the_flag(tmp_path, source):
    write(tmp_path, {"mine.py": source})
    with pytest.raises(UsageError, match=r"whether mine.py is for .* Pass --framework=pytorch or"):
        parse("mine.py")
    assert framework("mine.py", framework="jax") == ("jax", [])


def test_plugins_for_both_frameworks_are_refused(tmp_path):
    write(tmp_path, {"a.py": "import jax", "b.py": "import torch"})
    with pytest.raises(UsageError, match=r"b.py is a plug-in for pytorch, and a.py for jax"):
        parse("a.py,b.py")


@pytest.mark.parametrize("offered", FRAMEWORKS)
def test_or_else_from_the_workload(tmp_path, offered):
    workload = own_workloads.write(tmp_path, offered)
    write(tmp_path, {"mine.py": ""})
    assert framework("mine.py", workload) == (offered, [])
    assert framework("adamw", f"sotu_lm,{workload}") == (offered, [])


@pytest.mark.parametrize(("missing", "expected"), [("torch", "jax"), ("jax", "pytorch")])
def test_or_else_from_what_is_installed(tmp_path, monkeypatch, missing, expected):
    monkeypatch.setitem(sys.modules, missing, None)
    write(tmp_path, {"mine.py": ""})
    assert framework("adamw") == framework("mine.py") == (expected, [])


def test_a_baseline_runs_in_pytorch_unless_a_flag_needs_jax(monkeypatch):
    assert framework("adamw,muon", "laptop") == ("pytorch", [NOTE])
    assert framework(sharding="fsdp") == framework(distributed=True) == ("jax", [])
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert framework() == framework(sharding="fsdp") == ("pytorch", [])


@pytest.mark.parametrize(
    ("folder", "flags"),
    [
        ("adamw_fp32", {}),
        ("adamw_bf16/study_1", {"precision": "fp32,bf16", "num_studies": 2}),
        ("x_2026-01-02-03-04-05", {"experiment_name": "x", "append_timestamp": True}),
    ],
)
def test_a_resume_goes_on_in_the_framework_that_it_began_in(tmp_path, folder, flags):
    assert framework(resume_last_run=True, **flags) == ("pytorch", [NOTE])
    (tmp_path / "experiments" / folder / "sotu_lm_jax" / "trial_1").mkdir(parents=True)
    assert framework(resume_last_run=True, **flags) == ("jax", [])
    assert framework(**flags) == ("pytorch", [NOTE])


def test_calibrate_follows_the_plugin_too(tmp_path):
    write(tmp_path, {"a.py": "import jax", "b.py": ""})
    for plugin, expected in {"a.py": "jax", "b.py": "pytorch", "adamw": "pytorch"}.items():
        values = calibrate._parse(["--workload=sotu_lm", f"--submission_path={plugin}"])
        options = calibrate._options(values, registry.find_task("sotu_lm"))
        assert (options.framework, options.tuning_ruleset) == (expected, "self")


def test_the_ruleset_is_self_without_hyperparameters():
    assert parse()[0].tuning_ruleset == parse(tuning_search_space="")[0].tuning_ruleset == "self"
    for flag in ({"hparams": "a=1"}, {"grid": "a=[1]"}, {"tuning_search_space": "adamw"}):
        assert parse(**flag)[0].tuning_ruleset == "external"


def test_the_short_command_trains_and_a_second_says_what_to_do(lab, capsys):
    plugin_kit.write(lab.path, "pytorch", name="mine.py")
    short = ["run", f"--workload={lab.workload(budget_steps=2)}", "--submission_path=mine.py"]
    short.append(f"--data_dir={lab.data_dir}")
    assert dispatch.main(short) == 0
    result = trials.result(lab.trial("pytorch", "experiments/mine_fp32"))
    assert (result["steps"], result["provenance"]["rules"]["tuning_ruleset"]) == (2, "self")
    assert dispatch.main(short) == 2
    assert re.search("exists already.*--overwrite", capsys.readouterr().err)


def listed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        dispatch.main(arguments)
    text = capsys.readouterr().out
    return re.findall(r"^  --(?:\[no\])?(\w+)$", text, re.MULTILINE), text.splitlines()[-1]


@pytest.mark.parametrize("command", ["run", "calibrate"])
def test_help_shows_ten_flags_and_the_way_to_the_rest(capsys, command):
    (few, last_line), (every, _) = (listed(capsys, command, f) for f in ("--help", "--help_all"))
    assert len(few) == 10 and {"workload", "submission_path"} < set(few) < set(every)
    assert last_line == f"--help_all lists all {len(every)} flags."
    assert listed(capsys, command, "--helpfull")[0] == every


def test_the_flag_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "flags.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run `python docs/flags.py`."
