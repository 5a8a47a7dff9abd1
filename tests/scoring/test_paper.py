import math
import re

import numpy as np
import pytest
import synthetic_runs as runs
from synthetic_runs import find, hit_at, score, write_trial

from timetrial.scoring.paper import curves, drawing, figures, formats


def axes_of(root, draw, *arguments):
    found = find(root)
    (axes,) = draw(found.workloads[0], *arguments, drawing.pens_of(found.optimizers)).axes
    return axes


@pytest.mark.parametrize(
    ("name", "in_latex", "in_markdown"),
    [
        ("a_b&c%#$", r"a\_b\&c\%\#\$", r"a\_b\&c%\#\$"),
        (r"\input{x}", r"\textbackslash{}input\{x\}", r"\\input{x}"),
        ("[1]*", "{[}1{]}{*}", r"\[1\]\*"),
        ("(a)", "{}(a)", "(a)"),
        ("<b>|", r"\textless{}b\textgreater{}\textbar{}", r"\<b\>\|"),
        ("a--b lr=1e-3 -2", "a-{}-b lr=1e-3 $-$2", "a--b lr=1e-3 -2"),
        ("é日", "éU+65E5", "é日"),
        ("a\nb", r"a\textbackslash{}nb", r"a\\nb"),
    ],
)
def test_a_name_stays_text_in_a_table(name, in_latex, in_markdown):
    tables = [formats.Table("title", ["entry", "x"], [[name, "1"]])]
    assert f"\\midrule\n{in_latex} & 1 \\\\\n\\bottomrule" in formats.latex(tables)
    assert f"| {in_markdown} | 1 |" in formats.markdown(tables)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_every_figure_is_a_vector_pdf_at_a_columns_width(tmp_path):
    for workload in ("lm", "$x^$"):
        for trial, rate in enumerate((1e-3, 1e-2, 1e-1), 1):
            point = {"rate": rate, "../$\\": f"${trial}^$", "fixed": 1}
            write_trial(
                tmp_path / "runs/_$a^$",
                hit_at(10 + trial),
                trial=trial,
                workload=workload,
                hyperparameters=point,
            )
    score(tmp_path / "runs", tmp_path / "out")
    pdfs = {path.stem: path.read_bytes() for path in (tmp_path / "out/figures").iterdir()}
    kinds = ("curves_steps", "curves_seconds", "tuning_rate", "tuning")
    assert set(pdfs) == {"profile", *(f"{w}_{kind}" for w in ("lm", "x") for kind in kinds)}
    for content in pdfs.values():
        assert re.search(rb"/MediaBox \[ 0 0 234 ", content)
        assert b"/Subtype /Image" not in content and b"/Type3" not in content
    page = (tmp_path / "out/report.html").read_text()
    assert page.count(">_$a^$</text>") == len(pdfs)


def test_an_optimizer_keeps_its_colour_and_a_mode_its_line(tmp_path):
    runs.write_grid(tmp_path, {"adamw": (300, 1), "mine": (200, 1)}, studies=1)
    pens = drawing.pens_of(find(tmp_path).optimizers)
    assert pens["mine_fp32"].color == pens["mine_bf16"].color != pens["adamw_bf16"].color
    assert pens["adamw_bf16"].dashes == pens["mine_bf16"].dashes != pens["mine_nudged"].dashes
    assert [label for label, _ in drawing.keys_of(pens)] == [
        "adamw",
        "mine",
        "fp32",
        "bf16",
        "nudged",
    ]


def test_the_median_curve_ends_with_the_first_study_and_keeps_a_diverged_one(tmp_path):
    write_trial(tmp_path, [(1, 14.0), (2, 12.0), (3, 9.0)])
    write_trial(tmp_path, [(1, 15.0), (2, 13.0), (3, 11.0), (4, 9.5)], study=1)
    write_trial(tmp_path, [(1, 11.0)], study=2, status="diverged")
    median, tail, _ = axes_of(tmp_path, curves.validation_figure, "step").lines
    assert median.get_xydata()[1:].tolist() == [[20, 13], [30, 11]]
    assert tail.get_xydata().tolist() == [[30, 11], [40, 9.5]]


def test_a_sweep_shows_every_trial_even_those_that_missed(tmp_path):
    for trial, (rate, seconds) in enumerate({1e-4: 30, 1e-3: 20, 1e-1: None}.items(), 1):
        runs.write_studies(tmp_path, [seconds], trial=trial, hyperparameters={"rate": rate})
    axes = axes_of(tmp_path, figures._tuning, "rate")
    reached, _, missed = axes.lines
    assert reached.get_xydata().tolist() == [[1e-4, 30], [1e-3, 20]]
    assert (list(missed.get_xdata()), axes.get_xscale()) == ([0.1], "log")
    assert axes.get_xlim()[1] > 0.1


def test_only_what_the_plugin_logged_is_shown_and_a_spike_survives(tmp_path):
    folder = write_trial(tmp_path, hit_at(10))
    rows = "".join(f"{step},,,{99 if step == 777 else 1},word\n" for step in range(2000))
    header = "global_step,score,validation/loss,grad_norm,note\n5,0.5,3.0,,\n"
    (folder / "measurements.csv").write_text(header + rows + "2000,,,12")
    found = find(tmp_path)
    series, notes = curves.read_logged(found.workloads[0])
    assert (list(series), notes) == (["grad_norm"], [])
    figure = curves.logged_figure(
        "grad_norm", series["grad_norm"], drawing.pens_of(found.optimizers)
    )
    shown = figure.axes[0].lines[0].get_ydata()
    assert len(shown) <= 400 and set(shown) == {1, 99}


@pytest.mark.parametrize("content", [b"", b"\xff\n", b"a,b\n1,2\n"])
def test_a_damaged_plugin_log_costs_only_its_figures(tmp_path, content):
    (write_trial(tmp_path, hit_at(10)) / "measurements.csv").write_bytes(content)
    series, (note,) = curves.read_logged(find(tmp_path).workloads[0])
    assert not series and "measurements.csv is not shown" in note


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("metric", ["seconds", "steps", "tokens", "loss"])
def test_any_mix_of_endings_gets_every_output(tmp_path, metric):
    rng = np.random.default_rng(len(metric))
    endings = [
        {},
        {},
        {},
        runs.PRUNED,
        *({"status": s} for s in ("diverged", "failed", "unfinished")),
    ]
    logs = [[], [(0.1, math.nan)], hit_at(10), hit_at(30, 25), runs.miss_until(99)]
    rules = {"a": {}, "b": {"rules__budget_steps": 990}, "c": {"rules__target": None}}
    for index, mode, workload, study in np.ndindex(2, 2, 3, 6):
        name = "abc"[workload]
        write_trial(
            tmp_path / f"runs/{index}_{mode}",
            logs[rng.integers(len(logs))],
            study=study,
            workload=name,
            submission__sha256=str(index) * 64,
            precision__mode=("fp32", "bf16")[mode],
            **rules[name],
            **endings[rng.integers(len(endings))],
        )
    score(tmp_path / "runs", tmp_path, f"--metric={metric}")
    assert not re.search(r"\b(nan|inf)\b", (tmp_path / "tables.md").read_text())
    assert not re.search(r">[^<]*\b(nan|inf)\b", (tmp_path / "report.html").read_text())


def test_a_colour_follows_the_name_and_no_two_share_one():
    alone = {name: drawing.colors_of([name])[name] for name in ("muon", "soap", "mine", "adamw")}
    assert drawing.colors_of(alone) == alone
    assert len(set(drawing.colors_of(f"name {n}" for n in range(16)).values())) == 16


def test_a_line_joins_the_points_that_differ_in_one_hyperparameter(tmp_path):
    points = [(rate, decay) for decay in (0, 1) for rate in (0.1, 0.3, 0.2)]
    for trial, (rate, decay) in enumerate(points, 1):
        own = {"hyperparameters": {"rate": rate, "decay": decay}, "trial": trial}
        runs.write_trial(tmp_path / "a", runs.hit_at(100 * rate + decay, value=runs.TARGET), **own)
    (sample,) = find(tmp_path).workloads[0].samples["seconds"].values()
    lines = list(figures._curves_along("rate", sample))
    assert lines == [([0.1, 0.2, 0.3], pytest.approx([10 + d, 20 + d, 30 + d])) for d in (0, 1)]
