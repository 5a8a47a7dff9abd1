import math

import click_speed
import image_speed
import pytest

from timetrial.datasets import decoded

pytestmark = pytest.mark.slow


def test_the_image_benchmark_runs_every_contender(tmp_path, monkeypatch):
    monkeypatch.setattr(image_speed, "in_child", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(image_speed, "_MANY_WORKERS", 3)
    monkeypatch.setattr(decoded, "FEWEST_FOR_WORKERS", 1)
    monkeypatch.setattr(image_speed, "_BATCH_SIZE", 2)
    monkeypatch.setattr(image_speed, "_ROUNDS", 1)
    image_speed.write_photos(tmp_path, count=6)
    assert [0 < each.value < math.inf for each in image_speed.measure(tmp_path, 1)] == [True] * 11


def test_the_click_benchmark_runs_the_real_command(tmp_path):
    assert [0 < each.value < math.inf for each in click_speed.measure(tmp_path, 2000)] == [True] * 6
