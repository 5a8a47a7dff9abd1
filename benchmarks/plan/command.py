"""`timetrial plan`. It imports JAX only after the topology has set libtpu's environment."""

import hashlib
import importlib.util
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from absl import flags

from timetrial.benchmarks import records
from timetrial.benchmarks.plan import summary
from timetrial.benchmarks.plan.topology import Topology
from timetrial.common import flags as common_flags
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners import plugin_source, run_flags, search_space
from timetrial.runners.options import Options
from timetrial.runners.records.ownership import storage_errors
from timetrial.workloads import registry

_USAGE = """
Usage: timetrial plan --workload=NAME --topology=v6e:2x2 [--precision=fp32|tf32|bf16] ...

Compiles the JAX training and eval steps with the TPU compiler, and reports whether they fit and
what they cost. It needs no TPU and no data. The default plug-in is adamw. Of a search space, the
first point is used.
"""
_RUN_FLAGS = (
    *("workload", "submission_path", "tuning_search_space", "precision", "eval_precision"),
    *("batch_size", "micro_batch_size", "sharding", "remat", "attention"),
)
_OUTPUT_DIR = "experiments/plan"


def main(argv: Sequence[str]) -> int:
    values = _parse(argv)
    defaults: dict[str, Any] = {"framework": "jax", "submission_path": "adamw"}
    options = run_flags.check(Options(**defaults | run_flags.given(values)))
    topology = Topology.parse(values.topology)
    definition = registry._definition(options.workload)
    plugin_source.locate(options.submission_path, "jax")
    point = _first_point(options.tuning_search_space)
    output = Folder.at(values.output_dir or _OUTPUT_DIR)
    _check_compiler()
    _check_writable(output)

    with topology.attached():
        from timetrial.benchmarks.plan import sizing

        record = sizing.size(options, definition, topology, point)
    print(summary.render(record))
    with storage_errors(f"can't write the record in {output}"):
        print(f"Record: {records.write(output, _name(record), record)}")
    return 0


def _parse(argv: Sequence[str]) -> flags.FlagValues:
    values = flags.FlagValues()
    run_flags.define(values, _RUN_FLAGS)
    flags.DEFINE_string(
        "topology", None, "The slice: v4:2x2x1, v5e:2x4, v5p:2x2x2, v6e:2x2 ...", flag_values=values
    )
    flags.DEFINE_string("output_dir", _OUTPUT_DIR, "Where the record goes.", flag_values=values)
    common_flags.parse(values, argv, _USAGE)
    common_flags.require_flags(values, "workload", "topology")
    return values


def _first_point(path: str | None) -> dict[str, Any] | None:
    if path is None:
        return None
    space = search_space.read(plugin_source.shipped_file(path, "tuning_search_space.json"), 1)
    return space.points(1, seed=0)[0]


def _check_compiler() -> None:
    if importlib.util.find_spec("libtpu") is None:
        raise UsageError(
            "libtpu, the TPU compiler, is not installed. Run `make tpu-env` and use "
            ".venv-tpu/bin/timetrial,\nor install the 'tpu' extra in an environment of its own."
        )


def _check_writable(output: Folder) -> None:
    probe = f".probe-{uuid.uuid4().hex}"
    with storage_errors(f"can't write in --output_dir {output}", error_type=UsageError):
        output.write_bytes(probe, b"")
        output.remove(probe)


def _name(record: dict[str, Any]) -> str:
    """The same plan replaces its record. Any other input, version or commit makes a new one."""
    asked = record["dimensions"]
    inputs = json.dumps([asked, record["provenance"]], sort_keys=True)
    readable = f"plan_{asked['workload']}_{asked['topology']}_{asked['precision']}"
    return re.sub(r"[^\w.-]", "-", readable) + "_" + hashlib.sha256(inputs.encode()).hexdigest()[:8]
