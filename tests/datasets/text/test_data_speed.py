import math

import data_samples as samples
import data_speed
import pytest

from timetrial.datasets.text import manifest, verification
from timetrial.datasets.text.shards import open_dataset


def test_a_missed_goal_is_reported():
    assert "MISSED" in str(data_speed.Result("share", 0.69, at_least=0.7))
    assert "MISSED" in str(data_speed.Result("seek", 2.0, below=2))
    assert str(data_speed.Result("share", 0.7, at_least=0.7)).endswith("met")


def test_the_loader_benchmark_runs_on_a_real_data_set(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "SHARD_TOKENS", 400_000)
    monkeypatch.setattr(verification, "CLOCK_TICK_SEC", 0)
    results = list(data_speed.measure_loader(tmp_path / "sparse", num_tokens=1_000_000))
    assert [0 < result.value < math.inf for result in results] == [True] * 3
    assert open_dataset(str(tmp_path / "sparse")).train.num_tokens == 1_000_000


@pytest.mark.slow
def test_the_prepare_benchmark_runs_the_real_command(tmp_path):
    samples.gpt2_file()
    results = list(data_speed.measure_prepare(tmp_path, megabytes=0.2, ending="parquet"))
    assert [0 < result.value < math.inf for result in results] == [True] * 7
    small, large = (open_dataset(str(tmp_path / name)) for name in ("0.2MB", "2MB"))
    assert 8 < large.train.num_tokens / small.train.num_tokens < 12
