"""What every study goes through: seal, work, conclude and report."""
