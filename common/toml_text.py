"""Reads a TOML file that a user wrote."""

import tomllib
from pathlib import Path
from typing import Any

from timetrial.common.errors import UsageError

_MOST_BYTES = 2**20


def read(path: Path, kind: str) -> tuple[dict[str, Any], str]:
    """Returns its table and its text. `kind` is such as "suite file"."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise UsageError(f"{path} is over 1 MiB, the limit for a {kind}.")
        text = content.decode("utf-8-sig")
        return tomllib.loads(text), text
    except OSError as error:
        raise UsageError(f"can't read the {kind} {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}") from None
