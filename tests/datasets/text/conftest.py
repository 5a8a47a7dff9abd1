import uuid

import fsspec
import pytest

from timetrial.datasets.text import manifest, prepare, tokenization


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TIMETRIAL_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def small_shards(monkeypatch):
    """Many shards, batches and checkpoints from a few kilobytes of text."""
    monkeypatch.setattr(manifest, "SHARD_TOKENS", 500)
    monkeypatch.setattr(tokenization, "_BATCH_DOCUMENTS", 5)
    monkeypatch.setattr(prepare, "_CHECKPOINT_PERIOD_SEC", 0)


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    memory = fsspec.filesystem("memory")
    if memory.exists(url):
        memory.rm(url, recursive=True)
