"""`score`'s precision study, over a paper's settings that differ only in their precision."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from timetrial.scoring import precisions, studies
from timetrial.scoring.leaderboard import Column, Entry
from timetrial.scoring.optimizers import Optimizer
from timetrial.scoring.paper import drawing, figures, tables
from timetrial.scoring.paper.drawing import Drawing, Pen
from timetrial.scoring.paper.formats import Table
from timetrial.scoring.paper_report.results import Results, Row
from timetrial.scoring.verdicts import comparisons, precision
from timetrial.scoring.verdicts.precision import Effect

_KEYS = ("precision", *precisions.FORMATS)


def effects(results: Results) -> dict[str, list[Effect]]:
    """By what the settings share."""
    groups = results.groups(lambda key: key in _KEYS)
    return {name: found for name, rows in groups.items() if (found := _study(name, rows))}


def _study(name: str, rows: Sequence[Row]) -> list[Effect]:
    optimizers, baseline = [], rows[0].tuned
    for label, own in studies.grouped(rows, lambda row: row.tuned.label).items():
        ran = (row.sample.result for row in own if row.sample)
        known = {
            r.facts["precision"]: r for r in ran if r.facts.get("precision") in precisions.RANKS
        }
        modes = sorted(known, key=precisions.RANKS.__getitem__)
        entries = (Entry(f"{label} in {mode}", label, {name: known[mode]}) for mode in modes)
        optimizers.append(Optimizer(label, tuple(entries)))
    column = Column(name, rows[0].setting.workload, scored=False)
    found = precision.study(optimizers, next(iter(optimizers[0].entries), None), column, {})
    unlike = {row.tuned.label for row in rows if bool(row.tuned.space) != bool(baseline.space)}
    return [_in_doubt(one) if one.optimizer.name in unlike else one for one in found]


def _in_doubt(effect: Effect) -> Effect:
    """Only the optimizer that is tuned in each format can make up for one."""
    doubted = {
        key: dataclasses.replace(
            one, verdict=comparisons.OPEN, doubt=comparisons.UNEQUAL_TUNING, advice=""
        )
        for key, one in effect.interactions.items()
    }
    return dataclasses.replace(effect, interactions=doubted)


def study_tables(results: Results, found: Mapping[str, list[Effect]]) -> Iterator[Table]:
    for name, own in found.items():
        yield from tables.of_effects(name, own, results.given.optimizers[0].label)


def study_figures(found: Mapping[str, list[Effect]], pens: Mapping[str, Pen]) -> list[Drawing]:
    """`pens` has each optimizer's colour."""
    drawn, taken = [], set[str]()
    colors = {pen.optimizer: pen.color for pen in pens.values()}
    with drawing.theme():
        for name, own in found.items():
            optimizers = list({one.optimizer.name: one.optimizer for one in own}.values())
            figure = figures.precision_figure(own, drawing.pens_of(optimizers, colors))
            figure.suptitle(drawing.title(name), x=0.02, ha="left", fontsize=7.5)
            file = figures.file_name(taken, "precision", name)
            drawn.append(drawing.render(figure, file, figures.PRECISION_CAPTION))
    return drawn
