"""Private: saving and restoring a trial exactly."""
