from timetrial.workloads.task import Task as Definition

__all__ = ["Definition"]
