"""Every family trains in every mode. `.ci/newest-jax` also runs this on JAX's newest release, in
an environment that has neither PyTorch nor any data library."""

import numpy as np
import pytest

from timetrial.benchmarks.gpu_check import cases
from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.algorithm import as_namedtuple
from timetrial.runners.plugins.plugin_metrics import PluginMetrics
from timetrial.runners.trials.checks import precision_check
from timetrial.workloads import registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.precision import EVAL_MODES

KEY = np.array([1, 2], np.uint32)


def losses_on_one_batch(family, mode):
    """Of three steps of AdamW, whose first has a rate of zero."""
    task = cases.Case(family, "jax", mode).task()
    data = registry.shaping_data(task, "")
    workload = registry.build(task, "jax", Execution(mode), data)
    assert precision_check.audit_model(workload)["share_in_mode"] > 0.8
    workload.metrics_logger = log = PluginMetrics(hold=float)
    adamw = loading.load(plugin_source.locate("adamw", "jax")).module
    point = as_namedtuple({"learning_rate": 1e-4, "warmup_factor": 0.0})
    batch, (params, state) = workload.to_device(workload.sample(4)), workload.init_model_fn(KEY)
    optimizer_state = adamw.init_optimizer_state(workload, params, state, point, KEY)
    for _ in range(3):
        arguments = (workload, params, state, point, batch, optimizer_state)
        optimizer_state, params, state = adamw.update_params(*arguments, global_step=0, rng=KEY)
    return [row["loss"] for row in log.take()]


@pytest.mark.slow
@pytest.mark.parametrize("family", cases.family_names())
@pytest.mark.usefixtures("quick_compiles")
def test_jax_trains_in_each_mode_as_in_fp32(family):
    losses = {mode: losses_on_one_batch(family, mode) for mode in EVAL_MODES}
    start, _, end = losses.pop("fp32")
    assert end < start
    for first, _, last in losses.values():
        assert first == pytest.approx(start, rel=5e-3)
        assert first - last == pytest.approx(start - end, rel=0.25)
        assert (first, last) != (start, end)
