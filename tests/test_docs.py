import collections
import os
import re
import subprocess
import sys
import tomllib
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

    written = tomllib.loads((tmp_path / "my_lm_calibrated.toml").read_text())
    at_target = [
        float(row["validation/ppl"])
        for trial in sorted(tmp_path.glob("experiments/calibrate_my_lm/study_*/*/trial_1"))
        for row in trials.rows(trial)
        if row["global_step"] == "150"
    ]
    assert written["calibration"]["ppl_at_target_step"] == pytest.approx(at_target, abs=1e-4)
    assert len(set(at_target)) == 3
    assert max(at_target) <= written["target"] < 1.01 * max(at_target) < 30
    assert written["data"]["dir"] == "my_tokens"
    scored = trials.rows(tmp_path / "paper", "trials.csv")
    assert collections.Counter(row["entry"] for row in scored) == {
        f"{name}_{mode}": 6 for name in ("adamw", "signum") for mode in ("fp32", "bf16", "nudged")
    }
    assert not [row for row in scored if "shared" in row["non_standard"]]
    assert {float(row["steps"]) for row in scored} == {200}
    assert "signum" in (tmp_path / "paper" / "tables.tex").read_text()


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
