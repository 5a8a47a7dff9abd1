"""The twins, on their packages' real data."""

import pytest
import trials

from timetrial.workloads import families

TWINS = [name for name in families.groups()["laptop"] if name != "sotu_lm"]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", TWINS)
def test_adamw_reaches_the_target_within_the_step_hint(lab, name):
    """By steps, so that the machine's speed has no say. Other data would have its own mark."""
    steps = families.built_in()[name].step_hint
    flags = {"batch_size": None, "max_global_steps": steps, "eval_every_steps": steps // 10}
    assert lab.run("pytorch", workload=name, save_checkpoints=False, **flags) == 0
    result = trials.result(lab.trial("pytorch", workload=name))
    assert result["status"] == "reached" and result["steps_to_target"] > steps / 4
    assert result["non_standard"] == [f"evals every {steps // 10} steps"]
    assert result["provenance"]["precision"]["share_in_mode"] == 1
