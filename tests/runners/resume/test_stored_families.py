"""Trials of every family that release 0.2 wrote must resume in every later one.

Never write them again. The PyTorch plug-in keeps a copy of its model, so those checkpoints name
the classes of the family's layers.
"""

import json
import shutil
from pathlib import Path

import pytest
import trials

STORED = Path(__file__).parent / "release_0_2"


@pytest.mark.slow
@pytest.mark.parametrize("framework", trials.FRAMEWORKS)
@pytest.mark.parametrize("workload", sorted(STORED.glob("*.toml")), ids=lambda path: path.stem)
def test_a_stored_trial_resumes(lab, capsys, workload, framework):
    name = f"{workload.stem}_{framework}"
    shutil.copytree(STORED / "run" / name, lab.path / "run" / name)
    flags = {
        "workload": workload,
        "submission_path": STORED / f"with_{framework}.py",
        "batch_size": 8,
        "rng_seed": 0,
        "max_global_steps": 4,
    }
    assert lab.run(framework, resume_last_run=True, **flags) == 0
    assert "Resuming at step 2," in capsys.readouterr().out
    unbroken = json.loads((STORED / "unbroken_losses.json").read_text())[name]
    # Another processor rounds differently.
    assert trials.losses(lab.trial(framework, workload=workload.stem)) == pytest.approx(
        {int(step): loss for step, loss in unbroken.items()}, rel=1e-5
    )
