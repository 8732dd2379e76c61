"""The Triton kernels. Each module must equal the plain function in its namesake one level up."""
