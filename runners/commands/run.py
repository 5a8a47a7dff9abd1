"""`timetrial run`."""

from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps import scheduling, sweep


def main(argv: list[str]) -> int:
    return sweep.run(scheduling.Request.of(run_flags.parse(argv)))
