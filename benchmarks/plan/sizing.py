"""Compiles a run's two steps for a slice, and makes the record."""

import time
from typing import Any, cast

import jax

from timetrial.benchmarks import records
from timetrial.benchmarks.plan import program, steps
from timetrial.benchmarks.plan.topology import Topology
from timetrial.common.errors import UsageError
from timetrial.runners import console, plugin_source, plugins, precision_check, provenance
from timetrial.runners.options import Options
from timetrial.runners.trial_setup import check_helper_flags, explaining_pmap
from timetrial.workloads import registry
from timetrial.workloads.lm.definition import Definition
from timetrial.workloads.lm.jax.workload import Workload


def size(
    options: Options, definition: Definition, topology: Topology, point: dict[str, Any] | None
) -> dict[str, Any]:
    """Call it with the topology attached."""
    workload = cast(Workload, registry._build(definition, "jax", options.execution))
    path = plugin_source.locate(options.submission_path, "jax")
    with explaining_pmap([path]):
        plugin = plugins.load(path)
    if precision_check.undo_change(workload):
        console.warn("the plug-in changed the matmul precision. As in a run, it is set back.")
    check_helper_flags(options, plugin)
    batch_size = _batch_size(options, workload, plugin)
    eval_size = plugin.size_for("get_eval_batch_size", definition.name)
    windows = workload.eval_windows_per_pass(eval_size or definition.eval_batch_size)
    limit = jax.devices()[0].device_memory_bytes_limit

    training = steps.Training(workload, plugin, point)
    with explaining_pmap(plugin.files):
        lowered = training.lower(batch_size)
    console.say(f"Compiling for {topology}. A full-size model takes minutes.")
    start = time.monotonic()
    train = program.describe(lowered, limit)
    state_bytes = program.bytes_per_device(training.state())
    evaluation = program.describe(steps.lower_eval(workload, windows), limit, state_bytes)

    parameters = sum(leaf.size for leaf in jax.tree.leaves(steps.parameters(workload)))
    return records.make(
        "plan",
        dimensions=_dimensions(workload, topology, plugin, batch_size),
        metrics={
            "fits": int(train["fits"] and evaluation["fits"]),
            "parameters": parameters,
            "memory_limit_bytes": limit,
            **_metrics("train", train),
            **_metrics("eval", evaluation),
            "compile_sec": round(time.monotonic() - start, 1),
        },
        train={"batch_size": batch_size, **train},
        eval={"batch_size": windows, **evaluation},
        provenance=_provenance(workload, plugin, batch_size) | {"hyperparameters": point},
    )


def _batch_size(options: Options, workload: Workload, plugin: plugins.Plugin) -> int:
    definition, devices = workload.definition, workload.device_count
    rows = options.batch_size or plugin.size_for("get_batch_size", definition.name)
    rows = rows or definition.batch_size
    if rows % devices:
        raise UsageError(
            f"a batch size of {rows} doesn't divide among {devices} devices. "
            f"Pass a --batch_size that is a multiple of {devices}."
        )
    return rows


def _dimensions(
    workload: Workload, topology: Topology, plugin: plugins.Plugin, batch_size: int
) -> dict[str, Any]:
    execution = workload.execution
    return {
        "workload": workload.definition.name,
        "framework": "jax",
        "submission": plugin_source.short_name(plugin.files[0]),
        "topology": str(topology),
        "precision": workload.precision.mode,
        "eval_precision": workload.eval_precision.mode,
        "batch_size": batch_size,
        "micro_batch_size": execution.micro_batch_size,
        "sharding": execution.sharding,
        "remat": execution.remat,
        "attention": execution.attention,
    }


def _metrics(name: str, step: dict[str, Any]) -> dict[str, float | None]:
    cost = step.get("fingerprint", {})
    return {
        f"{name}_memory_bytes": step["memory_bytes"],
        f"{name}_temporary_bytes": step.get("memory", {}).get("temporaries"),
        f"{name}_flops": cost.get("flops"),
        f"{name}_bytes_accessed": cost.get("bytes_accessed"),
        f"{name}_estimated_cycles": step.get("estimated_cycles"),
    }


def _provenance(workload: Workload, plugin: plugins.Plugin, batch_size: int) -> dict[str, Any]:
    devices = jax.devices()
    return provenance.of_run(
        "jax",
        workload,
        precision={
            "mode": workload.precision.mode,
            "realisation": workload.precision.realisation,
            "eval_realisation": workload.eval_precision.realisation,
            "matmul_error": None,  # Nothing ran.
            "attention_kernel": workload.attention_kernel,
        },
        devices={
            "platform": workload.platform,
            "kind": devices[0].device_kind,
            "count": len(devices),
            "processes": len({device.process_index for device in devices}),
        },
        batch_size=batch_size,
        plugin=plugin,
    )
