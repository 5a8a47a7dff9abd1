"""Judges what `worker` left for a case: its values, its resume and its record."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.benchmarks.gpu_check.cases import RESUMED_AT, STEPS, Case
from timetrial.workloads import family

_Arrays = Mapping[str, np.ndarray]
#: The largest relative distances from the CPU's fp32, of gradients and updates.
_MOST = {"fp32": 2e-3, "tf32": 1e-2, "bf16": 5e-2}
#: A ReLU whose input rounds to the other side of zero changes a gradient by far more.
_MOST_WITH_RELUS = {"fp32": 2e-2, "tf32": 0.15, "bf16": 0.35}
_MOST_IN_AN_EVAL = {"fp32": 2e-4, "tf32": 1e-2, "bf16": 5e-2}
#: Gradients that are nearer than this to fp32's were not computed in the mode.
_LEAST_GRADIENT_DISTANCE = {"fp32": 0, "tf32": 2e-5, "bf16": 5e-4}
#: A GPU sums in any order. A resume that loses the optimizer's state is off by 0.5 or more.
_MOST_AFTER_A_RESUME = {"fp32": 2e-2, "tf32": 0.1, "bf16": 0.2}
#: Of an eval's predictions in fp32. A rounding may break a tie the other way.
_MOST_OTHER_PREDICTIONS = 0.1
#: Of the multiplications. Fused attention and PyTorch's LSTM may stay out of the mode.
_LEAST_SHARE = 0.8
_FUSED = re.compile("flash|efficient|cudnn")


@dataclasses.dataclass
class Findings:
    #: Relative distances, by what was compared.
    distances: dict[str, float] = dataclasses.field(default_factory=dict)
    faults: list[str] = dataclasses.field(default_factory=list)

    def measure(self, name: str, distance: float, most: float, where: str = "") -> None:
        self.distances[name] = distance
        self.require(distance <= most, f"{name} off by {distance:.1e}{where}, over {most:g}")

    def require(self, holds: object, fault: str) -> None:
        self.faults += [] if holds else [fault]


def judge(case: Case, folder: Path, reference: Path | None, platform: str) -> Findings:
    found = Findings()
    if reference:
        _compare_values(found, case, folder / "unbroken", reference / "unbroken")
    _check_resume(found, case, folder, platform)
    _check_record(found, case, folder / "unbroken", platform)
    return found


def result(run: Path) -> dict[str, Any]:
    return json.loads((run / "result.json").read_text())


def _compare_values(found: Findings, case: Case, ours: Path, theirs: Path) -> None:
    # PyTorch's Muon orthogonalises in bf16 in every mode.
    mode = "bf16" if (case.baseline, case.framework) == ("muon", "pytorch") else case.mode
    most = (_MOST_WITH_RELUS if family.named(case.family).small_case.has_relus else _MOST)[mode]
    if case.baseline == "adamw":
        gradients, expected = (_read(run, "gradients") for run in (ours, theirs))
        distance, name = _worst_tensor(gradients, expected)
        found.measure("gradients", distance, most, f" in {name}")
        is_rounded = not _distance(gradients, expected) < _LEAST_GRADIENT_DISTANCE[case.mode]
        found.require(is_rounded, f"the gradients are too exact for {case.mode}")
    updates = (_change(_read(run, "weights_0"), run) for run in (ours, theirs))
    found.measure("update", _distance(*updates), most)
    scores, expected = (_read(run, "scores") for run in (ours, theirs))
    losses = ({"loss": each["loss"]} for each in (scores, expected))
    found.measure("eval", _distance(*losses), _MOST_IN_AN_EVAL[mode])
    for name in expected if mode == "fp32" else ():
        share = 1 - np.isclose(scores[name], expected[name], rtol=1e-2, atol=1e-3).mean()
        found.require(share <= _MOST_OTHER_PREDICTIONS, f"{share:.0%} of the eval's {name} differ")


def _check_resume(found: Findings, case: Case, folder: Path, platform: str) -> None:
    unbroken, resumed = folder / "unbroken", folder / "resumed"
    taken = sorted(file.stem for file in resumed.glob("weights_*"))
    expected = [f"weights_{step + 1}" for step in range(RESUMED_AT, STEPS)]
    found.require(taken == expected, f"the resume didn't go on from step {RESUMED_AT}")
    saved = _read(unbroken, f"weights_{RESUMED_AT}")
    distance = _distance(_change(saved, resumed), _change(saved, unbroken))
    found.measure("resume", distance, 0 if platform == "cpu" else _MOST_AFTER_A_RESUME[case.mode])
    for run in map(result, (unbroken, resumed)):
        found.require(run["status"] == "completed", f"the trial ended as {run['status']}")
        found.faults += [mark for mark in run["unexpected_marks"] if mark not in found.faults]


def _check_record(found: Findings, case: Case, run: Path, platform: str) -> None:
    record = result(run)["provenance"]
    precision, used = record["precision"], record["devices"]["platform"]
    found.require(used == platform, f"it ran on the {used.upper()}")
    found.require(record["execution"]["compile"], "the step was not compiled")
    found.require(precision["mode"] == case.mode, f"the record says {precision['mode']}")
    share = precision["share_in_mode"]
    found.require(share >= _LEAST_SHARE, f"only {share:.0%} of the products are in {case.mode}")
    if kernel := precision["attention_kernel"]:
        check_attention(found, case, kernel, run, platform)
    else:
        found.require(
            not family.named(case.family).has_attention, "the record names no attention kernel"
        )


def check_attention(found: Findings, case: Case, kernel: str, run: Path, platform: str) -> None:
    if case.framework == "pytorch":
        ran = " ".join(json.loads((run / "attention.json").read_text()))
        is_true = set(_FUSED.findall(kernel)) == set(_FUSED.findall(ran))
        found.require(is_true, f"the record names {kernel}, and the step ran {ran or 'no kernel'}")
    # JAX has a fused kernel only in bf16, and gives it no dropout.
    is_due = case.framework == "pytorch" or (case.mode == "bf16" and not case.dropout)
    is_fused = all(map(_FUSED.search, kernel.split("+")))
    found.require(is_fused or not is_due or platform == "cpu", f"attention is unfused: {kernel}")


def _read(run: Path, name: str) -> _Arrays:
    with np.load(run / f"{name}.npz") as arrays:
        return {key: arrays[key].astype(np.float64) for key in arrays}


def _change(before: _Arrays, run: Path) -> _Arrays:
    return {key: array - before[key] for key, array in _read(run, f"weights_{STEPS}").items()}


def _distance(ours: _Arrays, theirs: _Arrays) -> float:
    """NaN, which no limit admits, if nothing was computed."""
    size = _norm(theirs)
    return _norm({key: ours[key] - theirs[key] for key in theirs}) / size if size else np.nan


def _worst_tensor(ours: _Arrays, theirs: _Arrays) -> tuple[float, str]:
    """So that a small tensor can't hide among large ones. A floor allows for one that is zero."""
    floor = 0.01 * _norm(theirs)
    distances = [
        float(np.linalg.norm(ours[key] - array) / (np.linalg.norm(array) + floor))
        for key, array in theirs.items()
    ]
    worst = int(np.argmax(distances))  # The first NaN, if there is one.
    return distances[worst], list(theirs)[worst]


def _norm(arrays: _Arrays) -> float:
    return float(np.sqrt(sum(np.square(array).sum() for array in arrays.values())))
