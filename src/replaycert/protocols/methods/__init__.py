"""Measurements and statistics that several studies use."""
