"""The labels along one dimension, and finding a label among them."""

import copy
import decimal
import enum
import functools
import math
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import SweepError

MAX_CELLS = 5_000_000
_LABEL_TYPES = (type(None), int, float, complex, str, bytes, os.PathLike, enum.Enum, torch.dtype)
_NOTHING: Mapping[str, Any] = types.MappingProxyType({})


class Labels:
    """Distinct labels in order. `rounding` is the dtype, if any, that narrowed them.

    Attributes:
        columns: more that a table shows of each position, by name: the dimensions that are paired
            with this one, and the fields of its values, as "model.width". They may repeat.
        paired: the names of the former.
        objects: by the name of this dimension or a paired one, the values that are only numbered.
    """

    # Users' older pickles have none of these.
    columns: Mapping[str, "Labels"] = _NOTHING
    paired: tuple[str, ...] = ()
    objects: Mapping[str, Sequence[Any] | None] = _NOTHING

    def __init__(
        self, name: str, values: Sequence[Any], rounding: torch.dtype | None = None
    ) -> None:
        self.name, self.values, self.rounding = name, values, rounding

    def __len__(self) -> int:
        return len(self.values)

    def __getstate__(self) -> dict[str, Any]:
        # A saved result must not drag along the models that it was swept over.
        return vars(self) | {"objects": dict.fromkeys(self.objects)}

    def require_distinct(self) -> None:
        if not isinstance(self.values, range) and len(self._exact) < len(self):
            repeated = next(
                x for at, x in enumerate(self.values) if self._exact[_identity(x)] != at
            )
            raise SweepError(f"dimension {self.name!r} has the label {repeated!r} twice")

    def find(self, label: Any) -> int | None:
        """The position of the very label, or else of the only one that equals it, as 1.0 does 1."""
        if not is_label(label):
            return None
        found = self._exact.get(_identity(label))
        return self._equal.get(label) if found is None else found

    def matches(self, label: Any) -> list[int]:
        """The positions that `sel` takes for one label, which may be given as it prints."""
        position = self.find(label)
        if position is None and self.rounding and isinstance(label, float):
            position = self.find(torch.tensor(label, dtype=self.rounding).item())
        if position is None and is_label(label):
            near = [at for at in self._exact.values() if _prints_as(self.values[at], label)]
            if len(near) > 1:
                raise SweepError(
                    f"dimension {self.name!r} has several labels that round to {label!r}: "
                    f"{shown([self.values[at] for at in near])}"
                )
            position = near[0] if near else None
        if position is None:
            return []
        if len(self._exact) == len(self):
            return [position]
        wanted = _identity(self.values[position])
        return [at for at, x in enumerate(self.values) if _identity(x) == wanted]

    def subset(self, positions: np.ndarray) -> "Labels":
        order = positions.tolist()
        chosen = Labels(self.name, [self.values[at] for at in order], self.rounding)
        chosen.columns = {name: x.subset(positions) for name, x in self.columns.items()}
        chosen.objects = {name: x and [x[at] for at in order] for name, x in self.objects.items()}
        chosen.paired = self.paired
        return chosen

    def positions_in(self, other: "Labels") -> np.ndarray:
        """Where each of these labels is in `other`, which must have the same ones."""
        if other.values is self.values:
            return np.arange(len(self))
        positions = [other.find(label) for label in self.values]
        if len(other) != len(self) or None in positions or len(set(positions)) < len(self):
            only = [
                shown([x for x in a.values if b.find(x) is None])
                for a, b in ((self, other), (other, self))
            ]
            raise SweepError(
                f"dimension {self.name!r} does not align: one input has {self} and another {other}. "
                f"Only the first has {only[0]}, and only the second {only[1]}. "
                "Select the labels that they share with sel(), or rename one."
            )
        return np.array(positions, np.int64)

    def joined(self, other: "Labels", positions: np.ndarray) -> "Labels":
        """With the columns of `other` too, in which these labels are at `positions`."""
        if other is self or not (other.columns or other.objects):
            return self
        other = other if other.values is self.values else other.subset(positions)
        columns = {**self.columns, **other.columns}
        for name in self.columns.keys() & other.columns.keys():
            ours, theirs = self.columns[name], other.columns[name]
            if ours is not theirs and not all(map(_same, ours.values, theirs.values)):
                if name in self.paired or name in other.paired:
                    raise SweepError(
                        f"two dimensions {name!r} go along {self.name!r}, one with {ours} and "
                        f"one with {theirs}; rename one"
                    )
                del columns[name]
        both = copy.copy(self)
        both.columns, both.objects = columns, {**other.objects, **self.objects}
        both.paired = tuple(dict.fromkeys(self.paired + other.paired))
        return both

    def __str__(self) -> str:
        return shown(self.values)

    @functools.cached_property
    def _exact(self) -> dict[Any, int]:
        return {_identity(label): at for at, label in enumerate(self.values)}

    @functools.cached_property
    def _equal(self) -> dict[Any, int | None]:
        found: dict[Any, int | None] = {}
        for at in self._exact.values():
            found[self.values[at]] = None if self.values[at] in found else at
        return found


def is_label(value: Any) -> bool:
    return (
        all(map(is_label, value)) if isinstance(value, tuple) else isinstance(value, _LABEL_TYPES)
    )


def shown(values: Sequence[Any], most: int = 12) -> str:
    more = f", and {len(values) - most} more" if len(values) > most else ""
    return f"[{', '.join(map(repr, values[:most]))}{more}]"


def _identity(label: Any) -> Any:
    # NaN equals nothing, not even itself.
    return (type(label), label if label == label else "nan")


def _same(a: Any, b: Any) -> bool:
    return a == b or _identity(a) == _identity(b)


def _prints_as(label: Any, wanted: Any) -> bool:
    """Whether rounding a float gives `wanted`, to as many digits as that has."""
    if isinstance(label, tuple) and isinstance(wanted, tuple):
        return len(label) == len(wanted) and all(map(_prints_as, label, wanted))
    if not isinstance(label, float) or type(wanted) not in (int, float) or not math.isfinite(label):
        return _same(label, wanted)
    digits = len(decimal.Decimal(repr(wanted)).normalize().as_tuple().digits)
    # torch prints 4 digits. A shorter number is one whose zeros are left out: 1.0 is not 0.99999.
    digits = digits if digits >= 4 and wanted % 1 else max(digits, 6)
    return float(f"{label:.{digits}g}") == wanted
