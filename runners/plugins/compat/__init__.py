"""AlgoPerf's module names, so that its plug-ins run unchanged. Nothing else uses them."""

import importlib.machinery
import importlib.util
import sys
import traceback
import types

from timetrial.workloads import spec

_PACKAGES = ("algoperf", "algorithmic_efficiency")
_OFFERED = ("spec", "pytorch_utils", "jax_sharding_utils", "random_utils", "param_utils")
#: AlgoPerf's launch scripts pass this flag to every run.
IGNORED_FLAG = "pytorch_eval_num_workers"


def install_aliases(framework: str | None = None) -> None:
    """Makes this folder importable under AlgoPerf's names, ahead of any real AlgoPerf."""
    for name in _PACKAGES:
        package_spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        package_spec.submodule_search_locations = list(__path__)
        package = importlib.util.module_from_spec(package_spec)
        vars(package).update(spec=spec, _framework=framework)
        sys.modules.update({name: package, f"{name}.spec": spec})


def explain_missing(error: BaseException) -> str | None:
    """If the error is about a part of AlgoPerf that isn't here: a message with those that are."""
    home = getattr(error, "obj", None)
    if isinstance(error, ImportError):
        name = error.name or ""
    else:
        name = home.__name__ if isinstance(home, types.ModuleType) else ""
    if name.partition(".")[0] not in _PACKAGES and name != spec.__name__:
        return None
    offered = getattr(sys.modules.get(name), "__all__", _OFFERED)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{place.filename}, line {place.lineno}: {str(error).partition(' (')[0]}.\n"
        f"Of that part of AlgoPerf, timetrial offers {', '.join(offered)}."
    )
