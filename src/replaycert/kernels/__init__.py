"""The portable kernels: arithmetic in a fixed order, which gives the same bits on every CPU."""
