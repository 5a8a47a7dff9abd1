import importlib.util

import pytest
from trials import ROOT


@pytest.fixture
def entrypoint(monkeypatch):
    for name in ("LOCAL_RANK", "PET_NNODES", "PET_NPROC_PER_NODE"):
        monkeypatch.delenv(name, raising=False)
    spec = importlib.util.spec_from_file_location("entrypoint", ROOT / "docker/entrypoint.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
