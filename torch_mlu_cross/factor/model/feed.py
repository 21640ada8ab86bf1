"""Reads the many tensors that a user gave, as they are now, into one tensor for the solver."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds.groups import Transform, group_of, parts_of
from ..tensors import needs_float64
from .reuse import bytes_of, is_worth_keeping, numbers_of

# Beyond so many tensors of one layout, it is quicker to stack them than to look at each.
_FEW = 4


class Format(NamedTuple):
    """How a graph holds its tensors. They have an axis of `graphs`, even if it is not `batched`."""

    graphs: int
    batched: bool
    dtype: torch.dtype
    device: torch.device


class Datum(NamedTuple):
    """A guess, a measurement or a noise, for one variable or factor or for a row of them.

    Attributes:
        rank: how many axes are each one's own. None means that all leading axes are there.
        plain: it came as plain numbers, so it is our copy and has no say in the graph's dtype.
    """

    value: Tensor | Transform
    rank: int | None
    plain: bool

    @classmethod
    def of(cls, value: Tensor | Transform, rank: int | None, given: Any) -> "Datum":
        """For the `value` that was made from what the user had `given`."""
        if isinstance(value, Transform):
            return cls(value, 1, False)
        return cls(value, rank, not isinstance(given, Tensor) and not value.requires_grad)

    @property
    def tensor(self) -> Tensor:
        """One that has the datum's dtype and device."""
        return self.value.phi if isinstance(self.value, Transform) else self.value


class Layout(NamedTuple):
    """How a datum covers `count` rows. Data of one layout can be stacked.

    Attributes:
        leading: its axes for the graphs and the rows, before they are broadcast.
        own: each row's axes.
    """

    count: int  # type: ignore[assignment]
    leading: tuple[int, int]
    own: tuple[int, ...]
    dtype: torch.dtype
    stored: tuple[Any, ...]
    plain: bool

    @classmethod
    def of(cls, datum: Datum, shape: tuple[int, ...], form: Format, what: str) -> "Layout":
        """For variables or factors of `shape`, which is () or (n,)."""
        value, tensor = datum.value, datum.tensor
        axes = tuple(tensor.shape)
        if isinstance(value, Transform):
            axes = (*axes[:-1], group_of(value).size)
        stored = (type(value), axes, tensor.device)
        if len(axes) == datum.rank:
            return cls(shape[0] if shape else 1, (1, 1), axes, tensor.dtype, stored, datum.plain)
        full = (form.graphs, *shape) if form.batched else shape
        leading = axes[: len(full) if datum.rank is None else len(axes) - datum.rank]
        fits = len(leading) == len(full) if datum.rank is None else len(leading) <= len(full)
        pairs = zip(leading[::-1], full[::-1], strict=False)
        if not fits or (leading and leading != full and any(m not in (1, n) for m, n in pairs)):
            raise GraphError(f"{what} has shape {axes}, which does not fit {full}")
        graphs, rows = (1, 1, *leading, *(() if shape else (1,)))[-2:]
        own = axes[len(leading) :]
        return cls(shape[0] if shape else 1, (graphs, rows), own, tensor.dtype, stored, datum.plain)


class Feed:
    """Data with the same own axes, by rising keys.

    Each read looks at the user's tensors again, because a change through NumPy or `.data` leaves no
    trace on a tensor. Those of one layout are read in one call, so their number hardly matters.

    Attributes:
        known_finite: a tensor that it has read, and that needs no check.
    """

    def __init__(self) -> None:
        self._layouts: dict[int, Layout] = {}
        self._values: dict[Layout, dict[int, Any]] = {}
        self._constants: dict[Layout, Tensor] = {}
        self._last: tuple[Any, Tensor] | None = None
        self.known_finite: Tensor | None = None

    def put(self, key: int, value: Tensor | Transform, layout: Layout) -> None:
        """Add the rows of `key`, or replace them."""
        if self._layouts.get(key) != layout:
            self.drop(key)
            self._layouts[key] = layout
        elif self._values[layout][key] is value:
            return
        self._values.setdefault(layout, {})[key], self._last = value, None
        self._constants.pop(layout, None)

    def drop(self, key: int) -> None:
        vars(self).pop("_order", None)
        self._last = None
        if layout := self._layouts.pop(key, None):
            self._constants.pop(layout, None)
            del self._values[layout][key]
            if not self._values[layout]:
                del self._values[layout]

    @property
    def epsilon(self) -> float:
        """That of the coarsest dtype in which rows were given."""
        return max(torch.finfo(layout.dtype).eps for layout in self._values)

    @property
    def needs_float64(self) -> bool:
        wide = (layout for layout in self._values if layout.dtype == torch.float64)
        return any(needs_float64(self._stacked(layout)) for layout in wide)

    def read(self, form: Format, reuse: bool = False) -> Tensor:
        """A differentiable copy of all rows, (own axes, graphs, rows).

        With `reuse` it may be the last copy, if nothing has changed, and must not be written to.
        """
        stacks, watched = {}, []
        for layout, values in self._values.items() if reuse else ():
            if layout.plain:
                continue
            if len(values) > _FEW:
                stacks[layout] = self._stacked(layout)
                watched.append(stacks[layout])
            else:
                for value in values.values():
                    watched += parts_of(value) if isinstance(value, Transform) else (value,)
        seen = bytes_of(watched) if reuse else None
        if self._last and self._last[0] == (seen, form):
            return self._last[1]
        if seen is not None and (numbers := self._as_one_array(form)) is not None:
            self._last = (seen, form), torch.from_numpy(numbers)
            self.known_finite = self._last[1] if math.isfinite(numbers.sum()) else None
            return self._last[1]
        parts = [
            spread(stacks[x] if x in stacks else self._stacked(x), x, form) for x in self._values
        ]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if self._order is not None:
            joined = joined.index_select(1, torch.from_numpy(self._order).to(form.device))
        rows = components_first(joined)
        if seen is not None and is_worth_keeping(rows):
            self._last = (seen, form), rows
        return rows

    def _as_one_array(self, form: Format) -> np.ndarray | None:
        """What `read` gives, for a single small tensor, such as a control loop changes at each step."""
        if len(self._layouts) != 1 or form.device.type != "cpu":
            return None
        ((key, layout),) = self._layouts.items()
        value = self._values[layout][key]
        numbers = numbers_of(value) if isinstance(value, Tensor) else None
        if numbers is None or layout.dtype != form.dtype:
            return None
        rows = np.empty((*layout.own, form.graphs, layout.count), numbers.dtype)
        numbers = numbers.reshape(*layout.leading, *layout.own)
        rows[:] = numbers.transpose(*range(2, numbers.ndim), 0, 1)
        return rows

    def _stacked(self, layout: Layout) -> Tensor:
        if layout in self._constants:
            return self._constants[layout]
        stacked = stack(list(self._values[layout].values()))
        if layout.plain:
            self._constants[layout] = stacked
        return stacked

    @functools.cached_property
    def _order(self) -> np.ndarray | None:
        """What takes the rows from the order of their layouts to that of their keys, if need be."""
        listed = [key for own in self._values.values() for key in own]
        if listed == sorted(listed):
            return None
        keys = np.concatenate([np.repeat(list(own), x.count) for x, own in self._values.items()])
        return np.argsort(keys, kind="stable")


def stack(values: list[Any]) -> Tensor:
    """Data of one layout along a new first axis."""
    first = values[0]
    if not isinstance(first, Transform):
        return torch.stack(values) if len(values) > 1 else first[None]
    if len(values) > 1:
        return group_of(first).value_type.stack(values).vector()
    return first.vector()[None]


def spread(stacked: Tensor, layout: Layout, form: Format) -> Tensor:
    """A `stack` in the graph's format, broadcast to (graphs, rows, own axes)."""
    if stacked.dtype != form.dtype or stacked.device != form.device:
        stacked = stacked.to(form.device, form.dtype if stacked.is_floating_point() else None)
    values = stacked.shape[0]
    if layout.leading == (form.graphs, layout.count) and 1 in (values, form.graphs):
        return stacked.reshape(form.graphs, values * layout.count, *layout.own)
    each = stacked.reshape(values, *layout.leading, *layout.own).transpose(0, 1)
    return each.expand(form.graphs, -1, layout.count, *layout.own).flatten(1, 2)


def components_first(rows: Tensor) -> Tensor:
    """(graphs, rows, own axes) as (own axes, graphs, rows)."""
    # Always a copy, so that nothing changes under a result when its inputs do.
    return rows.permute(*range(2, rows.dim()), 0, 1).clone(memory_format=torch.contiguous_format)


def take(values: Tensor, index: np.ndarray) -> Tensor:
    """Pick along the last axis. `gather` is several times as fast there as `index_select`."""
    at = torch.from_numpy(np.ascontiguousarray(index)).to(values.device)
    return values.gather(-1, at.expand(*values.shape[:-1], -1))
