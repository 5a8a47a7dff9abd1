"""Imports a plug-in, and checks that it has AlgoPerf's functions."""

import dataclasses
import hashlib
import importlib.machinery
import importlib.util
import inspect
import numbers
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import flags

from timetrial.common import frozen_sources
from timetrial.common.errors import UsageError
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import compat, plugin_files, plugin_source
from timetrial.runners.plugins.compat import pmap_source
from timetrial.submissions import optimizer_formats
from timetrial.workloads import families
from timetrial.workloads.adapter import Adapter

_REQUIRED = ("get_batch_size", "init_optimizer_state", "data_selection", "update_params")
_KEYWORDS = (
    *("workload", "current_param_container", "current_params_types", "model_state"),
    *("hyperparameters", "loss_type", "optimizer_state", "eval_results", "global_step", "rng"),
)


@dataclasses.dataclass(frozen=True)
class Plugin:
    module: types.ModuleType
    #: The plug-in's file, then the files beside it or in the working folder that it imported.
    files: tuple[Path, ...]
    sha256: str

    @property
    def prepare_for_eval(self) -> Callable[..., Any] | None:
        return getattr(self.module, "prepare_for_eval", None)

    @property
    def takes_train_state(self) -> bool:
        return "train_state" in inspect.signature(self.module.update_params).parameters

    def batch_size(self, workload: Adapter, asked: int | None, warn: Callable[[str], None]) -> int:
        task, devices = workload.task, workload.device_count
        notice = (
            f"the plug-in has no batch size for {task.name}, so the workload's default of "
            f"{task.batch_size} is used. --batch_size sets another."
        )
        size = asked or self.size_for("get_batch_size", task.name, lambda: warn(notice))
        namesake = families.built_in().get(task.name, task)
        if namesake.family != task.family and not asked and size == namesake.batch_size:
            size = None  # The answer was about the built-in workload of that name.
        size = size or task.batch_size
        check_divides(size, devices)
        return size

    def size_for(
        self, function: str, workload_name: str, if_unknown: Callable[[], None] = lambda: None
    ) -> int | None:
        """What a batch size function says. None leaves it to the workload."""
        if not hasattr(self.module, function):
            return None
        try:
            size = getattr(self.module, function)(workload_name)
        except (ValueError, KeyError, NotImplementedError):
            if_unknown()
            return None
        if size is None:
            return None
        if not isinstance(size, numbers.Integral) or int(size) < 1:
            raise UsageError(f"{function} returned {size!r}. It must be a whole number above 0.")
        return int(size)


def check_divides(batch_size: int, devices: int) -> None:
    if batch_size % devices:
        raise UsageError(
            f"a batch size of {batch_size} doesn't divide among {devices} devices. "
            f"Pass a --batch_size that is a multiple of {devices}."
        )


def load(path: Path, framework: str | None = None) -> Plugin:
    compat.install_aliases(framework)
    # Plug-ins log through absl, which complains until its global flags are parsed.
    flags.FLAGS.mark_as_parsed()
    roots = plugin_files.roots_of(path)
    sys.path[:0] = [str(root) for root in roots if str(root) not in sys.path]
    before = set(sys.modules)
    module = _execute(path)
    _check_functions(module, path)
    imported = (sys.modules[name] for name in sorted(sys.modules.keys() - before))
    own = (plugin_files.own_file(module, roots) for module in imported)
    files = tuple(dict.fromkeys([path, *filter(None, own)]))
    digest = hashlib.sha256(b"".join(frozen_sources.read(file) for file in files))
    return Plugin(module, files, digest.hexdigest())


def _execute(path: Path) -> types.ModuleType:
    """Runs the file inside stand-in packages for its folders, so that relative imports work."""
    for earlier in [name for name in sys.modules if name.startswith(plugin_files.PACKAGE)]:
        del sys.modules[earlier]
    name = ""
    folders = (path.parent.parent.parent, path.parent.parent, path.parent)
    for part, folder in zip((plugin_files.PACKAGE, ".parent", ".folder"), folders, strict=True):
        name += part
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(folder)]
    name += "." + path.stem.replace(".", "_")
    module_spec = importlib.machinery.ModuleSpec(name, None, origin=str(path))
    module_spec.has_location = True
    sys.modules[name] = module = importlib.util.module_from_spec(module_spec)
    # From the source: cached bytecode can miss an edit made within a second of the last run.
    exec(compile(frozen_sources.read(path), path, "exec", dont_inherit=True), vars(module))
    return module


def _check_functions(module: types.ModuleType, path: Path) -> None:
    if missing := [name for name in _REQUIRED if not callable(getattr(module, name, None))]:
        raise UsageError(
            f"{path} doesn't define {', '.join(missing)}. docs/submissions.md has the signatures."
        )
    names = (*_REQUIRED, "prepare_for_eval")
    for name in _REQUIRED:
        if (own_name := getattr(getattr(module, name), "__name__", name)) in {*names} - {name}:
            raise UsageError(
                f"{name} in {path} is the function {own_name}. from_optimizer returns them in this "
                f"order: {', '.join(names)}."
            )
    for name, extra in (("update_params", ["batch"]), ("prepare_for_eval", [])):
        if (function := getattr(module, name, None)) is None:
            continue
        signature = inspect.signature(function)
        if name == "update_params" and "train_state" in signature.parameters:
            extra.append("train_state")
        try:
            signature.bind(**dict.fromkeys((*_KEYWORDS, *extra)))
        except TypeError as error:
            raise UsageError(
                f"{name} in {path} can't be called with AlgoPerf's keywords: {error}. "
                "docs/submissions.md has the signatures."
            ) from None


def in_formats(plugin: Plugin, options: Options) -> Plugin:
    """The plug-in with `--state_precision` and `--weight_precision` applied around it."""
    if not (formats := options.execution.narrow_formats):
        return plugin
    framework = options.framework
    uses_pmap = framework == "jax" and pmap_source.is_mentioned(plugin.files)
    if uses_pmap or not plugin_source.uses_recipe(plugin.files):
        raise UsageError(
            f"{plugin.files[0]} doesn't use --{next(iter(formats))}. Drop the flag, or make the "
            f"plug-in with from_optimizer of timetrial.submissions.{framework}_recipe."
        )
    operations = importlib.import_module(f"timetrial.submissions.{framework}_formats").OPERATIONS
    own, module = vars(plugin.module), types.ModuleType(plugin.module.__name__)
    vars(module).update(own | optimizer_formats.with_formats(operations, own))
    return dataclasses.replace(plugin, module=module)


def check_helper_flags(options: Options, plugin: Plugin) -> None:
    """Refuses a flag that only the gradient helpers act on, if the plug-in imports none."""
    flags = {
        "--micro_batch_size": options.micro_batch_size,
        "--sharding=fsdp": options.sharding == "fsdp",
    }
    for flag in (flag for flag, is_given in flags.items() if is_given):
        if not plugin_source.uses_gradient_helper(plugin.files):
            raise UsageError(
                f"{plugin.files[0]} doesn't use {flag}. Drop the flag, or compute "
                f"gradients with timetrial.submissions.{options.framework}_gradients."
            )
