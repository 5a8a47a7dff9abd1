"""An entry's precision: its mode and its optimizer's formats, as one label and in one order."""

import itertools

#: The mode of the control: fp32, with its initial weights moved by a rounding error.
NUDGED = "nudged"
#: From the highest precision down, and then the control.
MODES = ("fp32", "tf32", "bf16", "fp16", "fp8", "mxfp8", "nvfp4", NUDGED)
#: The optimizer's formats by their flag, each from the highest precision down.
FORMATS = {
    "state_precision": ("fp32", "bf16", "8bit"),
    "weight_precision": ("fp32", "bf16_kahan", "bf16_stochastic", "bf16"),
}
#: The weights' format where the plug-in has cast them itself.
OWN = "own bf16"


def label(mode: str, state: str = "fp32", weights: str = "fp32") -> str:
    """Such as `bf16`, or `fp32 + 8bit state + bf16_kahan weights`."""
    parts = [f"{state} state"] * (state != "fp32") + [f"{weights} weights"] * (weights != "fp32")
    return " + ".join((mode, *parts))


def _in_order() -> list[str]:
    states, weights = FORMATS.values()
    formats = [(state, each) for each in (*weights, OWN) for state in states]
    modes = [label(mode, *pair) for pair, mode in itertools.product(formats, MODES[:-1])]
    return modes + [label(NUDGED, *pair) for pair in formats]


#: The place of every label. The plain modes come first, so that one of them is the reference.
RANKS = {name: place for place, name in enumerate(_in_order())}
