"""Private: the `timetrial` command and the timed trial."""
