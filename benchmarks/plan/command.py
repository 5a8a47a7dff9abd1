"""`timetrial plan`. It imports JAX only after the topology has set its environment."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from absl import flags

from timetrial.benchmarks import result_files
from timetrial.benchmarks.plan import sizing, summary
from timetrial.benchmarks.plan.topology import Topology
from timetrial.common import flags as common_flags
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base.options import Options
from timetrial.runners.commands import run_flags
from timetrial.runners.plugins import plugin_source
from timetrial.runners.records.ownership import storage_errors
from timetrial.runners.sweeps import search_space
from timetrial.workloads import registry
from timetrial.workloads.precision import EVAL_MODES

_USAGE = """
Usage: timetrial plan --workload=NAME --topology=a100-40gb:4|v6e:2x2 [--framework=jax|pytorch] ...

Estimates whether a run's training step, its evals and a resume fit on GPUs or a TPU slice, and
what they cost. It needs no accelerator, and data only for a .py workload. The defaults are jax and
the adamw plug-in. Of a search space, the first point is used.
"""
_RUN_FLAGS = (
    *("workload", "submission_path", "tuning_search_space", "precision", "eval_precision"),
    *("batch_size", "micro_batch_size", "sharding", "remat", "attention"),
    *("framework", "torch_compile", "data_dir"),
)
_TOPOLOGY_HELP = (
    "GPUs and their number: a100-40gb:4, a100-80gb:8, h100:1. Or a TPU slice: v4:2x2x1, v5e:2x4, "
    "v5p:2x2x2, v6e:2x2."
)
_OUTPUT_DIR = "experiments/plan"


def main(argv: Sequence[str]) -> int:
    options, topology, output_dir = parse(argv)
    task = registry.find_task(options.workload)
    plugin_source.locate(options.submission_path, options.framework)
    point = _first_point(options.tuning_search_space)
    output = Folder.at(output_dir)
    _check_framework(options.framework, topology)
    result_files.check_writable(output)

    record = sizing.size(options, task, topology, point)
    print(summary.render(record))
    with storage_errors(f"can't write the record in {output}"):
        print(f"Record: {result_files.write(output, _name(record), record)}")
    return 0


def parse(argv: Sequence[str]) -> tuple[Options, Topology, str]:
    """The run to size, the devices to size it for, and --output_dir."""
    values = flags.FlagValues()
    run_flags.define(values, _RUN_FLAGS)
    flags.DEFINE_string("topology", None, _TOPOLOGY_HELP, flag_values=values)
    flags.DEFINE_string("output_dir", _OUTPUT_DIR, "Where the record goes.", flag_values=values)
    common_flags.parse(values, argv, _USAGE)
    common_flags.require_flags(values, "workload", "topology")
    given = {"submission_path": "adamw"} | run_flags.given(values)
    options = run_flags.check(run_flags.options_of(given, default_framework="jax"))
    if options.precision not in (None, *EVAL_MODES):
        raise UsageError(
            f"plan can't size a run in {options.precision}. Choose --precision from: "
            f"{', '.join(EVAL_MODES)}."
        )
    return options, Topology.parse(values.topology), values.output_dir or _OUTPUT_DIR


def _first_point(path: str | None) -> dict[str, Any] | None:
    if path is None:
        return None
    space = search_space.read(plugin_source.shipped_file(path, "tuning_search_space.json"))
    return space.points(1, seed=0)[0]


def _check_framework(framework: str, topology: Topology) -> None:
    if framework == "jax":
        topology.check_compiler()
    elif topology.platform == "tpu":
        raise UsageError("a TPU runs JAX. Drop --framework, or name GPUs, as in a100-40gb:4.")
    registry.check_framework(framework)


def _name(record: dict[str, Any]) -> str:
    """The same plan replaces its record. Any other input, version or commit makes a new one."""
    asked = record["dimensions"]
    inputs = json.dumps([asked, record["provenance"]], sort_keys=True)
    readable = f"plan_{asked['workload']}_{asked['topology']}_{asked['precision']}"
    return re.sub(r"[^\w.-]", "-", readable) + "_" + hashlib.sha256(inputs.encode()).hexdigest()[:8]
