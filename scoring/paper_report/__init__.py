"""What `timetrial paper` writes: its tables, its figures and its report."""
