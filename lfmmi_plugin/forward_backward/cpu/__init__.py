"""The CPU backend: Numba kernels on NumPy arrays. docs/internals.md describes the design.

    backend.py                 schedules a batch on the kernels and threads
    batch_scores.py            scans the scores, and selects float32 or float64

For one graph that all utterances share:

    group_pass.py              selects the number format, and allocates each group's buffers
    shared_graph_forward.py    the forward pass
    shared_graph_backward.py   the backward pass
    matrices.py                the graph as sparse matrices; `dense.py` handles their dense blocks
    spmm.py                    the product of such a matrix with one frame's vectors
    task_barrier.py            task scheduling for threads that compute one frame together

For one utterance at a time:

    bigram.py                  both passes over a small smoothed bigram
    per_utterance.py           both passes over a per-utterance graph, stored as in `diagonals.py`
    all_paths.py               the softmax of the CTC term

All kernels use the SIMD vector types of `compat/llvm_codegen.py`, and the operations on them in
`simd.py` and `extended_range.py`.
"""
