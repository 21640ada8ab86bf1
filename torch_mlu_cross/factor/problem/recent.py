"""Lets small graphs that are built alike, as in a training loop, share what their shape decides."""

import collections
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ..manifolds.protocol import Space
from ..model.table import Roster
from .batch import FactorBatch
from .structure import Columns, Structure

# With more factors or variables, ordering and analysis are a small share of a solve.
_LARGEST = 500
_MOST_KEPT = 16

_shapes = collections.OrderedDict[Hashable, Structure]()


def structure_of(
    rosters: Mapping[Space, Roster], batches: Sequence[FactorBatch], fixed: Sequence[bytes]
) -> Structure:
    """`fixed` has for each space a mask of its slots, which is empty if none is fixed."""
    counts = [len(roster) for roster in rosters.values()]
    is_large = max(sum(counts), sum(map(len, batches))) > _LARGEST
    if is_large or any(space.is_opaque for space in rosters):
        return _new(rosters, batches, fixed)
    factors = [(batch.size, batch.spaces, batch.slots.tobytes()) for batch in batches]
    key = (*rosters, *counts, *fixed, *factors)
    if known := _shapes.get(key):
        return known.like(rosters, batches)
    structure = _new(rosters, batches, fixed)
    # Without its variables and models, which would keep the users' tensors alive.
    _shapes[key] = structure.like({}, [])
    if len(_shapes) > _MOST_KEPT:
        _shapes.popitem(last=False)
    return structure


def _new(
    rosters: Mapping[Space, Roster], batches: Sequence[FactorBatch], masks: Sequence[bytes]
) -> Structure:
    columns = Columns(rosters, batches)
    fixed = np.zeros(len(columns), bool)
    for own, mask in zip(columns.of_space.values(), masks, strict=True):
        if mask:
            fixed[own] = np.frombuffer(mask, bool)
    return Structure(columns, batches, fixed)
