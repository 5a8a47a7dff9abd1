"""Hyperparameters on the command line: `learning_rate=0.01,betas=[0.9,0.99]`, or a JSON object."""

import ast
import json
import re
from typing import Any

from timetrial.common.errors import UsageError

_PIECE = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def parse(flag: str, text: str | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    try:
        if text and text.lstrip().startswith("{"):
            return json.loads(text)
        for assignment in _split(text or ""):
            name, has_value, value = (part.strip() for part in assignment.partition("="))
            if not (has_value and value):
                raise ValueError(f"{assignment.strip()!r} is not name=value")
            if name in values:
                raise ValueError(f"{name!r} is given twice")
            values[name] = _value(value)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"--{flag}: {error}. Write it as in learning_rate=0.01,betas=[0.9,0.99]."
        ) from None
    return values


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "(")) - (piece in ("]", ")"))
        if piece == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += piece
    if depth:
        raise ValueError("its brackets don't match")
    return [part for part in parts if part.strip()]


def _value(text: str) -> Any:
    if text[0] + text[-1] in ("[]", "()"):
        return [_value(item.strip()) for item in _split(text[1:-1])]
    if text[0] + text[-1] in ('""', "''") and len(text) > 1:
        try:
            return ast.literal_eval(text)
        except SyntaxError:
            raise ValueError(f"the quotes of {text} don't match") from None
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    if re.match(r"[-+.]?\d", text):
        raise ValueError(f"{text!r} is not a number. Put it in quotes if it is text")
    return _WORDS.get(text.lower(), text)
