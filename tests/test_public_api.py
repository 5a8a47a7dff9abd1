"""What programs may rely on in every later release. An entry is added here, and never changed."""

import importlib
import inspect
import re

import pytest
from trials import ROOT

from timetrial.runners import dispatch

SIGNATURES = {
    "workloads.registry": {
        "get_workload": "name framework precision=None",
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
            "loss_and_gradients": "workload params batch rng label_smoothing=0.0"
        }
        for framework in ("pytorch", "jax")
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
            dispatch.main([command, "--help"])
        offered = re.findall(r"^  --(?:\[no\])?(\w+)$", capsys.readouterr().out, re.MULTILINE)
        assert set(released) <= set(offered), command
