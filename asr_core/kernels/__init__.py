"""Operations on packed rows. Each has a plain torch function, and in `gpu` its Triton kernels.

No kernel uses atomics, so each repeats bit for bit. Triton is imported only when one is to run.
"""
