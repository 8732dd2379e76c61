"""The accelerated path: one static shape, compiled blocks and CUDA graphs.

It is checked against the plain path before it trains, and again at each validation.
"""
