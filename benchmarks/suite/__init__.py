"""Running a file of cases, with one record for each."""
