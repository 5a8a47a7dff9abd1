"""Private: the files in a trial's folder."""
