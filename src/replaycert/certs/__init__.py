"""What things mean: cells, Utilities, protocols, gates and outcomes. No I/O."""
