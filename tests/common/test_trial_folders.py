import pytest

from timetrial.common import trial_folders
from timetrial.common.storage import Folder

FILES = (
    "a/lm_jax/trial_1/result.json",
    "a/lm_jax/trial_1/backup/result.json",
    "a/lm_jax/trial_2/started.json",
    "a/lm_jax/trial_3",
    "a/study_0/lm_jax/trial_4/eval_measurements.csv",
    "renamed/meta_data_0.json",
    "other/notes.txt",
)
NEAR = {"a/lm_jax/trial_1": 1, "a/lm_jax/trial_2": 2, "renamed": None}


@pytest.mark.parametrize(
    ("levels", "expected"), [(3, NEAR), (None, NEAR | {"a/study_0/lm_jax/trial_4": 4})]
)
def test_a_trial_is_known_by_its_files_or_its_name(tmp_path, levels, expected):
    for name in FILES:
        Folder.at(tmp_path).write_bytes(name, b"")
    found = trial_folders.under(Folder.at(tmp_path), levels)
    assert {one.folder.path.removeprefix(f"{tmp_path}/"): one.number for one in found} == expected
