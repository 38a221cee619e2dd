"""Fitting one intervention to many prompts, and checking one on them."""
