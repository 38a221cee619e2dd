"""The run audit, and the log that keeps its evidence."""
