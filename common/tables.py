"""A table for the terminal."""

from collections.abc import Mapping, Sequence


def columns(rows: Sequence[Mapping[str, str]], left: int) -> str:
    """Aligns the first `left` columns left and the rest right. An empty column is left out."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    names = [name for name in names if any(row.get(name) for row in rows)]
    lines = [names, *([row.get(name) or "-" for name in names] for row in rows)]
    widths = [max(len(line[index]) for line in lines) for index in range(len(names))]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )
