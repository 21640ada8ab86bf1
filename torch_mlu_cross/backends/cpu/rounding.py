"""Asks the running torch how its CPU kernel rounds `p*q - u*v`.

torch's source has no fused multiply-add, but its compiler may put one in, so the answer depends
on the build and on `ATEN_CPU_CAPABILITY`. The processor does not tell.
"""

import functools
import math

import torch

from .. import aten

NEITHER, FIRST, SECOND = "neither", "first", "second"


@functools.cache
def fused_product(dtype: torch.dtype) -> str | None:
    """Which product torch leaves unrounded, or None if we have no kernel that does as it does."""
    fraction_bits = round(-math.log2(torch.finfo(dtype).eps))
    small = 2.0 ** -(fraction_bits // 2 + 1)
    # The two products differ by small**2, which survives only if the first is not rounded.
    inexact, exact = (1 + small, 1 + small), (1 + 2 * small, 1.0)
    found = _survives(dtype, *inexact, *exact), _survives(dtype, *exact, *inexact)
    if found == ({False}, {False}):
        return NEITHER
    if dtype.itemsize > 2 and found in (({True}, {False}), ({False}, {True})):
        return FIRST if True in found[0] else SECOND
    return None


def _survives(dtype: torch.dtype, p: float, q: float, u: float, v: float) -> set[bool]:
    """Whether `p*q - u*v` is non-zero, over all three components."""
    a = torch.tensor([[0, p, u], [u, 0, p], [p, u, 0]], dtype=dtype, device="cpu")
    b = torch.tensor([[0, v, q], [q, 0, v], [v, q, 0]], dtype=dtype, device="cpu")
    return {value != 0 for value in aten.cross(a, b, 1).diagonal().tolist()}
