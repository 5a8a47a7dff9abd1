"""`timetrial run`."""

from timetrial.runners import planning, run_flags, sweep


def main(argv: list[str]) -> int:
    return sweep.run(planning.Request.of(run_flags.parse(argv)))
