"""Image classes, with RandAugment and mixup."""

from timetrial.workloads.vision import task
from timetrial.workloads.vit.built_in import OFFICIAL, TWIN


class Task(task.Task):
    built_in = (OFFICIAL, TWIN)
    official_data = task.imagenet(test_target=0.6519)
    mixes = True
