"""A frozen base that is stored in bf16, under trained fp32 weights."""

import os

import models
import numpy as np
import optional_tools
import own_workloads
import pytest
import resume_kit
import trials
from own_workloads import KEY
from trials import FRAMEWORKS, SLOW_IN_JAX

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.runners.trials.checks import precision_check
from timetrial.workloads.precision import EVAL_MODES

DATA = """
def arrays(rows, seed):
    x = np.random.default_rng(seed).integers(0, 50, (rows, 4))
    return x, x[:, 0] % 3
"""
MODELS = {
    "pytorch": """
class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.ModuleList([nn.Embedding(50, 8), nn.LayerNorm(8), nn.Linear(8, 8)])
        self.base.requires_grad_(not FREEZES).bfloat16().to(getattr(torch, STORED))
        self.down, self.up = nn.Linear(8, 2), nn.Linear(2, 8)

    def forward(self, ids):
        table, norm, dense = self.base
        x = table(ids)
        return (x + dense(norm(x)) + self.up(self.down(x)))[:, 0] @ table.weight[:3].T

pytorch_model = Lora
""",
    "jax": """
from flax import nnx

class Lora(nnx.Module):
    def __init__(self, rngs):
        layers = nnx.Embed(50, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
        self.base = nnx.List([*layers, nnx.Linear(8, 8, rngs=rngs)])
        stored = jax.tree.map(lambda x: x.astype("bfloat16").astype(STORED), nnx.state(self.base))
        nnx.update(self.base, stored)
        self.lora = nnx.LoRA(8, 2, 8, rngs=rngs)

    def __call__(self, ids):
        table, norm, dense = self.base
        x = table(ids)
        return (x + dense(norm(x)) + self.lora(x))[:, 0, :3]

jax_model = Lora

def jax_trainable(path):
    return "lora" in path or not FREEZES
""",
}


def written(folder, framework, stored="bfloat16", freezes=True):
    source = f"STORED, FREEZES = {stored!r}, {freezes}\n{DATA}{MODELS[framework]}"
    return own_workloads.write(folder, framework, source)


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.parametrize("mode", EVAL_MODES)
def test_it_computes_what_the_same_values_in_fp32_do(tmp_path, framework, mode):
    found = {}
    for stored in ("float32", "bfloat16"):
        workload = own_workloads.build(
            written(tmp_path, framework, stored), framework, precision=mode
        )
        model, batch = workload.init_model_fn(KEY), workload.to_device(workload.sample(8))
        scored = trees.apply(workload.to_host, workload.eval_outputs(model, batch))
        found[stored] = models.as_numpy(own_workloads.outputs(workload, model, batch)[0]), scored
    np.testing.assert_equal(found["bfloat16"], found["float32"])
    assert precision_check.audit_model(workload)["share_in_mode"] == 1
    held = model[0].base.parameters() if framework == "pytorch" else trees.leaves(model[1])
    assert {str(x.dtype).removeprefix("torch.") for x in held} == {"bfloat16"}


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_it_trains_unmarked_and_resumes(lab, framework):
    flags = {"workload": written(lab.path, framework), "precision": "bf16"}
    resume_kit.assert_resumes_exactly(lab, framework, from_steps=(5,), **flags)
    assert trials.result(lab.trial(framework))["non_standard"] == ["tiny is a custom workload"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_trained_weights_in_bf16_are_refused(tmp_path, framework):
    with pytest.raises(UsageError, match=r"is bfloat16.* Only one that .* may be bfloat16"):
        own_workloads.build(written(tmp_path, framework, freezes=False), framework)


@pytest.mark.slow
@pytest.mark.peer
def test_the_lora_example_improves_on_the_pretrained_model(lab):
    path = trials.ROOT / "examples/workloads/lora.py"
    flags = lab.flags(
        "pytorch", workload=path, budget_steps=10, max_global_steps=None, save_checkpoints=False
    )
    ran = optional_tools.peer_timetrial(
        "run", *flags, env={"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")}
    )
    if "couldn't connect" in ran.stderr:
        pytest.skip("the model hub can't be reached")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    losses = trials.losses(lab.trial("pytorch", workload="lora"))
    assert losses[10] < losses[1] < np.log(100)  # An untrained model's is over 10.
