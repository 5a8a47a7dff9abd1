"""The baselines, and the adapter for pmap, on every family."""

import built_ins
import family_samples
import jax
import numpy as np
import pytest
import torch
from models import KEY

from timetrial.benchmarks.plan import sizer_jax
from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.algorithm import as_namedtuple
from timetrial.runners.plugins.compat import pmap_adapter
from timetrial.submissions import blocks, jax_matrices, pytorch_blocks
from timetrial.submissions.baseline_settings import BlockSettings
from timetrial.workloads import families
from timetrial.workloads.family import named
from timetrial.workloads.jax.adapter import nest

BASELINES = ["adamw", "muon", "nadamw", "schedule_free_adamw"]
#: Each family takes one of these in turn.
IN_TURN = ["soap", "shampoo", "ademamix", "lion"]
TWINS = [families.tasks_of(named(family))[1].name for family in family_samples.TINY]
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", TWINS)]


def test_each_baseline_moves_every_matrix_in_pytorch(name):
    workload, point = built_ins.build(name, "pytorch"), as_namedtuple({"warmup_factor": 0.0})
    for baseline in [*BASELINES, IN_TURN[TWINS.index(name) % 4]]:
        plugin = loading.load(plugin_source.locate(baseline, "pytorch")).module
        model, _ = workload.with_weights(built_ins.reference_weights(workload, 0))
        before = [p.detach().clone() for p in model.parameters()]
        state = plugin.init_optimizer_state(workload, model, None, point, KEY)
        for step in range(2):  # The first has a rate of zero.
            batch = workload.to_device(workload.sample(4))
            plugin.update_params(workload, model, None, point, batch, state, step, KEY)
        for old, new in zip(before, model.parameters(), strict=True):
            assert new.isfinite().all() and (new.ndim < 2 or not torch.equal(old, new))


def test_each_baseline_traces_a_step_in_jax(name):
    """The contract suite compiles and runs AdamW's."""
    workload = built_ins.build(name, "jax")
    for baseline in [*BASELINES[1:], IN_TURN[TWINS.index(name) % 4]]:
        plugin = loading.load(plugin_source.locate(baseline, "jax"))
        results = sizer_jax.Training(workload, plugin, None).lower(4).out_info
        assert sum(each.size for each in results) >= 2 * workload.parameter_count


def test_both_frameworks_precondition_the_same_blocks(name):
    """Each weight is its own gradient, and a block is known by its sum and its sides."""
    found = {"pytorch": [], "jax": []}

    def note(framework, stack):
        for block in np.asarray(stack, np.float64):
            found[framework].append((*sorted(block.shape), round(block.sum(), 6)))
        return stack

    class Noting(pytorch_blocks.BlockOptimizer):
        derived = "unused"

        def directions(self, gradients, state, step):
            return note("pytorch", gradients)

    settings, workload = BlockSettings(block_size=32), built_ins.build(name, "pytorch")
    weights = list(built_ins.reference_weights(workload, 0))
    model, _ = workload.with_weights(weights)
    for p in model.parameters():
        p.grad = p.detach().clone()
    Noting(workload, settings, model).step()

    workload = built_ins.build(name, "jax")
    leaves = nest(dict(workload.model.parameters.in_jax(weights)))
    labels = jax_matrices.labels(workload, "matrix")(leaves)
    matrices = jax.tree.map(lambda x, label: x if label == "matrix" else None, leaves, labels)
    for shape, alike in jax_matrices.by_shape(workload, matrices).items():
        for tiling in blocks.tilings(shape, settings):
            note("jax", tiling.cut(np.reshape([x.ravel() for x in alike.values()], (-1, *shape))))
    assert sorted(found["pytorch"]) == sorted(found["jax"]) != []


def test_a_pmap_plug_in_gets_the_same_batch_under_an_axis_of_devices(name):
    workload = built_ins.build(name, "jax")
    rows = workload.sample(4)
    stacked = jax.tree.map(lambda x: x[0], pmap_adapter.placer(workload)(rows))
    jax.tree.map(np.testing.assert_allclose, stacked, workload.to_device(rows))
