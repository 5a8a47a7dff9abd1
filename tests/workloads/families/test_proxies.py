"""The proxies: their rules, their data, and a few steps of each."""

import dataclasses
import tomllib

import numpy as np
import pytest
import trials

from timetrial.datasets.images.examples import Turned
from timetrial.scoring import proxies
from timetrial.workloads import families, toml_files
from timetrial.workloads.task import DataChoice

PROXIES = families.groups()["proxy"]


def opened(task):
    return task.open(task.locate(""))


def test_each_of_algoperfs_nine_has_a_measured_proxy_of_a_fixed_length():
    assert [f"{name}_proxy" for name in families.groups()["algoperf"]] == PROXIES
    for task in map(families.built_in().get, PROXIES):
        assert task.budget_steps == task.step_hint == 10 * task.eval_every_steps
        assert task.batch_size % 4 == 0 and task.data.fingerprint
        assert proxies.MEASURED[task.name][0] == families.tasks_of(task.family)[0].name


def test_a_calibrated_file_of_own_data_doesnt_inherit_a_proxys_length(tmp_path):
    own = DataChoice(dir=str(tmp_path))
    task = dataclasses.replace(families.built_in()["mnist_vit"], name="mine", data=own)
    assert tomllib.loads(toml_files.dumps(task, {}, tmp_path))["base"] == "mnist_vit"


def test_a_turned_image_follows_from_its_seed_and_may_keep_its_angle():
    bar = np.zeros((3, 28, 28), np.uint8)
    bar[:, 13:15] = 200
    indices, seeds = np.array([0, 0, 1]), np.array([1, 2, 1], np.uint64)

    def images(**how):
        return Turned(bar, np.arange(3), size=24, **how).read(indices, seeds)["inputs"]

    np.testing.assert_array_equal(images(degrees=0)[0, ..., 0], 100 + bar[0, 2:26, 2:26] // 2)
    kept, fresh = images(degrees=180), images(degrees=180, keeps_angles=False)
    assert (kept[0] == kept[1]).all() and (kept[0] != kept[2]).any()
    assert (fresh[0] != fresh[1]).any() and (fresh[0] == fresh[2]).all()
    moved = images(degrees=0, shift=2)
    assert (moved[0] != moved[1]).any()


@pytest.mark.slow
def test_the_few_words_arent_taken_from_the_cache_of_all_words():
    proxy = families.built_in()["wmt_proxy"]
    twin = families.twin_of(proxy.family).with_config(length=proxy.config.length)
    whole, few = (len(opened(task).eval_train) for task in (twin, proxy))
    assert few == pytest.approx(whole / 120, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PROXIES if name != "finewebedu_lm_proxy"])
def test_it_trains_on_the_data_that_its_target_was_set_on(lab, name):
    flags = {"batch_size": None, "eval_every_steps": None, "max_global_steps": 40}
    assert lab.run("pytorch", workload=name, save_checkpoints=False, **flags) == 0
    trial = lab.trial("pytorch", workload=name)
    first, last = (float(row["validation/loss"]) for row in trials.rows(trial))
    assert last < first and trials.result(trial)["non_standard"] == []
