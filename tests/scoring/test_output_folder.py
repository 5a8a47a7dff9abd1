import os
import time

import pytest
import synthetic_runs as runs

from timetrial.common.storage import Folder
from timetrial.scoring import output_folder


def write(path, **contents):
    named = {name.replace("__", "/").replace("_", "."): text for name, text in contents.items()}
    return output_folder.write(Folder.at(path), {n: text.encode() for n, text in named.items()})


def held(path):
    files = (p for p in path.rglob("*") if p.is_file() and p.name != output_folder.LIST)
    return {str(file.relative_to(path)): file.read_bytes().decode("latin-1") for file in files}


def test_only_our_own_files_are_replaced_or_removed(tmp_path):
    (tmp_path / "tables.tex").write_text("mine")
    write(tmp_path, tables_tex="1", tables_md="1", figures__a_pdf="1", figures__b_pdf="1")
    (tmp_path / "tables.md").write_text("edited")
    (tmp_path / "figures/b.pdf").write_text("edited")
    (tmp_path / "figures/c.pdf").write_text("mine")
    names = write(tmp_path, tables_tex="2", tables_md="2")
    assert names == {"tables.tex": "tables.new.tex", "tables.md": "tables.new.md"}
    assert held(tmp_path) == {
        **{"tables.tex": "mine", "tables.new.tex": "2", "figures/c.pdf": "mine"},
        **{"tables.md": "edited", "tables.new.md": "2", "figures/b.pdf": "edited"},
    }
    (tmp_path / "tables.tex").unlink()
    write(tmp_path, tables_tex="3")
    assert {name for name in held(tmp_path) if "tables" in name} == {"tables.tex", "tables.md"}


def test_an_interrupted_writing_disowns_nothing(tmp_path, monkeypatch):
    write(tmp_path, a_csv="1", b_csv="1")
    real = Folder.write_bytes

    def until_b(folder, name, content):
        if name == "b.csv":
            raise KeyboardInterrupt
        real(folder, name, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "write_bytes", until_b)
        write(tmp_path, a_csv="2", b_csv="2")
    write(tmp_path, a_csv="3", b_csv="3")
    assert held(tmp_path) == {"a.csv": "3", "b.csv": "3"}


@pytest.mark.slow
def test_a_folder_from_before_the_list_is_written_again_but_for_its_edits(tmp_path, capsys):
    out = tmp_path / "paper"
    runs.write_studies(tmp_path / "old/a", [10], workload="gone")
    runs.score(tmp_path / "old", out)
    (out / output_folder.LIST).unlink()
    edited = (out / "tables.tex").read_text().replace("reached", "hits")
    (out / "tables.tex").write_text(edited)
    os.utime(out / "tables.tex", (time.time() + 1,) * 2)
    runs.write_studies(tmp_path / "new/a", [20])
    runs.score(tmp_path / "new", out)
    files = held(out)
    assert files.pop("tables.tex") == edited and "20.0" in files["tables.new.tex"]
    assert [name for name, text in files.items() if "gone" in name + text or ".new" in name] == [
        "tables.new.tex"
    ]
    assert "tables.tex is not as timetrial wrote it, so it is kept" in capsys.readouterr().err
