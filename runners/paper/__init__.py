"""`timetrial paper`: its file, its searches, and the trials that they call for."""
