import dataclasses

import pytest
from trials import ROOT

from timetrial.common.errors import UsageError
from timetrial.workloads import registry, toml_files
from timetrial.workloads.families.lm.workload import FINEWEBEDU_LM, SOTU_LM

BASE = 'base = "sotu_lm"\n'


def read(folder, text, name="mine.toml"):
    (folder / name).write_bytes(text.encode())
    return registry.find_task(str(folder / name))


def test_a_file_changes_only_what_it_names(tmp_path):
    mine = read(tmp_path, 'base = "finewebedu_lm"\nbudget_sec = 60\neval_every_steps = 7')
    changes = {"name": "mine", "budget_sec": 60, "eval_every_steps": 7}
    assert mine == dataclasses.replace(FINEWEBEDU_LM, **changes)


@pytest.mark.parametrize(
    "change", ["[model]\nlayers = 3", '[data]\ndir = "d"', "num_validation_examples = 9"]
)
def test_the_bases_target_is_dropped_when_it_no_longer_applies(tmp_path, change):
    assert read(tmp_path, BASE + change).target is None
    assert read(tmp_path, BASE + "target = 7\n" + change).target == 7


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = BASE + "\n[model]\nlayers = 3\n"
    assert read(tmp_path, "\ufeff" + text.replace("\n", "\r\n")) == read(tmp_path, text)


def test_the_data_folder_is_relative_to_the_file_and_stays_so(tmp_path):
    mine = read(tmp_path, BASE + '[data]\ndir = "tokens"')
    assert mine.data.dir == str(tmp_path / "tokens")
    written = toml_files.dumps(mine, {"note": 1}, tmp_path)
    assert 'dir = "tokens"' in written
    assert read(tmp_path, written, "again.toml") == mine


@pytest.mark.parametrize("base", [SOTU_LM, FINEWEBEDU_LM])
def test_a_written_file_reads_back(tmp_path, base):
    mine = dataclasses.replace(base, name="mine")
    assert read(tmp_path, toml_files.dumps(mine, {}, tmp_path)) == mine


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step_hint = 5", "`base` is missing"),
        ('base = "sotu"', "`base` must be one of .*finewebedu_lm, .*sotu_lm"),
        (BASE + "step_hnt = 5", "'step_hnt'. Did you mean 'step_hint'"),
        (BASE + "width = 64", r"`width` belongs at \[model\]"),
        (BASE + "[model]\ntarget = 5", "`target` belongs at the top"),
        (BASE + "[model]\nheads = 3", "`model.width` .128. must split into `model.heads` .3."),
        (BASE + "[model]\nheads = 128", "even size"),
        (BASE + "[model]\ncontext = 1", "`model.context` must be at least 2"),
        (BASE + "[model]\nlayers = 0", "`model.layers` must be a whole number from 1"),
        (BASE + "batch_size = true", "`batch_size` must be a whole number"),
        (BASE + "target = nan", "`target` must be a number above 1"),
        (BASE + 'budget_sec = "1h"', "`budget_sec` must be a number"),
        (BASE + "eval_period_sec = 1\neval_every_steps = 1", "not both"),
        (BASE + 'name = "sotu_lm"', "is a built-in workload"),
        (BASE + 'name = "../x"', "can't name a folder"),
        (BASE + "format_version = 2", "`format_version` must be 1 in this release"),
        (BASE + "[model", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=f"mine.toml.*{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize(("name", "millions"), [("one_gpu_proxy", 47), ("fsdp_3b", 3023)])
def test_the_examples_carry_no_target(name, millions):
    example = registry.find_task(str(ROOT / "examples" / "workloads" / f"{name}.toml"))
    assert example.target is None
    assert round(example.config.param_spec().size / 1e6) == millions
