"""Image classes, with random crops and flips."""

from timetrial.workloads.resnet.built_in import OFFICIAL, TWIN
from timetrial.workloads.vision import task


class Task(task.Task):
    built_in = (OFFICIAL, TWIN)
    official_data = task.imagenet(test_target=0.656)
    mixes = False
