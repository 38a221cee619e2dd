"""The studies that run a model."""
