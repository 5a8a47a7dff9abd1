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
    scored = trials.rows(tmp_path / "report", "scores.csv")
    assert {row["submission"] for row in scored} == {"adamw_fp32", "muon_fp32"}
    assert "muon_fp32" in (tmp_path / "report" / "report.html").read_text()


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
