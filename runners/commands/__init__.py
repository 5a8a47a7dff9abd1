"""Private: `run` and `calibrate`, from their flags to their exit status."""
