"""Private: finding, loading and calling a researcher's plug-in."""
