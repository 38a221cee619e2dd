"""Putting the portable kernels under a stock model, whose own code still runs."""
