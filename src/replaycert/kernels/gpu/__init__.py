"""The kernels for an NVIDIA GPU, which give the same bits as those for a CPU."""
