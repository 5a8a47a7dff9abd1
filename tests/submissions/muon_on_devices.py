"""Prints what JAX's Muon does on this process's devices, beside `optax.contrib.muon`."""

import dataclasses
import json

import jax
import models
import numpy as np
import optax

from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.algorithm import as_namedtuple
from timetrial.submissions.jax_matrices import as_matrix
from timetrial.submissions.jax_recipe import schedule

MUON = loading.load(plugin_source.locate("muon", "jax")).module
POINT = as_namedtuple({"learning_rate": 0.1, "warmup_factor": 0.0, "weight_decay": 0.3})


def ours(workload, params):
    return MUON.init_optimizer_state(workload, params, None, POINT, None)


def optaxs(workload, params):
    optimizer = optax.contrib.muon(
        schedule(workload, MUON.MuonSettings.of(POINT), 0.1),
        weight_decay=0.3,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(
            lambda path, p: as_matrix(workload, path, p), tree
        ),
    )
    return optimizer.init(params), optimizer.update


def second_update(start, sharding):
    """The first has a rate of zero. Returns the matrices, their updates and the program."""
    workload = models.build("jax", dataclasses.replace(models.SMALL, layers=3), sharding=sharding)
    params = workload.init_model_fn(models.KEY)[0]
    state, update = start(workload, params)
    state = optax.tree.set(state, count=np.int32(1))
    program = jax.jit(update).lower(params, state, params).compile()
    updates = jax.tree.leaves(program(params, state, params)[0])
    pairs = zip(jax.tree.leaves_with_path(params), updates, strict=True)
    found = [(p, each) for (path, p), each in pairs if as_matrix(workload, path, p)]
    return *zip(*found, strict=True), program


def describe(sharding, expected):
    matrices, updates, program = second_update(ours, sharding)
    pairs = zip(map(np.asarray, updates), map(np.asarray, expected), strict=True)
    return {
        "distance": max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs),
        "is_placed_as_the_weights": all(
            each.sharding.is_equivalent_to(p.sharding, p.ndim)
            for each, p in zip(updates, matrices, strict=True)
        ),
        "flops": program.cost_analysis()["flops"],
        "products": program.as_text().count(" dot("),
    }


if __name__ == "__main__":
    _, expected, _ = second_update(optaxs, "data")
    print(json.dumps([describe(sharding, expected) for sharding in ("data", "fsdp")]))
