"""Sums and searches over lattices, and the code that touches k2.

The tests run these modules beside torch 1.13, which the k2 on PyPI is built for.
"""
