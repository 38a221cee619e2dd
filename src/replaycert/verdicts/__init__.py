"""Studies: their lifecycle in the log, and the pure functions that judge them."""
