"""Private: `run`, `paper` and `calibrate`, from their flags to their exit status."""
