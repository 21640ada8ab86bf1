"""Where the constraints' rows are among a problem's."""

import numpy as np

from ...errors import GraphError
from ...problem.problem import Problem


def of_entry(problem: Problem, number: int, shape: tuple[int, int], rows: np.ndarray) -> np.ndarray:
    """What a (graphs, rows) array holds for the `constrain` of this number.

    It is (graphs, *shape), for that call's factors and their entries. Removed factors get zeros.
    """
    found = np.zeros((len(rows), *shape), rows.dtype)
    for batch, (_, first, _) in zip(problem.batches, problem.structure.batch_starts, strict=False):
        own = np.flatnonzero(batch.origin[0] == number)
        if batch.hard and len(own):
            scalars = first + batch.size * own[:, None] + np.arange(batch.size)
            found[:, batch.origin[1, own]] = rows[:, scalars]
            return found
    raise GraphError("these are not constraints of this solve; pass what graph.constrain returned")
