"""The arithmetic: a program of a few operators, and the kernels that run it."""
