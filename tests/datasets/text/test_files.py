import bz2
import gzip
import json
import lzma
import re

import data_samples as samples
import pytest
from data_samples import read, write
from hypothesis import given
from hypothesis import strategies as st

from timetrial.common.errors import UsageError
from timetrial.datasets.text.sources import source, text

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

TEXTS = samples.texts(20)
LINES = samples.json_lines(TEXTS)
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}
SAVED_FORMS = {
    "clean": lambda content: content,
    "bom": lambda content: "\ufeff" + content,
    "crlf": lambda content: content.replace("\n", "\r\n"),
    "cr": lambda content: content.replace("\n", "\r"),
    "trailing spaces": lambda content: content.replace("\n", " \t\n"),
    "no last newline": lambda content: content.rstrip("\n"),
    "blank lines around": lambda content: f"\n \n{content}\n\t\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_read_the_same_however_they_were_saved(tmp_path, form):
    save = SAVED_FORMS[form]
    assert read(write(tmp_path / "A.JSONL", save(LINES))) == TEXTS
    assert read(write(tmp_path / "a.Txt", save("  One.\n\nTwo.\n"))) == ["  One.\n\nTwo."]

    book = "\n\n".join(samples.texts(2000)) + "\n"
    pieces = read(write(tmp_path / "book.txt", save(book)))
    assert pieces == read(write(tmp_path / "clean.txt", book))
    assert "\n\n".join(pieces) + "\n" == book
    assert all(2048 <= len(piece) <= 4096 for piece in pieces[:-1]) and len(pieces) > 10


def test_a_text_without_paragraphs_is_cut_at_lines_or_words(tmp_path):
    for gap, joint in (("\n", "\n"), (" ", ""), ("", "")):
        content = gap.join(["seventy"] * 9000)
        pieces = read(write(tmp_path / "a.txt", content))
        assert joint.join(pieces) == content and len(pieces) > 3
        assert not gap or all(piece.endswith("seventy") for piece in pieces)


@given(st.text("ab \n", max_size=300))
def test_cutting_loses_only_white_space(tmp_path_factory, content):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "PIECE_CHARS", 8)
        pieces = list(text.read_text(write(tmp_path_factory.getbasetemp() / "cut.txt", content)))
    assert "".join("".join(pieces).split()) == "".join(content.split())
    assert max(map(len, pieces)) <= 8


def test_json_lines_keep_their_text_exactly(tmp_path):
    documents = [" a\r\nb\u2028c\x85 \n", "\0", "\U0001f600"]
    nested = "[" * 500 + "]" * 500
    content = (
        f'{samples.json_lines(documents)}\n{{"text": null}}\n\ufeff{{"Text": "cased"}}\n'
        f'{{"TEXT": "no", "text": "exact", "meta": {nested}}}\n{json.dumps({"text": documents[2]})}'
    )
    assert read(write(tmp_path / "a.jsonl", content)) == [
        *documents,
        "cased",
        "exact",
        "\U0001f600",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "invalid JSON at column"),
        (b'{"text": "a"},', "invalid JSON at column 14"),
        (b'["a"]', "found list"),
        (b'{"body": "a"}', "no field 'text'. Choose one with --text_field from: 'body'"),
        (b'{"Text": "a", "TEXT": "b"}', "no field 'text'"),
        (b'{"text": 7}', "the text field holds int"),
        (b'{"text": "caf\xe9"}', "this is not UTF-8"),
        (b'{"text": "half \\ud83d"}', "the text is not valid UTF-8"),
        pytest.param(b"[" * 100_000, "the JSON is nested too deeply", id="deep"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line, message):
    path = write(tmp_path / "a.jsonl", b'{"text": "fine"}\r\n\r\n' + line + b"\n")
    with pytest.raises(UsageError, match=re.escape(f"{path}, line 3: {message}")):
        read(path)


def test_the_size_limits_are_errors_and_not_cuts(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", samples.json_lines(["x" * 100]))
    monkeypatch.setattr(source, "MAX_DOCUMENT_CHARS", 99)
    with pytest.raises(UsageError, match="line 1: the document has over 99 characters"):
        read(path)
    monkeypatch.setattr(text, "MAX_LINE_CHARS", 50)
    with pytest.raises(UsageError, match="line 1: the line has 50 characters or more"):
        read(path)


@pytest.mark.parametrize(
    ("encoding", "line"), [("cp1252", 40_001), ("utf-16", 1), ("utf-16-le", 1)]
)
def test_another_encoding_is_refused(tmp_path, encoding, line):
    path = write(tmp_path / "a.txt", ("plain\n" * 40_000 + "café").encode(encoding))
    with pytest.raises(UsageError, match=f"line {line}: this is not UTF-8"):
        read(path)


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_compressed_files_are_read_to_their_end_or_refused(tmp_path, ending):
    packed = COMPRESSORS[ending](LINES.encode())
    assert read(write(tmp_path / f"a.json.{ending.upper()}", packed * 2)) == TEXTS * 2
    assert read(write(tmp_path / f"a.txt.{ending}", packed)) == [LINES.rstrip()]
    for damaged in (packed[:-5], packed + packed[:40], b"not compressed at all"):
        with pytest.raises(UsageError, match=r"can't read .*b\.txt"):
            read(write(tmp_path / f"b.txt.{ending}", damaged))


@pytest.mark.parametrize("kind", ["string", "large_string", "binary", "dictionary"])
def test_parquet_columns(tmp_path, kind):
    column = pyarrow.array([*TEXTS, None])
    column = column.dictionary_encode() if kind == "dictionary" else column.cast(kind)
    path = tmp_path / "a.PARQUET"
    parquet.write_table(pyarrow.table({"id": range(21), "Body": column}), path, row_group_size=7)
    assert read(path, field="body") == TEXTS


def test_bad_parquet_files_are_named(tmp_path):
    path = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.table({"id": [1, 2], "raw": [b"fine", b"\xff"]}), path)
    for field, message in {
        "text": "a.parquet: no field 'text'.*'id', 'raw'",
        "id": "a.parquet, row 1: the text field holds int",
        "raw": "a.parquet, row 2: the text is not valid UTF-8",
    }.items():
        with pytest.raises(UsageError, match=message):
            read(path, field=field)
    with pytest.raises(UsageError, match=r"a\.parquet: .*magic bytes"):
        read(write(path, path.read_bytes()[:-9]))


def test_folders_and_patterns(tmp_path, monkeypatch, capsys):
    root = tmp_path / "texts [v2]"
    for name in ("b.txt", "a.txt", "deep/c.txt", ".hidden.txt", ".git/d.txt", "README.md"):
        write(root / name, name)
    write(root / "info.json", '{"text": "info"}')
    (root / "deep/loop").symlink_to(root)
    (root / "linked").symlink_to(write(tmp_path / "elsewhere/e.txt", "e.txt").parent)
    assert read(root) == ["a.txt", "b.txt", "deep/c.txt", "e.txt"]
    assert "skipped for their ending: 2" in capsys.readouterr().err

    monkeypatch.chdir(root)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read("b.txt", "*.txt", "*.json", "~/else*/**") == ["b.txt", "a.txt", "info", "e.txt"]
    assert read("README.md") == read("*.md") == ["README.md"]


def test_files_with_no_text_are_reported(tmp_path, capsys):
    for name, content in {"a.txt": "text", "b.txt": " \n", "c.jsonl": ""}.items():
        write(tmp_path / name, content)
    assert read(tmp_path) == ["text"]
    assert f"no text: 2, such as {tmp_path / 'b.txt'}" in capsys.readouterr().err
