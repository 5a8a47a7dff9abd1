"""Workloads other than the language model: metrics that rise or fall, to any target."""

import json
import math

import pytest
import synthetic_runs as runs
from synthetic_runs import load, only_result, read_table, score, user_workload, write_trial

from timetrial.common.errors import UsageError
from timetrial.scoring.paper import curves, drawing

RISING = [(1, 0.1), (2, 0.85), (3, 0.9), (4, 0.95), (5, 0.8)]
CURVES = [
    (True, 0.9, [0.1, 0.85, 0.9, 0.95]),
    (True, 0, [-9e5, -4e5, 2e4, 3e4]),
    (True, -20, [-90, -21, -19, -5]),
    (False, 0, [3, 0.5, 0, -1]),
    (False, -1.5, [0, -1, -2, -3]),
    (False, 1e-6, [1, 3e-6, 9e-7, 1e-7]),
]


def write_curve(folder, higher, target, values):
    write_trial(folder, list(enumerate(values, 1)), **user_workload("Mine", higher, target))


@pytest.mark.parametrize(("higher", "target", "values"), CURVES)
def test_the_record_gives_the_direction_and_any_target(tmp_path, higher, target, values):
    write_curve(tmp_path, higher, target, values)
    result = only_result(load(tmp_path))
    ((low, high),) = runs.brackets(result)
    assert 2 <= low < high <= result.time_sec == 3 and result.is_standard
    assert result.trials[0].best_value == values[-1]


@pytest.mark.parametrize(("higher", "target", "values"), CURVES)
def test_a_plot_shows_the_approach_to_the_target(tmp_path, higher, target, values):
    write_curve(tmp_path, higher, target, values)
    found = runs.find(tmp_path)
    (axes,) = curves.validation_figure(
        found.workloads[0], "step", drawing.pens_of(found.optimizers)
    ).axes
    low, high = axes.get_ylim()
    shown = values[1:]
    assert low < min(shown) < target < max(shown) < high
    assert high - low < 1.5 * (max(shown) - min(shown))
    assert list(axes.lines[0].get_ydata()[1:]) == shown


def test_names_that_differ_in_case_are_two_metrics(tmp_path):
    for name, hit in (("F1", 1), ("f1", 2)):
        folder = write_trial(tmp_path / name, [], status="unfinished", **user_workload(name))
        log = "score,validation/F1,validation/f1\n1,0.95,0.1\n2,0.95,0.95\n"
        (folder / "eval_measurements.csv").write_text(log)
        assert only_result(load(tmp_path / name)).time_sec == hit


@pytest.mark.parametrize(
    "other", [{"sha256": "e" * 64}, {"name": "recall"}, {"higher_is_better": False}]
)
def test_other_files_and_metrics_are_other_problems(tmp_path, other):
    write_trial(tmp_path, RISING, **user_workload())
    write_trial(tmp_path, RISING, study=1, **user_workload(**other))
    board = load(tmp_path)
    assert len(board.columns) == 2
    assert "counts as 2 workloads" in runs.warnings_of(board)


def test_a_file_that_was_moved_is_the_same_problem(tmp_path):
    moved = {"workload__file": {"path": "elsewhere.py", "sha256": "f" * 64}}
    write_trial(tmp_path, RISING, **user_workload())
    write_trial(tmp_path, RISING, study=1, **user_workload() | moved)
    assert len(only_result(load(tmp_path)).studies) == 2


def test_a_record_without_a_metric_pools_with_one_that_names_perplexity(tmp_path):
    named = {"workload__metric": {"name": "ppl", "higher_is_better": False}}
    write_trial(tmp_path, runs.hit_at(10))
    write_trial(
        tmp_path, runs.hit_at(20), study=1, workload__family="lm", workload__file=None, **named
    )
    assert only_result(load(tmp_path)).time_sec == 15


def test_a_trial_that_only_started_is_a_miss_in_its_metrics_column(tmp_path):
    options = user_workload("reward", target=0)
    write_trial(tmp_path / "alive", [(1, -1), (2, 1)], **options)
    folder = tmp_path / "dead/digits_jax/trial_1"
    folder.mkdir(parents=True)
    note = {"workload": "digits", "target": 0, "metric": options["workload__metric"]}
    (folder / "started.json").write_text(json.dumps(note))
    board = load(tmp_path)
    (column,) = board.columns
    assert [result.time_sec for _, result in board.on(column)] == [2, math.inf]


def test_a_targets_file_takes_the_direction_from_the_records(tmp_path):
    write_trial(tmp_path / "runs/a", RISING, **user_workload("F1"))
    runs.write_bare_log(tmp_path / "runs/b", runs.metric_log_text(RISING, "F1"), workload="digits")
    fields = {"target_metric_name": "F1", "validation_target_value": 0.8}
    (tmp_path / "t.json").write_text(json.dumps({"workloads": {"digits": fields}}))
    score(tmp_path / "runs", tmp_path, f"--workload_targets={tmp_path / 't.json'}")
    table = read_table(tmp_path / "time_to_targets.csv")
    assert {name: min(row.values()) for name, row in table.items()} == {"a": 2, "b": 2}


@pytest.mark.parametrize("stated", [{"name": "F1"}, {"name": "F1", "higher_is_better": "false"}])
def test_a_record_without_a_clear_direction_is_refused(tmp_path, stated):
    write_trial(tmp_path, RISING, status="unfinished", workload__metric=stated)
    with pytest.raises(UsageError, match="is damaged"):
        load(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["accuracy", "精度"])
def test_the_report_counts_examples_and_shows_the_share_in_the_mode(tmp_path, capsys, name):
    for mode, share in (("fp32", 1), ("tf32", None), ("bf16", 0.99996)):
        changes = {"precision__mode": mode, "precision__share_in_mode": share}
        write_trial(tmp_path / "runs" / mode, RISING, **user_workload(name), **changes)
    score(tmp_path / "runs", tmp_path, "--metric=tokens")
    printed = "".join(capsys.readouterr()).replace(str(tmp_path), "")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"examples to validation {name} >= 0.9," in printed
    for part in (">Examples<", "Examples/s", "training examples", "validation examples: 64"):
        assert part in page
    for word in ("token", "window", "perplexity", "validation ppl"):
        assert word not in (page + printed).lower().replace("_curves_tokens.pdf", "")
    assert page.count("of multiplications") == 2
    assert "100% of multiplications" in page and "99.9% of multiplications" in page
