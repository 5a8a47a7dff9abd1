import collections
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import trials
from trials import ROOT

from timetrial.datasets.text.shards import open_dataset

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.slow
def test_the_walkthrough_runs_as_written(tmp_path, sotu_data):
    (tmp_path / "my_text").mkdir()
    stream = open_dataset(str(sotu_data / "sotu")).train
    for number, window in enumerate(stream.windows(range(100), 10_000)):
        text = bytes(window.tolist()).decode(errors="ignore")
        (tmp_path / "my_text" / f"{number}.txt").write_text(text, encoding="utf-8")
    ran = subprocess.run(
        ["bash", "-euc", "\n".join(blocks("walkthrough.md", "sh"))],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr

    report = tmp_path / "experiments" / "paper_report"
    rows = trials.rows(report, "results.csv")
    assert collections.Counter((row["label"], row["precision"]) for row in rows) == {
        (label, mode): 4 for label in ("AdamW", "Signum (ours)") for mode in ("fp32", "bf16")
    }
    assert all(1 < float(row["median"]) < 4 for row in rows)
    assert all(float(row["speedup"]) > 0 for row in rows if row["optimizer"] == "signum")
    stored = [*tmp_path.glob("experiments/paper/**/result.json")]
    assert ran.stdout.count("Trained to the budget") == len(stored) >= 16 * 7
    assert "Signum (ours)" in (report / "tables.tex").read_text()
    assert "update, RMS" in (report / "report.html").read_text()
    assert "warning: the diagnostics" not in ran.stderr


def test_the_own_workload_example_reaches_its_target(lab):
    (lab.path / "tiny.py").write_text(*blocks("own_workload.md", "python"))
    flags = {"precision": "bf16", "batch_size": None, "max_global_steps": 300}
    assert lab.run("pytorch", workload=lab.path / "tiny.py", **flags) == 0
    assert trials.result(lab.trial("pytorch"))["status"] == "reached"


@pytest.mark.slow
def test_the_python_example_runs(tmp_path, sotu_data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,), names = blocks("python.md", "python"), {}
    exec(example.replace("budget_steps=100", f"budget_steps=3, data_dir={str(sotu_data)!r}"), names)
    assert names["result"]["status"] == "completed"


def test_the_api_example_runs():
    (example,) = blocks("api.md", "python")
    names = {}
    exec(example, names)
    assert names["workload"].precision.mode == "bf16"


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.+)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
