"""The GPU backend. See docs/internals.md.

    backend.py           synchronisation, and the CPU fallback for out-of-range utterances
    parity_check.py      Triton's availability, and the first batch's comparison with the CPU
    batch_pass.py        the forward and backward passes of a batch through all its graph sets
    frame_kernels.py     the kernels of those passes that process all frames in parallel
    number_format.py     the extended-range number format of all kernels
    extended_range.py    arithmetic in that format
    launch.py            the arguments that all kernels share

For a smoothed token bigram:

    bigram_pass.py       tile sizes, buffer allocation and kernel launches
    bigram_kernels.py    a matrix product per frame

For any other graph:

    sparse_schedule.py   the ordering of a graph's nodes that balances the threads' work
    sparse_plan.py       the layout of graphs in device memory
    sparse_pass.py       buffer allocation and kernel launches
    sparse_kernels.py    the recursions, in integer arithmetic

`parity_check.py` is the only one of these modules that is imported when Triton is not in use.
"""
