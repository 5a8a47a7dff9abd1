"""The precision study of the modes below bf16, and of the optimizer's formats."""

import pytest
import synthetic_runs as runs

from timetrial.scoring import precisions, wording
from timetrial.scoring.paper import drawing, tables
from timetrial.workloads import execution, precision

STATE, KAHAN = "fp32 + 8bit state", "fp32 + bf16_kahan weights"


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    runs.write_formats(root, {"adamw": {"nvfp4": 1.2}, "mine": {"fp32_state_8bit": 1.1}})
    return runs.find(root)


def effects_of(found, name):
    return {one.mode: one for one in found.workloads[0].effects if one.optimizer.name == name}


def test_scoring_knows_every_format_that_can_be_run():
    assert set(precision.MODES) <= set(precisions.MODES)
    for flag, choices in execution.OPTIMIZER_FORMATS.items():
        assert set(choices) == set(precisions.FORMATS[flag])


def test_each_format_has_its_cost_and_its_interaction(found):
    mine = effects_of(found, "mine")
    assert list(mine) == ["fp16", "fp8", "mxfp8", "nvfp4", "fp32 + bf16 state", STATE, KAHAN]
    assert mine[STATE].changes["steps"].is_paired
    assert 1 / mine[STATE].changes["steps"].speedup == pytest.approx(1.1, abs=0.01)
    verdicts = {m: wording.verdict(one.interactions["steps"], True) for m, one in mine.items()}
    assert (verdicts[STATE], verdicts["nvfp4"]) == ("costs more", "costs less")
    assert verdicts[KAHAN].startswith("the same")


def test_what_is_emulated_gets_no_verdict_in_seconds(found):
    doubts = {m: one.changes["seconds"].doubt for m, one in effects_of(found, "adamw").items()}
    emulated = ("fp8", "mxfp8", "nvfp4", KAHAN)
    assert doubts == {mode: f"{mode} is emulated" * (mode in emulated) for mode in doubts}


def test_the_bytes_saved_are_beside_the_loss_and_skipped_steps_beneath(found):
    costs = tables.precision_study(found, found.workloads[0])[0]
    sizes = {row[1].removesuffix(" vs fp32"): row[-3:] for row in costs.rows}
    assert sizes[STATE] == ["2.00 MB", "6.00 MB (75%)", "0 B"]
    assert sizes[KAHAN] == ["10.0 MB", "-2.00 MB (-25%)", "2.00 MB"]
    assert sizes["fp32 + bf16 state"] == ["-", "-", "0 B"]
    assert "skipped 3 of the steps in a trial of mine_fp16." in " ".join(costs.notes)


def test_every_format_has_a_pen_of_its_own(found):
    pens = drawing.pens_of(found.optimizers).values()
    assert len({(pen.color, pen.dashes) for pen in pens}) == len(pens) == 16
    assert len({(pen.color, pen.dots["marker"]) for pen in pens}) == 16


def test_formats_in_one_folder_are_labelled_and_never_pooled(tmp_path):
    for study, changes in enumerate(
        (
            {},
            {"execution__state_precision": "fp32"},
            {"execution__state_precision": "8bit"},
            {"precision__own_bf16_weights": True},
        )
    ):
        runs.write_trial(tmp_path / "mine", runs.hit_at(10), study=study, **changes)
    board = runs.load(tmp_path)
    assert {entry.name: len(entry.results["lm"].studies) for entry in board.entries} == {
        "mine [precision: fp32]": 2,
        f"mine [precision: {STATE}]": 1,
        "mine [precision: fp32 + own bf16 weights]": 1,
    }
    assert "the plug-in cast the weights to bf16 by itself" in runs.warnings_of(board)
