"""GPU kernels in Triton, for bf16 and fp32. Each has a twin in `groupwise.model.kernels.plain`.

In an exact run, a forward kernel gives a row the same bits whatever shares its batch. No sum is split between
programs, the tiles along a sum have one size, and the compiler may not fuse a product with an addition.
Counts of rows are never specialised on, so decoding and training run the same machine code. No kernel uses
atomics.
"""
