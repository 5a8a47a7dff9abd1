import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from timetrial.common import machine

# Before any framework or cloud client loads: nothing may look for a TPU, a bucket or credentials.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
# The tests run side by side on tiny models, where more threads only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# JAX would take most of a GPU for itself, and leave none for PyTorch or a child process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Each of the many child processes would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell makes its background jobs ignore Ctrl-C, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# With both frameworks loaded, a full collection walks a great many objects.
gc.set_threshold(50_000)
sys.path.append(str(Path(__file__).parent / "support"))
sys.path.append(str(Path(__file__).parents[1] / "scripts"))

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU tests instead of the others")


def pytest_configure(config):
    # The other tests assert what a CPU does, so they are kept on it.
    if not config.getoption("gpu"):
        os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu") is not None
    if needs_gpu and not (item.config.getoption("gpu") and machine.count_gpus()):
        pytest.skip("needs an NVIDIA GPU and `make test-gpu`")
    if item.config.getoption("gpu") and not needs_gpu:
        pytest.skip("runs on the CPU, without --gpu")
    if needs_gpu:  # Or it would pass on the CPU, and count as a GPU test.
        import models

        named = getattr(item, "callspec", None) and item.callspec.params.get("framework")
        framework = named or ("jax" if "jax" in item.path.name else "pytorch")
        pytest.importorskip("torch" if framework == "pytorch" else "jax")
        if models.build(framework).platform != "gpu":
            pytest.skip(f"this build of {framework} can't use the GPU")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    is_worker = hasattr(session.config, "workerinput")
    if session.config.getoption("gpu") and not is_worker and not reporter.stats.get("passed"):
        reporter.write_line("\nerror: no GPU test ran and passed.", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Converted data goes here, and not to the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIMETRIAL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def synthetic_data(tmp_path_factory):
    """Takes the place of `sotu_data` on a GPU machine, which may not have the corpus."""
    from timetrial.benchmarks.gpu_check import synthetic

    folder = tmp_path_factory.mktemp("synthetic")
    synthetic.prepare(folder)
    return folder


@pytest.fixture(scope="session")
def sotu_data(tmp_path_factory):
    """A --data_dir that holds the sotu corpus."""
    from timetrial.datasets.text.prepare import prepare_sotu

    folder = tmp_path_factory.mktemp("data")
    prepare_sotu(str(folder / "sotu"))
    return folder


@pytest.fixture
def quick_compiles(request, monkeypatch):
    """Turns LLVM's optimizer off, in child processes too. It takes half of a tiny JAX trial."""
    if request.config.getoption("gpu") or request.node.get_closest_marker("fully_optimized"):
        yield
        return
    import jax  # Before the variable is set, or it would become this process's default.

    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def lab(request, tmp_path, quick_compiles):
    from trials import Lab

    data = "synthetic_data" if request.config.getoption("gpu") else "sotu_data"
    return Lab(tmp_path, request.getfixturevalue(data))


@pytest.fixture
def started(monkeypatch):
    """Runs each trial of a sweep in this process, and lists them."""
    from timetrial.runners.sweeps.worker import Worker
    from timetrial.runners.trials import trial

    ran = []
    monkeypatch.setattr(Worker, "run", lambda _, job, *unused: ran.append(job) or trial.run(job))
    return ran


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Makes the machine show GPUs that no framework can use."""

    def install(gpus=4, driver="535.183.01", failure=None):
        listing = "".join(f"GPU {n}: NVIDIA A100 (UUID: GPU-{n})\n" for n in range(gpus))
        script = f"""if [ "$1" = -L ]; then printf '{listing}'; else echo {driver}; fi"""
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\n{f'echo {failure}; exit 18' if failure else script}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
        # Not unset, or a real GPU would be found.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(f"GPU-{n}" for n in range(gpus)))
        monkeypatch.delenv("JAX_PLATFORMS", raising=False)

    return install
