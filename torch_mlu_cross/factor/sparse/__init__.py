"""Sparse block elimination of a block-row matrix, in float64, on Numba.

`ordering` and `analysis` run once for a structure. `cholesky` or `qr` then fills the `Triangle`
that they lay out. Every numeric array has a first axis for the graphs of a batch.
docs/elimination.md describes the method.
"""
