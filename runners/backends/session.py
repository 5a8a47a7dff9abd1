"""Starts a framework for one trial: its environment, its compile caches and its ranks."""

import contextlib
import gc
import importlib
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from types import ModuleType

from timetrial.common import patching
from timetrial.common.errors import CommandError, UsageError
from timetrial.runners.backends import jax_gpus
from timetrial.runners.backends.interface import Backend
from timetrial.runners.base.options import Options
from timetrial.runners.base.ranks import Cluster

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def is_one_of_several(options: Options) -> bool:
    """Whether this process is one of several ranks, as far as can be told without a framework."""
    under_torchrun = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if options.framework == "jax" and under_torchrun and not options.joins_jax_cluster:
        raise UsageError("JAX uses all of a host's devices from one process. Don't use torchrun.")
    return under_torchrun or options.joins_jax_cluster


@contextlib.contextmanager
def open_backend(options: Options) -> Iterator[Backend]:
    """With several ranks, an error inside the block ends every rank's process."""
    with (
        tempfile.TemporaryDirectory(prefix="timetrial-", ignore_cleanup_errors=True) as scratch,
        patching.environment(_environment(options, scratch)),
    ):
        backend = import_backend(options.framework).Backend(options)
        try:
            yield backend
        except BaseException as error:
            if isinstance(backend.ranks, Cluster):
                backend.ranks.abort(error, report)
            raise
        backend.ranks.close()


def report(error: BaseException) -> int:
    """Prints the error as the command would, and returns the exit status for it."""
    if isinstance(error, CommandError):
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return 130
    traceback.print_exception(error)
    return 1


def import_backend(framework: str) -> ModuleType:
    """A framework's objects live as long as the process, so the collector is kept off them.

    Walking them again and again takes about half the time of importing PyTorch and exiting.
    """
    name = f"timetrial.runners.backends.{framework}"
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.collect()  # Or the caller's garbage would be frozen too.
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _environment(options: Options, scratch: str) -> dict[str, str]:
    """The settings that the frameworks read when they start."""
    variables = jax_gpus.pool_environment() if options.framework == "jax" else {}
    if not options.reuse_compile_cache:
        variables |= {name: os.path.join(scratch, name.lower()) for name in _CACHE_VARIABLES}
    if options.set_pytorch_max_split_size:
        variables |= _extended("PYTORCH_CUDA_ALLOC_CONF", ",", "max_split_size_mb:256")
    if options.deterministic:
        variables["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        # Autotuning may pick other kernels in another process.
        flags = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
        variables |= _extended("XLA_FLAGS", " ", flags)
    return variables


def _extended(name: str, separator: str, addition: str) -> dict[str, str]:
    return {name: separator.join(filter(None, (os.environ.get(name), addition)))}
