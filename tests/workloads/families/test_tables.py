"""Every family that reads tables takes them as people save them, or names what is wrong."""

import csv
import io
import re
import shutil

import family_samples as samples
import pytest

from timetrial.common.errors import UsageError
from timetrial.runners import dispatch

FAMILIES = ("dlrm", "gnn", "translation", "conformer")


def saved(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def respelled(rows, pattern, new):
    return [rows[0], *([re.sub(f"^{pattern}$", new, cell) for cell in row] for row in rows[1:])]


FORMS = {
    "semicolons and decimal commas": lambda t: saved(
        respelled(t, r"(-?\d+)\.(\d+)", r"\1,\2"), ";"
    ),
    "a separator's hint": lambda t: "sep=;\n" + saved(t, ";"),
    "tabs": lambda t: saved(t, "\t"),
    "Windows": lambda t: "\ufeff" + saved(t, lineterminator="\r\n"),
    "all quoted": lambda t: saved(t, quoting=csv.QUOTE_ALL),
    "spaces": lambda t: saved(t).replace(",", ", "),
    "capitals": lambda t: saved([[name.upper() for name in t[0]], *t[1:]]),
    "a title": lambda t: "Results, as of March\n\n" + saved(t),
    "a padded title": lambda t: saved([["Results", *[""] * (len(t[0]) - 1)], *t]),
    "empty rows": lambda t: saved([*t[:9], [], [""] * len(t[0]), *t[9:], [""] * len(t[0])]),
    "an empty column": lambda t: saved([[*row, ""] for row in t]),
    "an index": lambda t: saved([["", *t[0]], *([n, *row] for n, row in enumerate(t[1:]))]),
    "a repeated header": lambda t: saved([*t[:9], t[0], *t[9:]]),
    "3.0 for 3": lambda t: saved(respelled(t, r"(\d+)", r"\1.0")),
    "True for 1": lambda t: saved(respelled(respelled(t, "1", "True"), "0", "FALSE")),
    "NA for nothing": lambda t: saved(respelled(t, "", "NA")),
}


def with_cell(rows, *edits):
    """Each edit is a row's number, and a pattern for its last cell."""
    rows = [list(row) for row in rows]
    for number, pattern in edits:
        rows[number][-1] = pattern.format(rows[number][-1])
    return "".join(",".join(row) + "\n" for row in rows)


FAULTS = {
    "an open quote": (lambda t: with_cell(t, (9, '"{}')), "line 10: invalid CSV"),
    "two stray quotes": (
        lambda t: with_cell(t, (9, '"{}'), (40, '{}"')),
        "line 10: a quote opens here and closes on line 41",
    ),
    "a stray comma": (lambda t: with_cell(t, (9, "{},x")), "line 10: the header has"),
    "another encoding": (
        lambda t: with_cell(t, (9, "{}é")).encode("latin-1"),
        "line 10 is not in UTF-8",
    ),
    "UTF-16": (lambda t: saved(t).encode("utf-16"), "line 1 is not in UTF-8"),
}


class Clean:
    def __init__(self, folder, family):
        self.family, self.folder = family, folder / "own"
        self.data = samples.opened(samples.workload(folder, family)).data
        self.tables = {}
        for path in self.folder.glob("*.?sv"):
            delimiter = "\t" if path.suffix == ".tsv" else ","
            self.tables[path.stem] = [
                *csv.reader(path.read_text().splitlines(), delimiter=delimiter)
            ]

    def again(self, folder, save=saved, **others):
        """The workload's file, with each table saved in that way, unless `others` has it."""
        shutil.copytree(self.folder, folder / "own", ignore=shutil.ignore_patterns("*.?sv"))
        for name, content in ({n: save(t) for n, t in self.tables.items()} | others).items():
            samples.write(folder / "own" / f"{name}.csv", content)
        return samples.workload(folder, self.family)


@pytest.fixture(scope="module", params=FAMILIES)
def clean(request, tmp_path_factory):
    return Clean(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("form", FORMS)
def test_another_saving_is_the_same_data(clean, tmp_path, form):
    data = samples.opened(clean.again(tmp_path, FORMS[form])).data
    assert data.fingerprint == clean.data.fingerprint


def test_columns_go_by_their_names(clean, tmp_path):
    file = clean.again(tmp_path, lambda table: saved([[*row[1:], row[0]] for row in table]))
    if clean.family == "dlrm":  # Its shops are numbered, so they could be numbers too.
        with pytest.raises(UsageError, match="hold numbers are: 'age', 'price', 'shop'"):
            samples.opened(file)
        file.write_text(f'{file.read_text()}numbers = ["age", "price"]\n')
    assert samples.opened(file).data.fingerprint == clean.data.fingerprint


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_line(clean, tmp_path, fault):
    save, message = FAULTS[fault]
    with pytest.raises(UsageError, match=f"train.csv, {message}"):
        samples.opened(clean.again(tmp_path, train=save(clean.tables["train"])))


def test_one_edited_target_changes_the_fingerprint(clean, tmp_path):
    rows = [list(row) for row in clean.tables["train"]]
    column = int(clean.family != "dlrm")
    rows[2][column] = rows[1][column]
    data = samples.opened(clean.again(tmp_path, train=saved(rows))).data
    assert data.fingerprint != clean.data.fingerprint


def test_parts_of_a_split_are_joined(clean, tmp_path):
    header, *rows = clean.tables["train"]
    parts = {"train": saved([header, *rows[:9]]), "train_2": saved([header, *rows[9:]])}
    assert samples.opened(clean.again(tmp_path, **parts)).data.fingerprint == clean.data.fingerprint


@pytest.mark.parametrize("name", ["train2", "train_test", "train_old"])
def test_no_file_joins_training_by_a_guess(clean, tmp_path, name):
    with pytest.raises(UsageError, match=name):
        samples.opened(clean.again(tmp_path, **{name: saved(clean.tables["validation"])}))


def test_prepare_shows_what_it_read_left_out_and_found_twice(clean, tmp_path, capsys):
    train, validation = clean.tables["train"], clean.tables["validation"]
    file = clean.again(tmp_path, train=saved(train + validation[5:7]), extra=saved(train))
    assert dispatch.main(["prepare", f"--workload={file}"]) == 0
    shown = capsys.readouterr()
    assert re.search(r"train 66, validation 16\..*\n  train: 66 \w+ in train.csv", shown.out)
    assert "in no split: extra.csv" in shown.err
    assert re.search(
        r"of 16 validation examples are also in training: validation.csv, line 6 ", shown.err
    )
