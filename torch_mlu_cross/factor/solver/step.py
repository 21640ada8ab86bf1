"""A step that the linear problem proposes."""

from typing import NamedTuple

import numpy as np


class Step(NamedTuple):
    """
    Attributes:
        change: (graphs, columns).
        decrement: half its squared length by the cost's curvature, `change' J'J change / 2`. With
            no damping, that is by how much it would lower the cost.
        predicted: by how much it would lower the cost if the residuals were linear.
        gradient: of the cost.
    """

    change: np.ndarray
    decrement: np.ndarray
    predicted: np.ndarray
    gradient: np.ndarray
