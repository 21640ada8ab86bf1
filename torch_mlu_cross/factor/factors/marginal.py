"""The dense prior that marginalised variables leave on their neighbours."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..manifolds.protocol import Space
from ..model.closures import Captured
from ..model.factors import Measurement
from ..model.feed import Datum
from ..model.model import Model, Symmetry, times
from ..model.table import Selection


@dataclass(frozen=True)
class MarginalPrior:
    """`offset + matrix @ steps`, with the steps from the linearisation points in `origins`."""

    spaces: tuple[Space, ...]

    def __call__(self, *tensors: Tensor) -> Tensor:
        *points, origins, offset, matrix = tensors
        starts = origins.split([space.size for space in self.spaces])
        steps = [s.local(a, b) for s, a, b in zip(self.spaces, starts, points, strict=True)]
        return offset + times(matrix, torch.cat(steps))


def marginal_prior(
    variables: list[Selection], symmetry: Symmetry, origins: np.ndarray, terms: np.ndarray
) -> Measurement:
    """`terms` is the matrix with the offset as a last column. Both may start with a batch's axis."""
    arrays = {
        "origins": (origins, 1),
        "offset": (terms[..., -1], 1),
        "matrix": (terms[..., :-1], 2),
    }
    return Measurement(
        _model(tuple([one.table.space for one in variables]), symmetry),
        tuple(variables),
        (),
        terms.shape[-2],
        {name: x.shape[-rank:] for name, (x, rank) in arrays.items()},
        {name: Datum(torch.from_numpy(x), rank, True) for name, (x, rank) in arrays.items()},
        None,
        Captured(),
    )


@functools.lru_cache(maxsize=64)
def _model(spaces: tuple[Space, ...], symmetry: Symmetry) -> Model:
    opaque = any(space.is_opaque for space in spaces)
    return Model("marginal prior", MarginalPrior(spaces), symmetry=symmetry, opaque=opaque)
