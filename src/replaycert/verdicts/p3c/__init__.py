"""The P3C transfer study: its family, its statistics and its stages."""
