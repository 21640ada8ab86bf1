"""Sparse block elimination of a block-row matrix, in float64, on Numba and SciPy's BLAS.

`ordering` and `analysis` run once for a structure. `cholesky` or `qr` then fills the `Triangle`
that they lay out. Every numeric array has a first axis for the graphs of a batch.
"""
