"""Every use of a private API of Numba, torch or Lightning, and migration of old pickles.

jit.py                   Numba decorators, with its cache, dispatcher and compiler classes
llvm_codegen.py          SIMD vector types and intrinsics for Numba
torch_internals.py       Dynamo and autograd
lightning_internals.py   the `Trainer`
model_parallel.py        state loading under `ModelParallelStrategy`
old_pickles.py           classes that have moved
"""
