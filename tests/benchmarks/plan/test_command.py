"""The parts of `timetrial plan` that need no accelerator's compiler."""

import dataclasses
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import models
import pytest

from timetrial.benchmarks.plan import command, costs, program, sizer_jax
from timetrial.benchmarks.plan.topology import Topology
from timetrial.common.errors import UsageError
from timetrial.runners import dispatch
from timetrial.runners.plugins import loading, plugin_source


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "missing --topology"),
        (["--topology=v6e-4"], "such as v6e:2x2"),
        (["--topology=v6e:0x2"], "such as v6e:2x2"),
        (["--topology=v6:2x2"], "Did you mean 'v6e'"),
        (["--topology=v4:2x2"], "3 axes, as in v4:2x2x1"),
        (["--topology=v6e:999x999"], "which no slice has"),
        (["--topology=v6e:2x2", "--precision=fp64"], "unknown --precision"),
        (["--topology=h100:1", "--precision=fp16"], "can't size a run in fp16"),
        (["--topology=v6e:2x2", "--batch_size=0"], "must be above 0"),
        (["--topology=v6e:2x2", "--submission_path=adam"], "no plug-in file"),
        (["--topology=V6E:2X2"], "make tpu-env"),
        (["--topology=a100:4"], "a100-"),
        (["--topology=h100:2x2"], "one count of GPUs"),
        (["--topology=h100:0"], "such as a100-40gb:4"),
        (["--topology=A100-40GB:4"], "make gpu-env"),
        (["--topology=v6e:2x2", "--framework=pytorch"], "a TPU runs JAX"),
        (["--topology=h100:3", "--framework=pytorch"], "doesn't divide among 3 devices"),
    ],
)
def test_a_mistake_gets_a_short_message(flags, message, capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setitem(sys.modules, "jax_plugins", None)
    assert dispatch.main(["plan", "--workload=sotu_lm", f"--output_dir={tmp_path}", *flags]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 2


def test_an_output_folder_that_cant_be_written_is_refused_before_compiling(tmp_path, monkeypatch):
    monkeypatch.setattr(Topology, "check_compiler", lambda self: None)
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="can't write to --output_dir"):
        command.main(["--workload=sotu_lm", "--topology=v6e:2x2", f"--output_dir={tmp_path}/file"])


def test_jax_is_not_imported_before_libtpus_environment_is_set():
    script = (
        "import sys; from timetrial.benchmarks.plan import command, costs;"
        "sys.exit('jax' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    needed = {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    }
    assert needed.items() <= Topology.parse("v5e:2x4").environment().items()


@pytest.mark.parametrize("name", ["nadamw", "schedule_free_adamw"])
def test_a_model_of_a_terabyte_is_traced_without_its_weights(name):
    workload = models.build("jax", dataclasses.replace(models.SMALL, width=2**18, layers=1))
    training = sizer_jax.Training(workload, loading.load(plugin_source.locate(name, "jax")))
    inputs = jax.tree.leaves(training.lower(8).args_info)
    donated = sum(4 * jax.ShapeDtypeStruct(x.shape, x.dtype).size for x in inputs if x.donated)
    weights = program.bytes_per_device(jax.tree.leaves(workload.abstract_model()))
    assert weights > 1e12
    assert donated == pytest.approx(3 * weights)


def test_a_step_that_needs_values_is_refused():
    module = types.SimpleNamespace(
        init_optimizer_state=lambda *unused: jnp.zeros(()),
        data_selection=lambda *unused: None,
        update_params=lambda optimizer_state, **unused: float(optimizer_state),
    )
    training = sizer_jax.Training(models.build("jax"), loading.Plugin(module, (), ""))
    with pytest.raises(UsageError, match="update_params reads an array's value"):
        training.lower(8)


@pytest.mark.parametrize(
    ("message", "needed"),
    [
        ("temporaries (512.00G) exceeds available HBM (15.75G).", 512 * 2**30),
        ("Used 1.50T of 15.75G hbm. Exceeded hbm capacity by 1.48T.\n\nTotal", 3 * 2**39),
        ("Ran out of memory in memory space vmem", None),
    ],
)
def test_the_compilers_refusal_gives_the_memory_needed(message, needed):
    step = program.refusal(f"RESOURCE_EXHAUSTED: {message}")
    assert (step["fits"], step["memory_bytes"]) == (False, needed)
    assert step["compiler_error"] == message.splitlines()[0]


def test_the_fingerprint_of_a_cpu_program():
    compiled = jax.jit(jnp.matmul).lower(jnp.ones((8, 16)), jnp.ones((16, 32))).compile()
    assert costs.of_compiled(compiled) == {
        "flops": 2 * 8 * 16 * 32,
        "bytes_accessed": 4 * (8 * 16 + 16 * 32 + 8 * 32),
        "collectives": [],
    }


def test_an_asynchronous_collective_counts_once_and_a_combined_one_by_dtype():
    text = """
      %a = (bf16[2,8]{1,0}, bf16[8,8]{1,0}) all-gather-start(%x), dimensions={0}
      %b = bf16[8,8]{1,0:T(8,128)(2,1)} all-gather-done(%a)
      ROOT %c = (f32[4]{0}, /*index=1*/f32[]{:T(128)}, s32[3]{0}) all-reduce(%p, %q, %r)
      %all-reduce-user = f32[4]{0} negate(%all-reduce.1), metadata={op_name="x = all-reduce("}
    """
    assert costs.collectives(text) == [
        {"kind": "all-gather", "dtype": "bf16", "count": 1, "bytes": 128},
        {"kind": "all-reduce", "dtype": "f32", "count": 1, "bytes": 20},
        {"kind": "all-reduce", "dtype": "s32", "count": 1, "bytes": 12},
    ]


def test_a_collective_that_a_chain_of_fusions_repeats_counts_once():
    text = """
      %a = bf16[8,8]{1,0} all-gather(%x), channel_id=1, frontend_attributes={chain_id="0"}
      %b = bf16[8,8]{1,0:S(1)} all-gather(%y), channel_id=1, frontend_attributes={chain_id="0"}
      %c = bf16[8,8]{1,0} all-gather(%z), channel_id=1, frontend_attributes={chain_id="1"}
      %d = f32[4]{0} all-reduce(%p), channel_id=1
      %e = f32[4]{0} all-reduce(%q), channel_id=1
    """
    assert costs.collectives(text) == [
        {"kind": "all-gather", "dtype": "bf16", "count": 2, "bytes": 256},
        {"kind": "all-reduce", "dtype": "f32", "count": 2, "bytes": 32},
    ]
