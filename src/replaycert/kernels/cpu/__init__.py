"""The kernels of a CPU, written as LLVM IR, and the calls into them."""
