"""The studies, one package each, on one frame."""
