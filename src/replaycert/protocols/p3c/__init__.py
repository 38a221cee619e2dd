"""The P3C study: whether an operation transfers between symbolic domains."""
