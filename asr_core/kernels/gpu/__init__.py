"""The Triton kernels, behind the operations of the package above."""
