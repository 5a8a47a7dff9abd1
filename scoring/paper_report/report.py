"""Everything that `timetrial paper` prints and writes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from timetrial.common.storage import Folder
from timetrial.scoring import diagnostics, outputs
from timetrial.scoring.diagnostics import Diagnostics
from timetrial.scoring.paper import formats, layers
from timetrial.scoring.paper.drawing import Drawing
from timetrial.scoring.paper_report import figures, precision, results, tables
from timetrial.scoring.paper_report.inputs import ReportInput
from timetrial.scoring.paper_report.results import Row
from timetrial.scoring.trial_facts import spelled
from timetrial.scoring.verdicts import comparisons

_VERDICTS = {comparisons.OPEN: "not resolved"}


@dataclasses.dataclass(frozen=True)
class Report:
    printed: str
    warnings: list[str]
    results: pd.DataFrame
    files: dict[str, bytes]


def make(given: ReportInput) -> Report:
    found = results.read(given)
    main, scaling = list(tables.main(found)), list(tables.scaling(found))
    tuning = [tables.search_spaces(found), *tables.chosen(found)]
    ablations, drawn = list(tables.ablations(found)), figures.draw(found)
    costs, by_layer = _diagnostics(found)
    measured = {
        t.folder: diagnostics.read(Folder.at(t.folder)) for r in found.rows for t in r.tuned.tried
    }
    effects = precision.effects(found)
    study = list(precision.study_tables(found, effects))
    drawn["precision"] = precision.study_figures(effects, figures.pens_of(found))
    every = [*main, *scaling, *study, *tuning, *ablations, *costs]
    frame = pd.DataFrame([_key(row) | _result(row) for row in found.rows])
    tried = [
        _key(row)
        | {"trial": number, "value": trial.value, "status": trial.status, "folder": trial.folder}
        | {f"hparam_{name}": value for name, value in (row.tuned.fixed | trial.point).items()}
        | measured[trial.folder].columns()
        for row in found.rows
        for number, trial in enumerate(row.tuned.tried, 1)
    ]
    page = outputs.template("paper.html", figures.pens_of(found)).render(
        given=given,
        warnings=found.warnings,
        costs=costs,
        tables={"main": main, "scaling": scaling, "tuning": tuning, "ablations": ablations},
        precision_tables=study,
        drawn=drawn,
        layers=by_layer,
        every_trial=[each for row in found.rows for each in _every_trial(row, measured)],
    )
    texts = {
        "results.csv": outputs.frame_csv(frame),
        **({"tuning.csv": outputs.frame_csv(pd.DataFrame(tried))} if tried else {}),
        "tables.tex": formats.latex(every),
        "tables.md": formats.markdown(every),
        "report.html": page,
    }
    files = {name: content.encode(errors="backslashreplace") for name, content in texts.items()}
    kinds = (*drawn.values(), *by_layer.values())
    files |= {f"figures/{one.name}.pdf": one.pdf for kind in kinds for one in kind}
    printed = "\n\n".join(map(formats.plain, (*main, *scaling, *study)))
    return Report(printed, found.warnings, frame, files)


def _diagnostics(found: results.Results) -> tuple[list[formats.Table], dict[str, list[Drawing]]]:
    """Of the confirming runs. Each model's layers are shown at its largest budget."""
    pens, costs, drawn, taken = figures.pens_of(found), [], {}, set[str]()
    for rows in found.groups(results.is_budget).values():
        setting = max(rows, key=lambda row: row.tokens if row.tokens > 0 else 0).setting
        own = [row for row in rows if row.setting is setting]
        trials = {row.tuned.label: row.trials for row in own}
        by_label = {row.tuned.label: pens[row.tuned.name] for row in own}
        costs += layers.costs(setting.name, trials)
        drawn[setting.name] = layers.figures(setting.name, trials, by_label, taken)
    return costs, drawn


def _every_trial(row: Row, tuning: Mapping[str, Diagnostics]) -> Iterator[tuple[str, Diagnostics]]:
    name = f"{row.setting.name}: {row.tuned.label}"
    yield from ((f"{name}, {spelled(t.point)}", tuning[t.folder]) for t in row.tuned.tried)
    yield from ((f"{name}, seed {trial.seed}", trial.diagnostics) for trial in row.trials)


def _key(row: Row) -> dict[str, Any]:
    names = {"optimizer": row.tuned.name, "label": row.tuned.label}
    return {"workload": row.setting.workload, **row.setting.varied, **names}


def _result(row: Row) -> dict[str, Any]:
    tuned, found = row.tuned, row.comparison
    effect = (math.nan,) * 3
    speedup, interval = (row.fitted.ratio, row.fitted.interval) if row.fitted else (math.nan, None)
    if found and found.measure.is_ratio:
        speedup, interval = found.speedup, None if found.doubt else found.speedup_interval
    elif found:
        ends = (math.nan,) * 2 if found.doubt else (found.interval.low, found.interval.high)
        effect = (found.effect, *ends)
    return {
        "parameters": row.parameters,
        "tokens": row.tokens,
        "flops": row.flops,
        "median": row.sample.median if row.sample else math.nan,
        **dict(zip(("difference", "difference_low", "difference_high"), effect, strict=True)),
        "verdict": found and _VERDICTS.get(found.verdict, found.verdict),
        "speedup": speedup,
        "speedup_low": interval.low if interval else math.nan,
        "speedup_high": interval.high if interval else math.nan,
        "caution": ", ".join(tables.cautions(row)) if row.fitted else found and found.doubt,
        "tuning_trials": len(tuned.tried),
        "edges": ", ".join(tuned.edges),
        **{f"hparam_{name}": value for name, value in (tuned.fixed | (tuned.best or {})).items()},
    }
