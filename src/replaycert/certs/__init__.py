"""Cells, protocols, gates, records and outcomes. No I/O."""
