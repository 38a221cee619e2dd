"""The least time that our passes, forward and backward, could take on this machine.

Each matmul takes as long as its arithmetic at the peak rate, or as reading its weights once,
whichever is longer. Attention, norms and the rest count for nothing: the prompts are short.
"""


def print_floor(bench, cells, our_seconds):
    """For the matmuls that our side has counted, which took `our_seconds` over so many cells."""
    matmuls = bench.product("ours").call("take_matmuls")
    if not matmuls:
        print("no floor: no portable matmul was counted")
        return
    flops, bandwidth = bench.peaks.call("sample")
    all_operations = all_bytes = floor = 0
    for operations, size, count in matmuls:
        all_operations += count * operations
        all_bytes += count * size
        floor += count * max(operations / flops, size / bandwidth)
    print(
        f"a cell needs {all_operations / cells / 1e9:.1f} GFLOP "
        f"({all_operations / cells / flops:.3f} s at the peak of {flops / 1e9:.0f} GFLOP/s) "
        f"and {all_bytes / cells / 1e9:.2f} GB of weights "
        f"({all_bytes / cells / bandwidth:.3f} s at {bandwidth / 1e9:.1f} GB/s)"
    )
    print(f"floor: {floor / cells:.3f} s a cell; ours is {our_seconds / floor:.2f} times that")
