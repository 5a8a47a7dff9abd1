"""Reading a user's text and JSON files, with a short message for each way that can fail."""

import json
import math
from typing import Any

from timetrial.common import strict_json
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder

MAX_FILE_MIB = 64


def read_text(folder: Folder, name: str) -> str:
    try:
        with folder.open(name) as file:
            content = file.read(MAX_FILE_MIB * 2**20 + 1)
    except OSError as error:
        raise UsageError(f"can't read {folder / name}: {error.strerror or error!r}.") from None
    if len(content) > MAX_FILE_MIB * 2**20:
        raise UsageError(f"{folder / name} is over the limit of {MAX_FILE_MIB} MiB.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{folder / name} is not UTF-8 text. Save it as UTF-8.") from None


def read_json_object(folder: Folder, name: str) -> dict[str, Any]:
    try:
        value = json.loads(read_text(folder, name), object_pairs_hook=strict_json.without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{folder / name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{folder / name} must hold a JSON object.")
    return value


def is_number(value: object) -> bool:
    """Whether a JSON value is a finite number."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf
