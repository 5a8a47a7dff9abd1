"""Which arm of a spiral is a point on?"""

import dataclasses

import numpy as np

from timetrial.datasets.examples import Data
from timetrial.workloads import losses
from timetrial.workloads.family import DataSource, Family
from timetrial.workloads.param_spec import ParamSpec, lecun
from timetrial.workloads.settings import Size
from timetrial.workloads.task import Arrays, Metric, Task

ARMS = 3


@dataclasses.dataclass(frozen=True)
class SpiralsConfig:
    width: Size

    def param_spec(self):
        spec = ParamSpec(self.width, "2", "head")
        spec.layer("0", "hidden", (self.width, 2), lecun)
        spec.layer("2", "head", (ARMS, self.width), lecun)
        return spec


def points(count, seed):
    draws = np.random.RandomState(seed)
    arms, radii = draws.randint(ARMS, size=count), draws.uniform(0.2, 2, count)
    angles = 2 * np.pi * arms / ARMS + radii
    return Arrays(
        inputs=np.stack((np.cos(angles), np.sin(angles)), 1) * radii[:, None], targets=arms
    )


def data(*unused):
    return Data(points(512, 0), points(128, 1), fingerprint="spirals", source="spirals")


FAMILY = Family(
    package=__package__,
    config=SpiralsConfig,
    data={None: DataSource(locate=lambda task, data_dir: "", open=data)},
    synthetic=data,
    compute_metrics=lambda task, data, outputs: losses.compute_metrics(outputs),
    metric_names=("loss", "accuracy"),
)
BUILT_IN = (
    Task(
        name="spirals",
        family=FAMILY,
        config=SpiralsConfig(width=32),
        metric=Metric("accuracy", higher_is_better=True),
        target=0.9,
        budget_sec=60,
        eval_period_sec=0.1,
        step_hint=1000,
        batch_size=32,
        eval_batch_size=128,
    ),
)
