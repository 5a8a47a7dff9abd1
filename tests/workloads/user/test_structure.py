"""A workload's identity covers the model that was really built."""

import json
import os
import subprocess
import sys

import own_workloads
import pytest
import trials
from trials import FRAMEWORKS

READS = """
import json, pathlib
CONFIG = json.loads(pathlib.Path(__file__).with_name("config.json").read_text())
"""
MODELS = {
    "pytorch": """
def pytorch_model():
    gain = CONFIG["gain"]

    class Net(nn.Sequential):
        def forward(self, x):
            return getattr(torch, CONFIG["last"])(gain * super().forward(x))

    first = nn.Linear(6, CONFIG["width"]).requires_grad_(CONFIG["trains"])
    norm = nn.BatchNorm1d(CONFIG["width"], momentum=CONFIG["momentum"])
    return Net(first, norm, nn.Dropout(CONFIG["rate"]), nn.Linear(CONFIG["width"], 3))
""",
    "jax": """
def jax_model():
    gain = CONFIG["gain"]

    class Net(nn.Module):
        folder: str
        words: frozenset = frozenset("abcdefgh")

        @nn.compact
        def __call__(self, x, train):
            x = nn.Dense(CONFIG["width"])(x)
            x = x if CONFIG["trains"] else jax.lax.stop_gradient(x)
            x = nn.BatchNorm(not train, momentum=CONFIG["momentum"])(x)
            x = nn.Dense(3)(nn.Dropout(CONFIG["rate"], deterministic=not train)(x))
            return getattr(jnp, CONFIG["last"])(gain * x)

    return Net(str(pathlib.Path(__file__).parent))
""",
}
CONFIG = {"width": 4, "trains": True, "momentum": 0.1, "rate": 0.1, "gain": 1, "last": "sin"}
OTHER = {"width": 5, "trains": False, "momentum": 0.2, "rate": 0.2, "gain": 2, "last": "cos"}


def written(folder, framework, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return own_workloads.write(folder, framework, READS + MODELS[framework])


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=pytest.mark.slow)])
def test_each_setting_from_a_side_file_changes_it_and_nothing_else_does(tmp_path, framework):
    def structure(name, changes, **execution):
        path = written(tmp_path / name, framework, **changes)
        return own_workloads.build(path, framework, **execution).model.structure

    usual, others = structure("usual", {}), [structure(key, {key: OTHER[key]}) for key in OTHER]
    assert len({usual, *others}) == 1 + len(OTHER)
    assert structure("moved", {"unread": 1}, precision="bf16", micro_batch_size=2) == usual


@pytest.mark.slow
def test_it_is_the_same_in_another_process_on_other_devices(tmp_path):
    path = written(tmp_path / "folder", "jax")
    code = f"import own_workloads; print(own_workloads.build({str(path)!r}, 'jax').model.structure)"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONHASHSEED": "1"}
    there = subprocess.check_output(
        [sys.executable, "-c", code], cwd=trials.ROOT / "tests/support", env=env, text=True
    )
    assert there.strip() == own_workloads.build(path, "jax").model.structure


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_it_is_what_stored_trials_hold(tmp_path, framework):
    """A change here, or one that a framework's release brings, keeps them from resuming."""
    workload = own_workloads.build(own_workloads.write(tmp_path, framework), framework)
    assert (
        workload.model.structure[:12]
        == {"pytorch": "22d378655f61", "jax": "3612b6c9be5c"}[framework]
    )
