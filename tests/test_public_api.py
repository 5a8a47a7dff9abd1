"""What programs may rely on in every later release. An entry here may only grow."""

import importlib
import inspect
import re

import pytest
from trials import ROOT

from timetrial.runners import dispatch

SIGNATURES = {
    "workloads.registry": {
        "get_workload": "name framework precision=None data_dir='~/data'",
        "workload_names": "",
    },
    "workloads.pytorch_devices": dict.fromkeys(
        ("device", "is_distributed", "rank", "world_size"), ""
    ),
    "workloads.jax_devices": {
        **dict.fromkeys(("batch_sharding", "mesh", "replicated_sharding"), ""),
        **dict.fromkeys(("replicate", "shard_batch"), "tree"),
    },
    **{
        f"submissions.{framework}_gradients": {
            "loss_and_gradients": "workload params batch rng label_smoothing=0.0",
            "gradients": (
                "workload params model_state batch rng label_smoothing=0.0 dropout_rate=None"
            ),
        }
        for framework in ("pytorch", "jax")
    },
    "workloads.task": {
        "Arrays": "**columns",
        "Definition": (
            "metric budget_sec batch_size step_hint=None budget_steps=None budget_tokens=None "
            "name=None target=None loss=None "
            "eval_period_sec=None eval_every_steps=None eval_batch_size=None "
            "num_validation_examples=None num_eval_train_examples=None reference_precision='fp32'"
        ),
        "Items": "source transform=None inputs=None targets='targets' collate=None"
        " lengths=None thread_safe=False processes=True",
        "Metric": "name higher_is_better",
    },
    "submissions.recipe": {
        "BaselineSettings": (
            "learning_rate=None one_minus_beta1=0.1 beta2=0.99 epsilon=1e-08 weight_decay=0.1 "
            "warmup_factor=None step_hint_factor=1.0 grad_clip=None label_smoothing=0.0 "
            "dropout_rate=None batch_size=None schedule='cosine' decay_factor=0.2 ema_decay=None"
        ),
        "Settings": (
            "learning_rate=None one_minus_beta1=0.1 beta2=0.99 epsilon=1e-08 weight_decay=0.1 "
            "warmup_factor=None step_hint_factor=1.0 grad_clip=None label_smoothing=0.0 "
            "dropout_rate=None batch_size=None"
        ),
        "data_selection": "workload input_queue *unused",
        "get_batch_size": "workload_name",
        "log_loss": "workload loss global_step",
    },
    "submissions.pytorch_recipe": {
        "backward": "workload settings model batch rng",
        "from_optimizer": "optimizer **fixed",
        "scheduler": "workload settings optimizer",
        "trainable": "model",
        "warmup_and_cosine": "workload settings optimizer",
    },
    "submissions.jax_recipe": {
        "from_optimizer": "optimizer **fixed",
        "schedule": "workload settings peak",
        "train_step": "workload settings update state params model_state batch rng",
        "warmup_and_cosine": "workload settings peak",
    },
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_functions_keep_their_arguments(name):
    module = importlib.import_module(f"timetrial.{name}")
    found = {
        function: " ".join(
            str(parameter.replace(annotation=parameter.empty))
            for parameter in inspect.signature(getattr(module, function)).parameters.values()
        )
        for function in module.__all__
    }
    assert found == SIGNATURES[name]


@pytest.mark.parametrize("name", [*SIGNATURES, "workloads.spec", "workloads.precision"])
def test_the_docs_list_every_public_name(name):
    page = (ROOT / "docs" / "api.md").read_text()
    assert re.search(rf"timetrial\.{name}\b", page)
    exported = importlib.import_module(f"timetrial.{name}").__all__
    assert [each for each in exported if not re.search(rf"`{each}[`(]", page)] == []


def test_commands_keep_their_flags(capsys):
    for line in (ROOT / "tests" / "released_flags.txt").read_text().splitlines():
        command, *released = line.split()
        with pytest.raises(SystemExit):
            dispatch.main([command, "--help_all"])
        offered = re.findall(r"^  --(?:\[no\])?(\w+)$", capsys.readouterr().out, re.MULTILINE)
        assert set(released) <= set(offered), command
