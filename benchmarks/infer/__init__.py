"""MLPerf LoadGen on a trained checkpoint."""
