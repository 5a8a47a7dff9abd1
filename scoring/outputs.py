"""What `timetrial score` prints and writes."""

from collections.abc import Sequence

from timetrial.scoring import csv_files, frames, report
from timetrial.scoring.findings import Findings
from timetrial.scoring.paper import figures, formats, precision_tables, result_tables


def printed(findings: Findings) -> str:
    tables = (*result_tables.for_terminal(findings), *_precision(findings))
    return "\n\n".join(map(formats.plain, tables))


def files(findings: Findings, warnings: Sequence[str]) -> dict[str, bytes]:
    runs, drawn = frames.of_board(findings.board), figures.draw(findings)
    tables = (*result_tables.for_paper(findings), *_precision(findings))
    texts = {
        "scores.csv": csv_files.scores_csv(findings.profiles),
        "time_to_targets.csv": csv_files.times_csv(findings.board),
        "trials.csv": csv_files.frame_csv(runs.trials),
        "curves.csv": csv_files.frame_csv(runs.curves),
        "tables.tex": formats.latex(tables),
        "tables.md": formats.markdown(tables),
        "report.html": report.render(findings, drawn, warnings),
    }
    encoded = {name: content.encode(errors="backslashreplace") for name, content in texts.items()}
    return encoded | {f"figures/{name}": content for name, content in drawn.pdfs.items()}


def _precision(findings: Findings) -> list[formats.Table]:
    return [t for one in findings.workloads for t in precision_tables.tables(findings, one)]
