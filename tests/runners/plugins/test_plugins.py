"""What plug-ins written for AlgoPerf rely on, each shown by a small one."""

import logging
import sys

import jax
import numpy as np
import plugin_kit
import pytest
import torch
import trials
from plugin_kit import seen
from trials import FRAMEWORKS


@pytest.fixture
def run(lab, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(extra="", framework="pytorch", name="plugin.py", **flags):
        plugin = plugin_kit.write(lab.path, framework, extra, name)
        assert lab.run(framework, submission_path=plugin, **{"max_global_steps": 6} | flags) == 0
        return trials.result(lab.trial(framework))

    return run


def test_the_same_algorithm_trains_alike_in_both_frameworks(run, lab):
    for framework in FRAMEWORKS:
        run(framework=framework)
    pytorch, in_jax = (trials.losses(lab.trial(framework)) for framework in FRAMEWORKS)
    assert pytorch == pytest.approx(in_jax, abs=1e-4)
    assert pytorch[6] < pytorch[1] - 0.5


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_arguments_are_algoperfs(run, framework):
    spying = """
        def data_selection(workload, queue, state, params, model_state, hyperparameters, step, rng):
            return next(queue) | {"key": rng}
        def update_params(train_state, **arguments):
            seen.append(arguments | {"train_state": train_state,
                                     "eval_results": list(arguments["eval_results"])})
            return arguments["optimizer_state"], arguments["current_param_container"], None
    """
    run(spying, framework)
    assert [call["global_step"] for call in seen] == list(range(6))
    last, batch = seen[-1], seen[-1]["batch"]
    assert last["hyperparameters"] is None
    assert last["current_params_types"] is last["workload"].model_params_types
    assert [(step, "validation/ppl" in row) for step, row in last["eval_results"]] == [
        (1, True),
        (5, True),
    ]
    keys = [key for call in seen for key in (call["rng"], call["batch"]["key"])]
    assert all(isinstance(key, jax.Array if framework == "jax" else np.ndarray) for key in keys)
    assert {(key.shape, str(key.dtype)) for key in keys} == {((2,), "uint32")}
    assert len({tuple(key.tolist()) for key in keys}) == 12
    assert (batch["inputs"].shape, batch["weights"]) == ((8, 16), None)
    np.testing.assert_array_equal(batch["inputs"][:, 1:], batch["targets"][:, :-1])
    assert batch["targets"].dtype == (torch.int64 if framework == "pytorch" else np.int32)
    assert set(last["train_state"]) == {
        *("validation_goal_reached", "test_goal_reached", "is_time_remaining", "last_eval_time"),
        *("training_complete", "accumulated_submission_time", "accumulated_eval_time"),
        *("accumulated_logging_time", "last_step_end_time"),
    }
    with pytest.raises(TypeError):
        last["train_state"]["training_complete"] = True
    assert last["workload"].eval_period_time_sec > 0  # Though the cadence is by steps.


def test_one_seed_gives_both_frameworks_the_same_batches(run):
    spying = """
        def step(workload, state, params, batch, rng):
            seen.append(batch["inputs"].tolist())
            return state, params
    """
    drawn = []
    for framework, seed in (("pytorch", 0), ("jax", 0), ("pytorch", 1)):
        run(spying, framework, rng_seed=seed, overwrite=True)
        drawn.append(list(seen))
    assert drawn[0] == drawn[1] != drawn[2]


def test_both_package_names_give_the_same_modules(run):
    run("""
        import algorithmic_efficiency.spec
        from algorithmic_efficiency import pytorch_utils
        from timetrial.workloads import spec as ours
        seen.extend([algorithmic_efficiency.spec is spec is ours, pytorch_utils.pytorch_setup()])
    """)
    assert seen == [True, (False, 0, torch.device("cpu"), 0)]


def test_siblings_import_by_package_path_by_name_and_relatively_and_are_hashed(
    run, lab, monkeypatch
):
    folder = lab.path / "submissions" / "self_tuning" / "mine"
    folder.mkdir(parents=True)
    for name in ("by_path", "by_name", "by_dot"):
        (folder / f"{name}.py").write_text(f"NAME = {name!r}")
    monkeypatch.chdir(lab.path)
    importing = """
        from submissions.self_tuning.mine import by_path
        import by_name
        from . import by_dot
        seen.extend([by_path.NAME, by_name.NAME, by_dot.NAME])
    """
    hashes = set()
    for edited in ("submission", "by_path", "by_name", "by_dot"):
        with (folder / f"{edited}.py").open("a") as file:
            file.write("\n# Edited.")
        result = run(importing, name=folder / "submission.py", overwrite=True, max_global_steps=1)
        hashes.add(result["provenance"]["submission"]["sha256"])
        for name in [name for name in sys.modules if "by_" in name.rpartition(".")[2][:3]]:
            del sys.modules[name]
        for name in [name for name in sys.modules if name.partition(".")[0] == "submissions"]:
            del sys.modules[name]
    assert seen == ["by_path", "by_name", "by_dot"]
    assert len(hashes) == 4


def test_a_file_saved_on_windows_loads(lab):
    plugin = plugin_kit.write(lab.path, "pytorch", "# naïve", "my plug-in v1.2.py")
    plugin.write_bytes(b"\xef\xbb\xbf" + plugin.read_bytes().replace(b"\n", b"\r\n"))
    assert lab.run("pytorch", submission_path=plugin, max_global_steps=1) == 0


def test_with_compilation_off_a_plugins_own_compile_is_off_too(run):
    result = run("""
        @torch.compile
        def on_step(workload, global_step):
            seen.append(torch.compiler.is_compiling())
    """)
    assert seen == [False] * 6
    assert result["provenance"]["execution"]["compile"] is False


@pytest.mark.slow
def test_a_jax_plugin_with_its_own_mesh_compiles_once_and_keeps_numpy_state(run, caplog):
    own_mesh = """
        import numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        def shardings():
            mesh = Mesh(jax.devices(), ("batch",))
            return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
        plain_init, plain_step = init_optimizer_state, step
        def init_optimizer_state(*arguments):
            state, update = plain_init(*arguments)
            return (state, np.zeros(3)), update
        def step(workload, optimizer_state, params, batch, rng):
            (state, on_host), update = optimizer_state
            seen.append(type(on_host))
            (state, _), params = plain_step(workload, (state, update), params, batch, rng)
            return ((state, on_host), update), params
    """
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        run(own_mesh, "jax")
    assert caplog.text.count("Finished XLA compilation of jit(train_step)") == 1
    assert seen == [np.ndarray] * 6


def test_training_continues_from_what_prepare_for_eval_returns(run, lab):
    swapping = """
        def prepare_for_eval(current_param_container, optimizer_state, global_step, **unused):
            seen.append(global_step)
            kept = {"weights": current_param_container}
            return (kept, None), jax.tree.map(jnp.zeros_like, current_param_container), None
        def init_optimizer_state(*unused):
            return None, None
        def step(workload, state, params, batch, rng):
            seen.append((state[0] is not None, bool(params["out_ln"]["scale"].any())))
            return (None, None), state[0]["weights"] if state[0] else params
    """
    run(swapping, "jax", max_global_steps=3)
    assert seen == [(False, True), 1, (True, False), (False, True), 3]
    assert trials.losses(lab.trial("jax")) == pytest.approx({1: np.log(256), 3: np.log(256)})


def test_a_budget_of_steps_counts_batches(run):
    source = """
        def data_selection(workload, input_queue, *unused):
            return [next(input_queue) for _ in range(3)][0]
    """
    result = run(source, budget_steps=12, max_global_steps=None)
    assert (result["status"], result["global_step"], result["steps"]) == ("completed", 4, 12)


def test_weights_that_the_model_cannot_run_on_get_a_message(lab, capsys):
    cast = "def init_optimizer_state(w, m, *_): return {'optimizer': m.to(torch.float8_e5m2)}"
    assert lab.run("pytorch", submission_path=plugin_kit.write(lab.path, "pytorch", cast)) == 1
    assert "error: the plug-in's parameters are not fp32" in capsys.readouterr().err


def test_slow_weights_may_rest_between_evals(run, capsys):
    run("""
        plain_step = step
        def step(workload, state, model, batch, rng):
            state["calls"] = state.get("calls", 0) + 1
            state["calls"] == 6 and plain_step(workload, state, model, batch, rng)
            return state, model
    """)
    assert "haven't moved" not in capsys.readouterr().err


def test_a_step_may_draw_many_batches_and_the_tokens_follow_the_queue(run, lab):
    result = run("""
        def data_selection(workload, input_queue, *unused):
            return input_queue
        plain_step = step
        def step(workload, state, model, queue, rng):
            for _ in range(7):
                plain_step(workload, state, model, next(queue), rng)
            return state, model
    """)
    assert (result["global_step"], result["steps"], result["tokens"]) == (6, 42, 42 * 8 * 16)
    many = trials.losses(lab.trial("pytorch"))[5]
    run(max_global_steps=35, overwrite=True)
    assert trials.losses(lab.trial("pytorch"))[35] == many


@pytest.mark.parametrize("error", ["ValueError", "KeyError"])
def test_an_unknown_workload_name_gets_the_default_batch_and_a_notice(run, lab, capsys, error):
    unknowing = (
        f"def get_batch_size(name): raise {error}(name)\nget_eval_batch_size = get_batch_size"
    )
    result = run(unknowing, batch_size=None, workload=lab.workload(batch_size=3))
    assert result["provenance"]["execution"]["batch_size"] == 3
    assert "the workload's default of 3 is used" in capsys.readouterr().err


def test_the_plugins_sizes_are_used_and_the_flag_beats_them(run):
    sizing = """
        def get_batch_size(name): return 4
        def get_eval_batch_size(name): return 3
        def on_step(workload, global_step): seen.append(workload.eval_batch_size)
    """
    for flag, size in ((None, 4), (2, 2)):
        assert run(sizing, batch_size=flag, overwrite=True)["tokens"] == 6 * size * 16
    assert seen == [3] * 6


def test_a_short_step_hint_and_a_run_that_outlasts_it_get_warnings(run, lab, capsys):
    run(workload=lab.workload(step_hint=5))
    warnings = capsys.readouterr().err
    assert "warm-ups may round to 0" in warnings
    assert warnings.count("outlasted the step hint of 5") == 1


def test_pytorch_setup_leaves_fp32_in_fp32(run):
    result = run("def on_step(*unused): seen.append(torch.get_float32_matmul_precision())")
    assert seen == ["highest"] * 6
    assert result["provenance"]["precision"]["changed_by_plugin"] is False


@pytest.mark.parametrize(
    "change",
    [
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
def test_a_precision_set_on_import_is_put_back(run, capsys, change):
    result = run(f"{change}\ndef on_step(*_): seen.append(torch.get_float32_matmul_precision())")
    assert seen == ["highest"] * 6
    assert result["provenance"]["precision"]["changed_by_plugin"] is True
    assert "set back to fp32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("framework", "change"),
    [
        ("pytorch", "torch.set_float32_matmul_precision('high')"),
        ("jax", "jax.config.update('jax_default_matmul_precision', 'bfloat16')"),
    ],
)
def test_a_precision_set_in_a_step_marks_the_run(run, framework, change):
    result = run(
        f"def step(workload, state, params, *_): {change}; return state, params", framework
    )
    assert "the plug-in changed the matmul precision during training" in result["non_standard"]
