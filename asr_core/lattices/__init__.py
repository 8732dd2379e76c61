"""Sums and searches over lattices, and all that touches k2.

These modules also import beside the old torch of the k2 on PyPI.
"""
