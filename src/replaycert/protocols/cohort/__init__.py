"""Cohorts and panels: many cells, one verdict."""
