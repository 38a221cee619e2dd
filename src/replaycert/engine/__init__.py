"""Everything that runs the stock model, and the executor that admits actions."""
