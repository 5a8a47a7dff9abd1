"""The twin's rows: did a flight from New York in 2013 arrive over 15 minutes late?"""

import functools
from pathlib import Path

from timetrial.datasets import conversions, locks

_NUMBERS = ["hour", "distance", "temp", "humid", "wind_speed", "precip", "visib", "pressure"]
_CATEGORIES = ["carrier", "origin", "dest", "tailnum", "hour", "month", "date", "weekday"]
_LATE_MINUTES = 15
_HELD_OUT_ONE_IN = 10


def as_tables(file: Path) -> locks.Use:
    """A folder like a user's own. The weather is that of the scheduled hour."""
    sources = [file, file.with_name("weather.csv")]
    return conversions.made("flight-tables", sources, functools.partial(_write, file))


def _write(file: Path, folder: Path) -> None:
    import pandas

    weather = pandas.read_csv(file.with_name("weather.csv"))
    weather = weather.drop(columns=["year", "month", "day", "hour"])
    flights = pandas.read_csv(file).dropna(subset="arr_delay")
    flights = flights.merge(weather, "left", ["origin", "time_hour"], validate="many_to_one")
    dates = pandas.to_datetime(flights[["year", "month", "day"]]).dt
    flights = flights.assign(
        late=(flights.arr_delay > _LATE_MINUTES).astype(int),
        date=dates.day_of_year,
        weekday=dates.day_of_week,
        precip=(100 * flights.precip).round(),
        pressure=(flights.pressure - 1013).round(),
    )
    rows = flights[["late", *_NUMBERS, *_CATEGORIES]]
    is_held_out = flights.index % _HELD_OUT_ONE_IN == 0
    for split, own in (("train", rows[~is_held_out]), ("validation", rows[is_held_out])):
        own.to_csv(
            folder / f"{split}.tsv", sep="\t", header=False, index=False, float_format="%.6g"
        )
