"""What a trial measured of its layers and its optimizer, from its `diagnostics.json`."""

import dataclasses
import math
from typing import Any

import pandas as pd

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import DIAGNOSTICS
from timetrial.scoring import files

#: The columns of a measurement, besides `step` and `layer`.
QUANTITIES = ("weight_rms", "gradient_rms", "update_rms", "underflow", "clipped")
COLUMNS = {
    "optimizer_share": "float64",
    "optimizer_state_bytes": "float64",
    "diverged_step": "float64",
    "diverged_layer": "string",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Diagnostics:
    optimizer_share: float = math.nan
    optimizer_state_bytes: float = math.nan
    diverged_step: float = math.nan
    diverged_layer: str | None = None
    #: How the trial diverged, or why its file can't be read.
    remark: str = ""
    #: The step, the layer and then `QUANTITIES`.
    rows: tuple[tuple[Any, ...], ...] = ()

    def columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COLUMNS}

    def layers(self) -> pd.DataFrame:
        frame = pd.DataFrame(list(self.rows), columns=["step", "layer", *QUANTITIES])
        return frame.astype(dict.fromkeys(("step", *QUANTITIES), "float64"))


def read(folder: Folder) -> Diagnostics:
    """No result depends on this file, so a damaged one stops nothing."""
    if not folder.has(DIAGNOSTICS):
        return Diagnostics()
    try:
        found = files.read_json_object(folder, DIAGNOSTICS)
        divergence = found["divergence"] or {}
        return Diagnostics(
            _number(found["optimizer_share"]),
            _number(found["optimizer_state_bytes"]),
            _number(divergence.get("step")),
            divergence.get("layer"),
            str(divergence.get("description", "")),
            tuple(
                (_number(row["step"]), layer, *(_number(values.get(key)) for key in QUANTITIES))
                for row in found["measurements"]
                for layer, values in row["layers"].items()
            ),
        )
    except (UsageError, KeyError, TypeError, ValueError, AttributeError):
        return Diagnostics(remark=f"Its {DIAGNOSTICS} can't be read.")


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)
