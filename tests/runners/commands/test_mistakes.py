"""A user's mistake gets a short message and exit status 2, and leaves nothing behind."""

import re
import sys

import plugin_kit
import pytest
import trials

from timetrial.runners import dispatch


@pytest.fixture
def refused(lab, capsys):
    def check(message, framework="pytorch", **flags):
        assert lab.run(framework, **flags) == 2
        error = capsys.readouterr().err.partition("error: ")[2]
        assert re.search(message, error, re.DOTALL), error
        assert len(error.splitlines()) <= 2
        assert not list(lab.path.glob("run/*/trial_*"))

    return check


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"workload": "sotu"}, "unknown workload 'sotu'. Did you mean 'sotu_lm'"),
        ({"workload": "absent.toml"}, "can't read the workload file absent.toml"),
        ({"precision": "fp64"}, "unknown --precision 'fp64'. Choose from: fp32, tf32, bf16"),
        ({"framework": "keras"}, "unknown --framework 'keras'"),
        ({"submission_path": "absent.py"}, "no plug-in file at absent.py.*adamw"),
        ({"submission_path": None}, "missing --submission_path"),
        ({"precison": "bf16"}, "Did you mean '--precision'"),
        ({"batch_size": "many"}, "--batch_size=many"),
        ({"batch_size": 0}, "--batch_size must be above 0"),
        ({"batch_size": 10**7}, "the data is too small"),
        ({"tuning_ruleset": "external"}, "needs --tuning_search_space.*--tuning_ruleset=self"),
        ({"tuning_search_space": "adamw"}, "self takes no --tuning_search_space"),
        ({"overwrite": True, "resume_last_run": True}, "not both"),
        ({"experiment_name": "../out"}, "must name a folder inside"),
        ({"sharding": "fsdp", "state_precision": "8bit"}, "would cut apart"),
    ],
)
def test_a_bad_flag(refused, flags, message):
    refused(message, **flags)


def test_missing_data_names_the_command_that_makes_it(refused, lab):
    message = f"timetrial prepare --source=finewebedu --data_dir={lab.path}/finewebedu"
    refused(message, workload="finewebedu_lm", data_dir=lab.path)


def test_data_that_does_not_fit_the_workload(refused, lab):
    sotu = lab.data_dir / "sotu"
    refused(
        "tokenizer bytes, and finewebedu_lm needs gpt2", workload="finewebedu_lm", data_dir=sotu
    )
    refused(
        "too small.*num_validation_examples", workload=lab.workload(num_validation_examples=10**6)
    )
    refused("Raise `model.vocab_size`", workload=lab.workload(model={"vocab_size": 100}))


@pytest.mark.parametrize(("framework", "module"), [("pytorch", "torch"), ("jax", "jax")])
def test_a_framework_that_is_not_installed(refused, monkeypatch, framework, module):
    monkeypatch.setitem(sys.modules, module, None)
    refused(rf"{module} is not installed.*\[{framework}\]", framework)


@pytest.mark.parametrize(("written_for", "asked"), [("pytorch", "jax"), ("jax", "pytorch")])
def test_a_plugin_for_the_other_framework(refused, lab, written_for, asked):
    plugin = plugin_kit.write(lab.path, written_for)
    refused(f"Pass --framework={written_for}", asked, submission_path=plugin)


@pytest.mark.parametrize(
    ("extra", "flags", "message"),
    [
        ("del update_params", {}, "doesn't define update_params"),
        ("def update_params(workload): pass", {}, "can't be called with AlgoPerf's keywords"),
        ("def oops(:", {}, r"plugin.py, line \d+, is not valid Python"),
        ("def get_batch_size(name): return 0.5", {"batch_size": None}, "returned 0.5"),
        ("", {"micro_batch_size": 2}, "doesn't use --micro_batch_size"),
    ],
)
def test_a_plugin_that_cannot_run(refused, lab, extra, flags, message):
    refused(message, submission_path=plugin_kit.write(lab.path, "pytorch", extra), **flags)


def test_an_existing_trial_is_kept_until_overwrite(lab, capsys):
    assert lab.run("pytorch", max_global_steps=2) == 0
    (lab.trial("pytorch", number=2)).mkdir()
    assert lab.run("pytorch", max_global_steps=1) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert trials.result(lab.trial("pytorch"))["steps"] == 2

    assert lab.run("pytorch", max_global_steps=1, overwrite=True) == 0
    assert list(trials.losses(lab.trial("pytorch"))) == [1]
    assert lab.trial("pytorch", number=2).exists()


def test_a_plugins_exception_keeps_its_traceback_and_exits_1(lab):
    plugin = plugin_kit.write(lab.path, "pytorch", "def on_step(*unused): raise KeyError('mine')")
    ran = trials.timetrial("run", *lab.flags("pytorch", submission_path=plugin))
    assert ran.returncode == 1
    assert re.search(r'plugin.py", line \d+, in on_step.*KeyError: .mine', ran.stderr, re.DOTALL)
    assert trials.result(lab.trial("pytorch"))["status"] == "failed"


def test_an_unknown_command(capsys):
    assert dispatch.main(["scor"]) == 2
    assert "Did you mean 'score'" in capsys.readouterr().err
