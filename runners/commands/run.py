"""`timetrial run`."""

from timetrial.runners.base import console
from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps import request, sweep


def main(argv: list[str]) -> int:
    return sweep.run(*request.requests_of(run_flags.parse(argv, console.say)))
