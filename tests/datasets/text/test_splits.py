"""Splits that a source has already."""

import json

import data_samples as samples
import pytest

from timetrial.common.errors import UsageError
from timetrial.datasets.host import file_version
from timetrial.datasets.text.manifest import digest

pytestmark = pytest.mark.usefixtures("small_shards")
TRAIN, VALIDATION, TEST = (samples.texts(40, seed) for seed in range(3))


def lay_out(folder, names):
    for name, documents in zip(names.split(), (TRAIN, VALIDATION, TEST), strict=True):
        if name != "-":
            samples.write_json_lines(folder / f"{name}.jsonl", documents)
    return folder


@pytest.fixture
def source(tmp_path):
    return lay_out(tmp_path / "text", "train valid test")


def size(documents):
    return sum(len(text.encode()) + 1 for text in documents)


@pytest.mark.parametrize(
    "names",
    [
        "train valid test",
        "Train VAL Test",
        "data/train-00000-of-00001 data/validation-00000-of-00001 data/test-00000-of-00001-5f3a",
        "wiki.train wiki.valid wiki.test",
        "c4_train_01 c4_val_00 -",
        "train_sft val_matched test2",
        "train/test val/0 test/train",
        "train_set/a val_set/a test_set/a",
        "split=train/0 split=val/0 split=test/0",
        "test/train test/val test/test",
        "train/a.train train/a.val train/a.test",
        "corpus validation test",
        "train dev test",
        "Training eval Testing",
        "wiki.train wiki.dev -",
        "train validation dev",
        "train dev holdout",
    ],
)
def test_named_splits_are_kept_in_their_order(tmp_path, names):
    data = samples.run_prepare(lay_out(tmp_path / "test/text", names), tmp_path / "data")
    assert samples.stored_split(data) == (TRAIN, VALIDATION)
    assert data.complete


@pytest.mark.parametrize(
    "sources", ["*/a.jsonl", "train val test", "test/*.jsonl val/* train/a.jsonl", "../test"]
)
def test_however_the_files_are_named_in_the_command(tmp_path, monkeypatch, sources):
    monkeypatch.chdir(lay_out(tmp_path / "test", "train/a val/a test/a"))
    first, *others = sources.split()
    data = samples.run_prepare(first, tmp_path / "data", *(f"--source={name}" for name in others))
    assert samples.stored_split(data) == (TRAIN, VALIDATION)


def test_without_a_validation_split_it_is_drawn_from_train(tmp_path):
    data = samples.run_prepare(lay_out(tmp_path / "text", "train - test"), tmp_path / "data")
    assert samples.stored_split(data) == samples.expected_split(TRAIN)


@pytest.mark.parametrize(
    "names",
    [
        "a_constraint interval latest",
        "a b my_driving_test",
        "test1 test2 test3",
        "train/a train/b train/val_gardena",
    ],
)
def test_a_word_that_is_there_by_chance_is_no_split(tmp_path, names):
    data = samples.run_prepare(lay_out(tmp_path / "text", names), tmp_path / "data")
    assert samples.stored_split(data) == samples.expected_split(TRAIN + VALIDATION + TEST)


def test_doubtful_cases_get_a_notice(source, tmp_path, capsys):
    assert samples.read(source / "test.jsonl") == TEST
    assert "it is the only --source" in capsys.readouterr().err
    samples.read(lay_out(tmp_path / "essays", "a b my_driving_test"))
    assert "Not taken for a test split" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train valid extra", r"extra\.jsonl: named for no split"),
        ("train/a answers/a -", r"answers/a\.jsonl: named for no split"),
        ("corpus corpus_test -", r"whether .*corpus_test\.jsonl is for training"),
        ("books wiki.valid -", r"whether .*wiki\.valid\.jsonl is for training"),
        ("tiny_stories tiny_stories_val -", r"whether .*stories_val\.jsonl is for training"),
    ],
)
def test_no_file_joins_training_by_a_guess(tmp_path, names, message):
    with pytest.raises(UsageError, match=message):
        samples.read(lay_out(tmp_path / "text", names))
    assert set(samples.read(tmp_path / "text", splits="pool")) >= {*TRAIN, *VALIDATION}


def test_a_file_that_is_asked_for_is_trained_on(source):
    extra = samples.write_json_lines(source / "extra.jsonl", ["More."])
    assert samples.read(source, extra) == [*VALIDATION, "More.", *TRAIN]


@pytest.mark.parametrize("checkpoint", [None, 12])
def test_documents_in_both_splits_are_counted(source, tmp_path, capsys, checkpoint):
    samples.write_json_lines(source / "train.jsonl", [VALIDATION[3], *TRAIN, *VALIDATION[:2]])
    if checkpoint:
        samples.interrupt(source, tmp_path / "data", checkpoint=checkpoint)
    data = samples.run_prepare(source, tmp_path / "data")
    assert data.overlap == "3 of 43 training documents are also in validation"
    assert data.overlap in capsys.readouterr().out


@pytest.mark.parametrize(
    "names", ["- - test", "- val test", "test/the_train_robbery test/a test/b"]
)
def test_held_out_files_alone_are_refused(tmp_path, names):
    with pytest.raises(UsageError, match=r"none to train on.\n.*--splits=pool"):
        samples.read(lay_out(tmp_path, names))


def test_an_empty_validation_split_is_refused_at_once(source):
    (source / "valid.jsonl").write_text("\n")
    with pytest.raises(UsageError, match="the validation split has no text"):
        samples.read(source)


def test_pooling_is_the_recipe_of_the_first_release(source, tmp_path):
    data = samples.run_prepare(source, tmp_path / "data", "--splits=pool")
    assert samples.stored_split(data) == samples.expected_split(TEST + TRAIN + VALIDATION)
    recipe = digest([f"--source={source} --tokenizer=bytes", "bytes"])
    for path in sorted(source.iterdir()):
        recipe = digest([recipe, str(path), file_version(path)])
    assert json.loads((tmp_path / "data/token_manifest.json").read_text())["recipe"] == recipe


@pytest.mark.parametrize("begin", [samples.run_prepare, samples.interrupt])
def test_pooled_work_is_neither_taken_for_kept_splits_nor_lost(source, tmp_path, begin):
    begin(source, tmp_path / "data", "--splits=pool")
    before = samples.contents(tmp_path / "data")
    with pytest.raises(UsageError, match="Add --splits=pool"):
        samples.run_prepare(source, tmp_path / "data")
    assert samples.contents(tmp_path / "data") == before


@pytest.mark.parametrize("checkpoint", [None, 2, 6])
def test_a_subset_takes_the_start_of_each_split(source, tmp_path, checkpoint):
    flag = "--max_tokens=4000"
    if checkpoint:
        samples.interrupt(source, tmp_path / "data", flag, checkpoint=checkpoint)
    data = samples.run_prepare(source, tmp_path / "data", flag)
    sizes = [(source / name).stat().st_size for name in ("valid.jsonl", "train.jsonl")]
    train, validation = samples.stored_split(data)
    assert (train, validation) == (TRAIN[: len(train)], VALIDATION[: len(validation)])
    assert (
        size(validation) <= 4000 * sizes[0] // sum(sizes) < size(VALIDATION[: len(validation) + 1])
    )
    assert size(train) <= 4000 - size(validation) < size(TRAIN[: len(train) + 1])
    assert not data.complete


def test_a_cut_in_validation_alone_is_remembered_across_a_pause(source, tmp_path):
    (source / "train.jsonl").write_text(samples.json_lines(TRAIN) + "\n" * 20_000)
    flag = f"--max_tokens={size(TRAIN + VALIDATION)}"
    samples.interrupt(source, tmp_path / "data", flag, checkpoint=6)
    data = samples.run_prepare(source, tmp_path / "data", flag)
    assert samples.stored_split(data)[0] == TRAIN and not data.complete
    assert samples.run_prepare(source, tmp_path / "all", "--max_tokens=1e6").complete
