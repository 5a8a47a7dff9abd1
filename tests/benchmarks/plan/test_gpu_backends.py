import jax
import pytest

from timetrial.benchmarks.plan import program


@pytest.mark.parametrize("message", ["Couldn't find output tile sizes that satisfy", "Other"])
def test_only_a_tiling_that_does_not_fit_leaves_triton_out(message, monkeypatch):
    def compile_and_read(*arguments):
        if arguments[-1]["xla_gpu_enable_triton_gemm"]:
            raise jax.errors.JaxRuntimeError(f"INTERNAL: {message}")
        return {"fits": True, "memory_bytes": 7}

    monkeypatch.setattr(program, "_compile_and_read", compile_and_read)
    if message == "Other":
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            program.describe_on_gpu(None, 10)
    else:
        assert list(program.describe_on_gpu(None, 10)["backends"]) == ["cublas"]
