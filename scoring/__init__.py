"""Private: run folders to times to target, scores and the report. Use `timetrial score`."""
