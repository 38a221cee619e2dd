"""The kernels as LLVM IR, and their way to machine code. Nothing here imports torch."""
