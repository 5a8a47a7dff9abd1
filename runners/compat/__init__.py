"""AlgoPerf's module names, so that its plug-ins run unchanged. Nothing else uses them."""

import importlib.machinery
import importlib.util
import sys

from timetrial.workloads import spec

_PACKAGES = ("algoperf", "algorithmic_efficiency")


def install_aliases() -> None:
    """Makes this folder importable under AlgoPerf's names, ahead of any real AlgoPerf."""
    for name in _PACKAGES:
        package_spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        package_spec.submodule_search_locations = list(__path__)
        package = importlib.util.module_from_spec(package_spec)
        vars(package)["spec"] = spec
        sys.modules.update({name: package, f"{name}.spec": spec})
