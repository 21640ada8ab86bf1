"""What compiled code has to know of a type of variable, and of a kind of factor with its numbers."""

import collections
import functools
import math
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..compiler.kernel import address
from ..errors import GraphError
from ..factors.geometry import prior_model
from ..factors.marginal import MarginalPrior
from ..manifolds.protocol import Motion, Space
from ..model.factors import Measurement
from ..model.model import ABSOLUTE, Model, Symmetry
from ..problem.batch import FactorBatch
from ..problem.contents import Contents
from ..problem.entry import Entry
from ..solver import symmetry
from . import routines, state
from .records import new
from .rows import Sort, describe, numbers_of, rows_of

# So many kinds stay bound although no factor is of them any more.
_MOST_IDLE = 64


class VariableType:
    """A `state.Type`, and all that it points at."""

    def __init__(self, space: Space) -> None:
        self.space, self.identity = space, space.identity().cpu().numpy().copy()
        self._latest, self._retraction = self.identity.copy(), routines.retraction(space)
        self.record, self.address = new(
            state.Type,
            size=space.size,
            width=space.tangent_size,
            dim=space.world_dim if space.anchors & Motion.TRANSLATION else 0,
            is_frame=bool(space.anchors),
            latest=address(self._latest),
            retraction=self._retraction.address,
        )

    def allow_priors(self) -> None:
        """Call before a variable of it is in a marginal prior."""
        self.record.prior = self._prior.address

    @functools.cached_property
    def _prior(self) -> "FactorKind":
        space, x = self.space, routines.identity_of(self.space)
        batch = _one(prior_model(space), space.tangent_size, (space,), [x, space.zero_step(x) + 1])
        return FactorKind(batch, torch.float64)


class FactorKind:
    """A `state.Kind`, and all that it points at, for factors like the one in `batch`."""

    def __init__(self, batch: FactorBatch, dtype: torch.dtype, first: Entry | None = None) -> None:
        assert batch.symmetry and batch.whitener is not None
        self.symmetry, self.captured = batch.symmetry, first.captured() if first else []
        self.roles = roles_of(batch.symmetry, batch.spaces, batch.size)
        self.breaks = breaks_of(batch.symmetry)
        self.offsets = np.cumsum([0] + [x.numel() for x in (*batch.data, batch.whitener)])
        self.whitener = int(self.offsets[-2])
        # For each point that it sees, where that and its observer are among `Mirror.arguments_of`.
        self.sightings = [
            [2 * k, 2 * self.roles.index(state.MOVES)]
            for k, role in enumerate(self.roles)
            if role & state.SEEN
        ]
        self._routines = {"linearization": routines.linearization(batch, dtype)}
        if batch.model.depth:
            self._routines["depth"] = routines.depth(batch, dtype)
        if batch.loss:
            self._routines["loss"] = routines.loss(batch.loss)
        self.record, self.address = new(
            state.Kind,
            is_smooth=batch.model.is_measurement and not (batch.loss or batch.model.opaque),
            inputs=len(batch.data) + 1,
            offsets=address(self.offsets),
            **{name: routine.address for name, routine in self._routines.items()},
        )

    def is_outdated(self) -> bool:
        return any(routine.is_outdated() for routine in self._routines.values())

    def require_same_names(self, entry: Entry) -> None:
        for (owner, now), (_, before) in zip(entry.captured(), self.captured, strict=True):
            if name := now.changed_since(before):
                raise GraphError(
                    f"{owner} uses the outside name {name!r}, which changed between factors; "
                    f"pass it as data or as a default, {name}=..."
                )


class Kinds:
    """The kinds of one graph's factors. Each lives as long as a factor holds it."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._known = weakref.WeakValueDictionary[Hashable, FactorKind]()
        self._recent = collections.deque[FactorKind](maxlen=_MOST_IDLE)
        self._last: tuple[Sort, FactorKind] | None = None

    def forget(self, kind: FactorKind) -> None:
        self._last = None
        for key in [key for key, own in self._known.items() if own is kind]:
            del self._known[key]

    def read(self, entry: Entry) -> tuple[FactorKind, np.ndarray]:
        """The kind, and each factor's data and whitener as a row. A row of no weight is not checked."""
        sort, data = rows_of(entry)
        # Most factors are like the one before, and a sort is sooner compared than hashed.
        kind = self._last[1] if self._last and self._last[0] == sort else self._known.get(sort)
        if kind is None or not math.isfinite(np.add.reduce(data, None)):
            _require_finite(entry, sort.split(data))
        if kind is None:
            counts = entry.kept & np.isfinite(data).all(1)
            self._known[sort] = kind = self._bind(entry, sort, data[counts.argmax()])
            self._recent.append(kind)
        self._last = sort, kind
        return kind, data

    def _bind(self, entry: Entry, sort: Sort, row: np.ndarray) -> FactorKind:
        model, spaces, layout, parts = sort.model, sort.spaces, sort.layout, sort.split(row)

        def example(dtype: torch.dtype) -> tuple[FactorBatch, dict[Space, torch.Tensor]]:
            data = [
                torch.tensor(x, dtype=own_dtype or dtype, device="cpu").view(*own, 1, 1)
                for x, (own, own_dtype) in zip(parts, layout, strict=True)
            ]
            batch = replace(_one(model, entry.size, spaces, data), loss=entry.loss)
            return batch, {space: routines.identity_of(space, dtype) for space in spaces}

        with torch.inference_mode(False), torch.no_grad():
            dtype = torch.float64
            batch, points = example(dtype)
            if model.opaque and self._contents.precision.format().dtype != dtype:
                try:
                    batch.residuals(batch.gather(points))
                except (RuntimeError, TypeError):  # As from a float32 network.
                    dtype = torch.float32
                    batch, points = example(dtype)
            if model.symmetry is None:
                dims = {space.world_dim or 0 for space in self._contents.tables if space.anchors}
                batch = replace(batch, symmetry=symmetry.by_trial(batch, points, dims, False))
            return FactorKind(batch, dtype, entry)


def is_marginal_prior(entry: Entry) -> bool:
    """One that the user has given a noise or a loss is a factor like any other."""
    measurement = entry.measurement
    is_bare = measurement.noise is None and entry.loss is None and not entry.hard
    return is_bare and isinstance(measurement.model.residual, MarginalPrior)


def prior_data(measurement: Measurement) -> np.ndarray:
    """Of a marginal prior, as `state.Factor` has it."""
    origins, offset, matrix = map(numbers_of, measurement.data.values())
    blocks, first = [], 0
    for argument in measurement.arguments:
        width = argument.table.space.tangent_size
        blocks.append(matrix[:, first : first + width])
        first += width
    return np.concatenate([origins, offset, *blocks], None, dtype=np.float64)


def roles_of(own: Symmetry, spaces: Sequence[Space] = (), rows: int = 0) -> list[int]:
    """Each argument's bits in `state.Link`."""
    roles = [state.MOVES * (k in own.moving) for k in range(len(spaces))]
    if rows and any(spaces[k].anchors & Motion.TRANSLATION for k in own.moving):
        for k in own.moving:
            if spaces[k].is_position:
                roles[k] |= state.SEEN | state.GLIMPSED * (rows < spaces[k].size)
    return roles


def breaks_of(own: Symmetry) -> int:
    """As `state.Factor` has it."""
    return Motion.SIMILARITY.value - own.motions.value + state.INVERTED * own.inverted


@functools.lru_cache(maxsize=64)
def symmetry_of(breaks: int, moving: tuple[int, ...]) -> Symmetry:
    motions = Motion(Motion.SIMILARITY.value & ~breaks)
    return Symmetry(motions, moving, bool(breaks & state.INVERTED)) if moving else ABSOLUTE


def _one(model: Model, size: int, spaces: tuple[Space, ...], data: list[Any]) -> FactorBatch:
    """A batch of one factor. The last of its data is the whitener."""
    slots, origin = np.zeros((len(spaces), 1), np.int64), np.zeros((2, 1), np.int64)
    *data, whitener = data
    return FactorBatch(
        model, size, spaces, slots, origin, tuple(data), whitener, None, False, np.ones(1, bool),
        model.symmetry,
    )  # fmt: skip


def _require_finite(entry: Entry, parts: list[np.ndarray]) -> None:
    *data, whiteners = (part.reshape(len(part), -1) for part in parts)
    counts = entry.kept & whiteners.any(1)
    for (name, expected), part in zip(entry.measurement.expected.items(), data, strict=True):
        if expected is not None:
            for position in np.flatnonzero(counts & ~np.isfinite(part).all(1)).tolist():
                raise GraphError(f"{describe(entry.measurement, position)}: {name} must be finite")
