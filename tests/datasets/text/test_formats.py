"""CSV, JSON arrays, Markdown, Arrow, and how a format or an encoding is chosen."""

import csv
import gzip
import io
import json
import re

import data_samples as samples
import pytest
from data_samples import read, write

from timetrial.common.errors import UsageError
from timetrial.datasets.text.sources import text

pyarrow = pytest.importorskip("pyarrow")

TEXTS = [*samples.texts(30), 'He said: "a; b, c"\n\n\tand | left.', "NA", "007", " padded "]
RECORDS = [{"id": index, "text": document} for index, document in enumerate(TEXTS)]


def as_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows(rows)
    return file.getvalue()


TABLE = [["id", "Text"], *enumerate(TEXTS)]
CONTENTS = {
    "a.csv": as_csv(TABLE),
    "semicolons.csv": "sep=;\n" + as_csv(TABLE, delimiter=";") + ";\n",
    "quoted.csv": as_csv(TABLE, quoting=csv.QUOTE_ALL),
    "one_column.csv": as_csv([row[1:] for row in TABLE]),
    "joined.csv": as_csv(TABLE[:9]) + as_csv(TABLE[:1] + TABLE[9:]),
    "a.TSV": as_csv(TABLE, delimiter="\t"),
    "array.json": json.dumps(RECORDS, ensure_ascii=False),
    "indented.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps([None, *TEXTS], ensure_ascii=False),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "lines.json": samples.json_lines(TEXTS),
}


@pytest.mark.parametrize("name", CONTENTS)
def test_records_read_the_same_however_they_were_saved(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "PIECE_CHARS", 3)  # Values and characters straddle the chunks.
    content = CONTENTS[name]
    windows = "\ufeff\r\n" + content.replace("\n", "\r\n") + "\r\n \r\n"
    assert read(write(tmp_path / "folder" / name, content).parent) == TEXTS
    assert read(write(tmp_path / name, windows)) == TEXTS
    assert read(write(tmp_path / f"{name}.gz", gzip.compress(content.encode()))) == TEXTS
    for encoding in ("utf-8", "UTF-16", "utf-16-be", "gb18030"):
        assert read(write(tmp_path / name, windows.encode(encoding)), encoding=encoding) == TEXTS


@pytest.mark.parametrize("name", ["a.csv", "array.json"])
def test_a_long_document_is_read_whole(tmp_path, name):
    documents = ["a line, and\n" * 30_000, "short"]
    rows = as_csv([["text"], *zip(documents)])
    assert (
        read(write(tmp_path / name, rows if "csv" in name else json.dumps(documents))) == documents
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            'id,text\n1,"a\nb"\n2,one, two\n',
            "line 4: the header has 2 cells and this row 3",
        ),
        ("a.csv", "id,text\n\n1,one\ntwo\n", "line 4: the header has 2 cells and this row 1"),
        ("a.csv", "text\none, two\n", "line 2: the header has 1 cells and this row 2"),
        ("a.csv", 'id,text\n1,a\n2,"cut\n3,b\n', "line 3: invalid CSV"),
        ("a.csv", 'id,text\n1,"5 inch\n2,b\n3,tab 7"\n', "line 2: a quote opens here and closes"),
        ("a.tsv", 'text\tid\na\t"1\nb\t2"\n', "line 2: a quote opens here and closes on line 3"),
        ("a.csv", 'id,text\n1,"a" b\n', "line 2: invalid CSV"),
        ("a.csv", "\nid;body\n1;a\n", "line 2: the first row must name the columns"),
        ("a.csv", "text,text\na,b\n", "line 1: 2 columns are named 'text'"),
        ("a.csv", b"text\nfine\ncaf\xe9\n", "line 3: this is not UTF-8"),
        ("a.json", '[\n"a",\n"b"', "line 3: invalid JSON: the array needs"),
        ("a.json", '[\n"a",\n{"text": "cut', "line 3: invalid JSON (Unterminated"),
        ("a.json", '["a",\n]', "line 2: invalid JSON (Expecting value"),
        ("a.json", '["a"]\n["b"]', "line 2: invalid JSON: there is more"),
        ("a.json", "[" + '"a",\n' * 9000 + "7]", "line 9001: found int"),
        ("a.json", '[\n{"body": "a"}]', "line 2: no field 'text'"),
        ("a.json", '{\n"data": ["a"]}', "line 1: no field 'text'"),
        ("a.json", b'[\n"caf\xe9"]', "line 2: this is not UTF-8"),
        ("a.json", "[" * 100_000, "line 1: the JSON is nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_record_is_named(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=re.escape(f"{name}, {message}")):
        read(write(tmp_path / name, content))


def test_documents_whose_lines_have_commas_are_no_stray_quotes(tmp_path):
    documents = ["Dear Ann,\nyes, I came, and\nleft, late", "1,000 came\n2,000 left"]
    assert read(write(tmp_path / "a.csv", as_csv([TABLE[0], *enumerate(documents)]))) == documents


def test_the_size_limit_is_for_an_item_and_not_for_the_array(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_CHARS", 400)
    monkeypatch.setattr(text, "PIECE_CHARS", 8)
    assert read(write(tmp_path / "a.json", json.dumps(TEXTS))) == TEXTS
    with pytest.raises(UsageError, match="an item of over 400 characters"):
        read(write(tmp_path / "a.json", json.dumps(["x" * 2000])))


def test_the_encoding_is_the_decoders(tmp_path):
    path = write(tmp_path / "a.txt", b"caf\xe9 \x80")
    assert read(path, encoding="cp1252") == ["café €"]
    assert read(path, encoding="latin-1") == ["café \x80"]
    for encoding, message in {
        None: "not UTF-8 text.*--encoding",
        "ascii": "line 1: this is not ascii",
        "utf-16": "this is not utf-16",
        "hex": "not a text encoding",
        "utf-9": "not a text encoding",
    }.items():
        with pytest.raises(UsageError, match=message):
            read(path, encoding=encoding)


def test_other_options_make_another_data_set(tmp_path):
    path = write(tmp_path / "a.jsonl", samples.json_lines(samples.texts()))
    samples.run_prepare(path, tmp_path / "data")
    for flag in ("--encoding=latin-1", "--format=text"):
        with pytest.raises(UsageError, match="other inputs or options"):
            samples.run_prepare(path, tmp_path / "data", flag)


def test_blank_lines_are_not_gone_through_again_for_each_chunk(tmp_path, monkeypatch):
    sizes, cut = [], text._full_pieces
    monkeypatch.setattr(text, "_full_pieces", lambda held: sizes.append(len(held)) or cut(held))
    content = "One." + "\n" * 500_000 + "Two." + " \t\n" * 200_000
    assert read(write(tmp_path / "a.txt", content)) == ["One.", "Two."]
    assert sum(sizes) < len(content)


def folder_of(tmp_path, *names):
    """Each file's one document is its name."""
    forms = {".csv": "text\n{}\n", ".json": '["{}"]', ".jsonl": '{{"text": "{}"}}'}
    for path in (tmp_path / name for name in names):
        write(path, forms.get(path.suffix, "{}").format(path.name))
    return tmp_path


@pytest.mark.parametrize(
    ("names", "format", "expected"),
    [
        ("a.txt b.csv c.md d.json e.arrow train.bin f", None, "a.txt"),
        ("a.txt b.csv c.md d.json", "CSV", "b.csv"),
        ("a.txt b.csv c.md d.json", "markdown", "c.md"),
        ("a.jsonl d.json metadata.json", "json", "d.json"),
        ("a.txt b.csv c.md text8 LICENSE README.txt", "text", "a.txt c.md text8"),
        ("b.csv README.md dataset_info.json make.py", None, "b.csv"),
        ("a.txt README.txt LICENSE.txt", None, "a.txt"),
        ("b.csv README.txt", None, "b.csv"),
        ("README.md a.md b.markdown logo.png", None, "README.md a.md b.markdown"),
    ],
)
def test_which_files_of_a_folder_are_read(tmp_path, capsys, names, format, expected):
    assert read(folder_of(tmp_path, *names.split()), format=format) == expected.split()
    skipped = len(names.split()) - len(expected.split())
    assert f"skipped for their ending: {skipped}," in capsys.readouterr().err


def test_a_pattern_skips_the_same_kinds(tmp_path):
    assert read(folder_of(tmp_path, "a.txt", "b.csv", "c.md") / "*") == ["a.txt"]
    assert read(tmp_path / "*.csv", tmp_path / "*.md") == ["b.csv", "c.md"]


@pytest.mark.parametrize("name", ["export", "export.dat", "export.txt"])
def test_the_format_overrides_the_name(tmp_path, name):
    path = write(tmp_path / name, CONTENTS["a.csv"])
    assert read(path, format="csv") == read(tmp_path, format="csv") == TEXTS


@pytest.mark.parametrize(
    ("names", "source", "options", "message"),
    [
        ("a.pdf b.PDF c.docx README.md", "", {}, "holds 2 files like a.pdf, README.md, c.docx"),
        (".hidden.txt", "", {}, "holds no files, or only hidden ones"),
        ("a.txt a.jsonl", "", {}, "a.jsonl and a.txt may hold the same text"),
        ("a.txt a.txt.gz", "", {}, "a.txt and a.txt.gz may hold the same text"),
        ("a.csv b.md", "", {}, "Choose with --format=csv or --format=markdown"),
        ("text8", "text8", {}, "Name it with --format: text, markdown"),
        ("a.csv", "", {"format": "cvs"}, "Did you mean 'csv'"),
        ("a.py b.txt", "", {"format": "tokens"}, "no files to read"),
        ("a.parquet", "", {"encoding": "cp1252"}, "--encoding doesn't apply to Parquet"),
    ],
)
def test_a_source_that_is_unclear_says_what_it_holds(tmp_path, names, source, options, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(folder_of(tmp_path, *names.split()) / source, **options)


def write_arrow(path, documents, new=pyarrow.ipc.new_stream):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.table({"id": range(len(documents)), "text": documents})
    with new(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return path


def save_to_disk(folder, documents):
    """The layout of datasets 5.2, with what a later `map` and an earlier save leave behind."""
    names = [f"data-0000{index}-of-00002.arrow" for index in range(2)]
    write_arrow(folder / names[0], documents[:10])
    write_arrow(folder / names[1], documents[10:])
    for name in ("cache-dd2744d078e29e23.arrow", "data-00000-of-00001.arrow"):
        write_arrow(folder / name, ["stale"])
    state = {"_data_files": [{"filename": name} for name in names], "_split": None}
    write(folder / "state.json", json.dumps(state, indent=2))
    write(folder / "dataset_info.json", json.dumps({"citation": ""}, indent=2))
    return folder


def test_a_saved_data_set_is_its_listed_shards(tmp_path, capsys):
    folder = save_to_disk(tmp_path, TEXTS)
    assert read(folder) == read(folder / "*") == read(folder, format="arrow") == TEXTS
    assert "skipped" not in capsys.readouterr().err
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UsageError, match=r"data-00001-of-00002\.arrow is missing"):
        read(folder)


def test_a_saved_dictionary_keeps_its_splits(tmp_path, capsys):
    names = ["train", "validation", "test", "dev"]
    documents = {name: samples.texts(20, seed) for seed, name in enumerate(names)}
    for name in names:
        save_to_disk(tmp_path / "saved" / name, documents[name])
    write(tmp_path / "saved/dataset_dict.json", json.dumps({"splits": names}))
    data = samples.run_prepare(tmp_path / "saved", tmp_path / "data")
    assert samples.stored_split(data) == (documents["train"], documents["validation"])
    assert re.search("saved/dev/.* and 3 more, left out", capsys.readouterr().err)
    assert read(tmp_path / "saved/dev") == documents["dev"]

    (tmp_path / "saved/validation").rename(tmp_path / "moved")
    with pytest.raises(UsageError, match=r"validation/state\.json"):
        read(tmp_path / "saved")


@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_an_arrow_file_is_read_to_its_end_or_refused(tmp_path, new):
    path = write_arrow(tmp_path / "a.arrow", TEXTS, new)
    assert read(path) == TEXTS
    whole = path.read_bytes()
    between_batches = write_arrow(tmp_path / "b.arrow", TEXTS[:7]).read_bytes()[:-8]
    for damaged in (whole[:-20], between_batches, b"", b"not Arrow at all"):
        with pytest.raises(UsageError, match=r"can't read .*a\.arrow"):
            read(write(path, damaged))
