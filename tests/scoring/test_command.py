import html.parser
import math
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import pytest
import synthetic_runs as runs
from synthetic_runs import hit_at, read_table, score, write_studies, write_trial

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, pieces = set(), [], []
        self.handle_data = pieces.append
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]


@pytest.mark.skipif(
    not os.environ.get("TIMETRIAL_LEADERBOARD"), reason="TIMETRIAL_LEADERBOARD is not set"
)
def test_the_published_leaderboard_is_reproduced(tmp_path):
    folder = Path(os.environ["TIMETRIAL_LEADERBOARD"])
    score(folder / "logs", tmp_path, f"--workload_targets={folder / 'workload_targets.json'}")
    for name in ("scores.csv", "time_to_targets.csv"):
        ours, published = read_table(tmp_path / name), read_table(folder / name)
        assert len(published) == 17
        assert ours == {row: pytest.approx(v, rel=0, abs=1e-9) for row, v in published.items()}
        assert list(ours["muon"]) == list(published["muon"])


@pytest.mark.slow
def test_many_workloads_are_printed_a_few_across(tmp_path, capsys):
    for number in range(7):
        write_studies(tmp_path / "runs/adamw", [41 + number], workload=f"w{number}")
    score(tmp_path / "runs", tmp_path)
    printed = capsys.readouterr().out
    found = [re.findall(r"\bw\d\b|\b4\d\.0\b", line) for line in printed.splitlines()]
    assert [" ".join(cells) for cells in found if cells] == [
        *("w0 w1 w2", "41.0 42.0 43.0"),
        *("w3 w4 w5", "44.0 45.0 46.0"),
        *("w6", "47.0"),
    ]
    assert printed.count("framework") == 1


def test_three_studies_give_tables_and_a_report(tmp_path, capsys):
    write_studies(tmp_path / "runs/adamw", [40, 50, 60])
    write_studies(tmp_path / "runs/adamw_bf16", [19, 20, 21], precision__mode="bf16")
    write_studies(tmp_path / "runs/sgd", [90, None, None], submission__sha256="b" * 64)
    score(tmp_path / "runs", tmp_path)

    times = (tmp_path / "time_to_targets.csv").read_text()
    assert times == "submission,lm\nadamw,50.0\nadamw_bf16,20.0\nsgd,inf\n"
    scores = {name: row["score"] for name, row in read_table(tmp_path / "scores.csv").items()}
    assert scores == pytest.approx({"adamw_bf16": 1, "adamw": 0.5, "sgd": 0})
    printed = capsys.readouterr()
    assert "2.50x faster (1.85 to 3.34, 90%; differs in precision)" in printed.out
    assert "39.0 to 60.0 (75%)" in printed.out
    assert not printed.err

    page = Page(tmp_path / "report.html")
    for expected in (
        "differs in precision 20.0 19.0 to 21.0 2.50x faster 1.85 to 3.34 (90% confidence)",
        "3 studies; 2 trials out of time miss 90.0 to miss",
        "1 of 3 studies miss over 89.0",
        "500 400 to 600 baseline 50,000 40,000 to 60,000 baseline",
        "Steps to target, interpolated",
        "Precision modes",
        "adamw bf16 vs fp32 2.50x (1.85 to 3.34) faster",
        "training time (s)",
        "target 10",
    ):
        assert expected in page.text
    assert all(link.startswith("#") for link in page.links)


def test_a_marked_entry_is_shown_as_such_wherever_it_is_named(tmp_path, capsys):
    write_studies(tmp_path / "runs/honest", [40, 50, 60])
    write_studies(tmp_path / "runs/warm", [10, 20, 30], non_standard=["the weights changed"])
    score(tmp_path / "runs", tmp_path, "--baseline=warm")
    lines = capsys.readouterr().out.splitlines()
    for name, is_marked in (("honest", False), ("warm", True)):
        rows = [line for line in lines if line.split()[:1] == [name]]
        assert rows and all(("non-standard" in row) == is_marked for row in rows)
    page = Page(tmp_path / "report.html").text
    assert "comparisons are with warm (non-standard)" in page and "the weights changed" in page
    assert "non-standard" not in (tmp_path / "time_to_targets.csv").read_text()


def test_one_trial_each_claims_no_confidence(tmp_path, capsys):
    write_trial(tmp_path / "runs/adamw_a", hit_at(40), study=None, framework="pytorch")
    write_trial(tmp_path / "runs/adamw_b", hit_at(20), study=None, precision__mode="bf16")
    score(tmp_path / "runs", tmp_path, "--baseline=adamw_b")
    assert "0.50x not resolved (under 3 studies" in capsys.readouterr().out
    page = Page(tmp_path / "report.html")
    assert "% confidence" not in page.text
    assert "Precision modes" in page.text and "Precision study" not in page.text


@pytest.mark.filterwarnings("error")
def test_names_stay_text(tmp_path, capsys):
    names = ["<script>alert(1)", r"$\frac{a$", "=1+1", '@a,"b"', "_日本語", "{{ 7 }}", "-x\x1b[2J"]
    for name in names:
        write_trial(
            tmp_path / "runs" / name,
            hit_at(10),
            workload="+<i>$^$",
            devices__kind="<img src=x>",
            non_standard=["<iframe>"],
        )
    score(tmp_path / "runs", tmp_path)
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "img", "iframe"}
    assert all(name in page.text for name in [*names[:-1], "+<i>$^$"])
    assert "\x1b" not in "".join(capsys.readouterr())
    table = read_table(tmp_path / "time_to_targets.csv")
    assert table["'=1+1"] == table['\'@a,"b"'] == table[r"'-x\x1b[2J"] == {"'+<i>$^$": 10}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("evals", [[], [(0, 9.0)], [(1, 1e300), (2, math.inf), (3, math.nan)]])
def test_degenerate_runs_get_a_report(tmp_path, evals):
    write_trial(tmp_path / "runs/a", evals)
    write_trial(tmp_path / "runs/b", evals, precision__mode="bf16")
    score(tmp_path / "runs", tmp_path)
    reached = len(evals) == 1
    assert read_table(tmp_path / "scores.csv")["b"]["score"] == pytest.approx(int(reached))
    assert f"{int(reached)} of 1" in Page(tmp_path / "report.html").text


def test_urls_work_for_input_and_output(tmp_path):
    write_studies(tmp_path / "a", [10])
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(str(tmp_path), f"{url}/runs", recursive=True)
    score(f"{url}/runs", f"{url}/out")
    assert Folder.at(url).read_bytes("out/time_to_targets.csv") == b"submission,lm\na,10.0\n"


def test_mistakes_get_a_short_message_and_write_nothing(tmp_path):
    runs.write_bare_log(tmp_path / "bare", runs.log_text(hit_at(10)))
    write_trial(tmp_path / "no_target", hit_at(10), rules__target=None)
    write_trial(tmp_path / "good", hit_at(10))
    other = tmp_path / "targets.json"
    other.write_text(
        '{"workloads": {"lm2": {"target_metric_name": "ppl", "validation_target_value": 1}}}'
    )
    for root, flag, cause in [
        ("missing", "--", "is missing, empty or a file"),
        ("bare", "--", "pass --workload_targets"),
        ("bare", f"--workload_targets={other}", "unknown workload 'lm'"),
        ("bare", f"--workload_targets={other}x", "can't read"),
        ("no_target", "--metric=steps", "needs a target.*--metric=loss"),
        ("good", "--metric=step", "Did you mean 'steps'"),
        ("good", "--same_within=-1", "is a percentage"),
        ("good", "--same_within=nan", "is a percentage"),
        ("good", "--baseline=god", "Did you mean 'good'"),
        ("good", "--output_dir=", "missing --output_dir"),
        ("good", f"--output_dir={other}", "can't write"),
    ]:
        with pytest.raises(UsageError, match=cause) as error:
            score(tmp_path / root, tmp_path / "out", flag)
        assert str(error.value).count("\n") <= 1
    assert not (tmp_path / "out").exists()


def test_scoring_imports_no_framework():
    code = (
        "import sys, timetrial.scoring.command, timetrial.scoring.outputs\n"
        "assert not {'torch', 'jax', 'timetrial.workloads', 'timetrial.runners'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
