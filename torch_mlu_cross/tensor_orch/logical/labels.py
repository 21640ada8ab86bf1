"""The labels along one dimension, and finding a label among them."""

import enum
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..errors import SweepError

MAX_CELLS = 5_000_000
_LABEL_TYPES = (type(None), int, float, complex, str, bytes, os.PathLike, enum.Enum, torch.dtype)


class Labels:
    """Distinct labels in order. `rounding` is the dtype, if any, that narrowed them."""

    def __init__(
        self, name: str, values: Sequence[Any], rounding: torch.dtype | None = None
    ) -> None:
        self.name, self.values, self.rounding = name, values, rounding

    def __len__(self) -> int:
        return len(self.values)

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

    def pick(self, wanted: Any) -> np.ndarray:
        """Positions for `sel`: with no axis for one label, and with one for a list of them."""
        wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
        several, positions = isinstance(wanted, list | range), []
        for label in wanted if several else [wanted]:
            position = self.find(label)
            if position is None and self.rounding and isinstance(label, float):
                position = self.find(torch.tensor(label, dtype=self.rounding).item())
            if position is None:
                raise SweepError(f"dimension {self.name!r} has no label {label!r}; it has {self}")
            positions.append(position)
        return np.array(positions if several else positions[0], np.int64)

    def subset(self, positions: np.ndarray) -> "Labels":
        chosen = Labels(self.name, [self.values[at] for at in positions.tolist()], self.rounding)
        chosen.require_distinct()
        return chosen

    def positions_in(self, other: "Labels") -> np.ndarray:
        """Where each of these labels is in `other`, which must have the same ones."""
        if other is self:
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

    def __str__(self) -> str:
        return shown(self.values)

    @functools.cached_property
    def _exact(self) -> dict[Any, int]:
        return {_identity(label): at for at, label in enumerate(self.values)}

    @functools.cached_property
    def _equal(self) -> dict[Any, int | None]:
        found: dict[Any, int | None] = {}
        for at, label in enumerate(self.values):
            found[label] = None if label in found else at
        return found


class Labelled:
    """Cells along named dimensions."""

    _axes: dict[str, Labels]

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the dimensions, in the order in which the arguments brought them."""
        return tuple(self._axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of labels on each dimension."""
        return tuple(map(len, self._axes.values()))

    @property
    def coords(self) -> dict[str, list[Any]]:
        """The labels of each dimension, by name."""
        return {name: list(axis.values) for name, axis in self._axes.items()}

    def _sizes(self) -> str:
        return ", ".join(f"{name}: {len(axis)}" for name, axis in self._axes.items())


def is_label(value: Any) -> bool:
    return (
        all(map(is_label, value)) if isinstance(value, tuple) else isinstance(value, _LABEL_TYPES)
    )


def picks(axes: dict[str, Labels], wanted: dict[str, Any]) -> dict[str, np.ndarray]:
    for name in wanted:
        if name not in axes:
            raise SweepError(f"there is no dimension {name!r}; there are {tuple(axes)}")
    return {name: axes[name].pick(label) for name, label in wanted.items()}


def selected(axes: dict[str, Labels], chosen: dict[str, np.ndarray]) -> dict[str, Labels]:
    """The axes that are left after `picks`."""
    return {
        name: labels.subset(chosen[name]) if name in chosen else labels
        for name, labels in axes.items()
        if name not in chosen or chosen[name].ndim
    }


def shown(values: Sequence[Any], most: int = 12) -> str:
    more = f", and {len(values) - most} more" if len(values) > most else ""
    return f"[{', '.join(map(repr, values[:most]))}{more}]"


def _identity(label: Any) -> Any:
    # NaN equals nothing, not even itself.
    return (type(label), label if label == label else "nan")
