"""Compiles, or loads, the kernels that only some updates need, so that none of those has to wait."""

import functools
from typing import Any

import numba
import numpy as np

from ..sparse import minimum_fill
from . import absorption, edits, linearization, substitution, tree


@functools.cache
def warm_up(is_window: bool) -> None:
    words, row, rows = np.zeros(1, np.int64), np.zeros(1), np.zeros((1, 1))
    calls: list[Any] = [
        (edits.touch, 0, 0, True),
        (edits.remove_factor, 0, 0),
        (edits.remove_variable, 0, 0),
        (linearization.review, 0, True, 0.0),
        (tree.adjacency, 0, words, words),
        (substitution.paths, 0, words),
        (substitution.whiten, 0, words, rows, rows),
        (substitution.at_estimate, 0, 0, row),
    ]
    if is_window:
        calls += [(absorption.prepare, 0, words), (absorption.marginalize, 0, words)]
        calls.append((absorption.read_prior, 0, row, rows))
    for kernel, *arguments in calls:
        kernel.compile(tuple(map(numba.typeof, arguments)))
    minimum_fill.of_lists(np.arange(2), words, words + 1, 10)
