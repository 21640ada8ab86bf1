"""The inputs on which a card or the simulator must equal `numpy.cross`."""

import numpy as np
import pytest

DTYPES = ["float16", "float32"]

# The test cases of the kernel's original design: (shape, dim).
DESIGN_CASES = [
    ((1, 1, 1, 1, 2, 3, 4, 5), 5),
    ((2, 1, 2, 1, 2, 2, 2, 3), 7),
    ((2, 1, 2, 1, 2, 2, 3, 3), 6),
    ((3, 2, 2, 1, 1, 1, 1, 1), 0),
    ((1, 2, 2, 2, 3, 128, 1, 1), 4),
    ((1, 2, 2, 2, 3, 128, 1, 1), -4),
    ((1024, 2, 2, 3, 3, 4, 4, 4), 4),
    pytest.param((1, 1024, 2, 4, 3, 2, 3, 1024), 4, marks=pytest.mark.slow),
    pytest.param((1, 1024, 2, 4, 3, 2, 3, 1024), 6, marks=pytest.mark.slow),
]


def uniform_pair(shape, dtype, seed=0):
    values = np.random.default_rng(seed).random((2, *shape), np.float32)
    return (2 * values - 1).astype(dtype)
