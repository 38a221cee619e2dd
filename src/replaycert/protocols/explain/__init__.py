"""Explaining a certified action."""
