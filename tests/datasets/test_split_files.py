"""Which files and folders are a split's, and which names leave a doubt."""

import pytest

from timetrial.common.errors import UsageError
from timetrial.datasets import split_files

TABLES = "csv|tsv"


def found_among(folder, names, ending):
    for name in names.split("|"):
        (folder / name).mkdir() if name.endswith("/") else (folder / name).touch()
    return split_files.find(folder, ending)


@pytest.mark.parametrize(
    "train",
    [
        "train.csv",
        "Train.CSV|train_2.tsv",
        "training.1.csv|training.2.csv",
        "train.csv|train_part2.csv",
        "train-00000-of-00002.csv|train-00001-of-00002.csv",
        "train_data.csv",
        "train_en_1.csv|train_en_2.csv",
    ],
)
def test_a_split_is_one_table_or_its_numbered_parts(tmp_path, train):
    found = found_among(tmp_path, f"{train}|DEV.tsv", TABLES)
    names = {split: "|".join(path.name for path in paths) for split, paths in found.splits.items()}
    assert names == {"train": train, "validation": "DEV.tsv"}
    assert found.left_out == ()


@pytest.mark.parametrize(
    "name",
    [
        *("train2.csv", "train 3.csv", "train copy.csv", "train (1).csv", "train_test.csv"),
        *("train.tsv", "training.csv", "train_old.csv", "train_labels.csv", "train_v2.csv"),
        *("dev.csv", "dev_2.csv", "val_train.csv", "test2.csv", "test-1-of-2.csv"),
    ],
)
def test_a_table_whose_name_leaves_a_doubt_is_refused(tmp_path, name):
    with pytest.raises(UsageError) as refusal:
        found_among(tmp_path, f"train.csv|val.csv|{name}", TABLES)
    assert name in str(refusal.value)


def test_all_else_is_counted_and_named(tmp_path):
    others = "clips/|devices.csv|old_train.csv|train.xlsx|train_4.csv.gz|values.csv|._train.csv"
    found = found_among(tmp_path, f"train.csv|val.csv|{others}", TABLES)
    assert found.splits["train"] == [tmp_path / "train.csv"]
    assert found.left_out == (
        "6 files or folders that are in no split: clips/, devices.csv, old_train.csv, "
        "train.xlsx, train_4.csv.gz and 1 more.",
        "1 file or folder that is hidden: ._train.csv.",
    )
    assert found.using([tmp_path / "clips" / "a.wav"]).left_out[0].startswith("5")


@pytest.mark.parametrize(
    ("target", "message"),
    [("train.csv", "one file"), ("gone.csv", "leads nowhere"), ("train_2.csv", "leads nowhere")],
)
def test_a_link_neither_doubles_nor_drops_a_table(tmp_path, target, message):
    (tmp_path / "train_2.csv").symlink_to(target)
    with pytest.raises(UsageError, match=message):
        found_among(tmp_path, "train.csv|val.csv", TABLES)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("seg_train/|seg_test/|seg_pred/|notes/", "named like splits"),
        ("train_images/|val_images/", "named like splits"),
        ("TrainSet/|TestSet/", "named like splits"),
        ("train_images/|holdout_val/", "named like splits"),
        ("train/|val/|dev/", "both dev and val"),
        ("train/|train2/|val/", "both train and train2"),
        ("train/|test/", "nothing for the split 'validation'"),
    ],
)
def test_folders_that_may_be_splits_are_not_taken_for_classes(tmp_path, names, message):
    with pytest.raises(UsageError, match=message):
        found_among(tmp_path, names, None)


def test_a_class_may_have_a_splits_name_in_its_own(tmp_path):
    assert not found_among(tmp_path, "bullet_train/|test_tube/|valley/|devil/", None).splits
