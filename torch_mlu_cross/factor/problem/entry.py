"""What one call of `Graph.add` put in the graph, and the checks of its inputs."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch

from ..errors import GraphError
from ..model import noise
from ..model.closures import Captured
from ..model.factors import Measurement
from ..model.feed import Datum, Format, Layout, components_first, spread
from ..model.losses import CustomLoss, Loss


@dataclass(frozen=True)
class Entry:
    """What one `Graph.add` put in the graph. `trusted` and `kept` have an entry for each factor."""

    measurement: Measurement
    size: int
    loss: Loss | None
    hard: bool
    trusted: np.ndarray
    kept: np.ndarray

    @property
    def is_opaque(self) -> bool:
        return self.measurement.model.opaque or isinstance(self.loss, CustomLoss)

    def captured(self) -> list[tuple[str, Captured]]:
        """The user's functions by name, each with what it took from outside."""
        found = [(self.measurement.model.name, self.measurement.captured)]
        if isinstance(self.loss, CustomLoss):
            found.append((f"the loss {self.loss.function.name}", self.loss.captured))
        return found


def inputs_of(measurement: Measurement, form: Format) -> list[tuple[Datum, Layout]]:
    """The data and then any noise or bounds, checked against the factors' shape."""
    named = list(measurement.data.items())
    if measurement.noise:
        named.append((measurement.noise.form, measurement.noise.datum))
    if measurement.bounds:
        named += zip(measurement.bounds._fields, measurement.bounds, strict=True)
    return [
        (datum, Layout.of(datum, measurement.shape, form, f"{measurement.model.name}: {name}"))
        for name, datum in named
    ]


def fits_any_shape(measurement: Measurement) -> bool:
    """Whether each input is one factor's, and so needs no check against the factors' shape."""
    for datum in measurement.data.values():
        if datum.tensor.ndim != datum.rank:
            return False
    given = measurement.noise
    return not measurement.bounds and (
        not given or given.value.ndim + (given.form == "sigmas") == 2
    )


def require_valid_noise(entry: Entry, form: Format) -> None:
    """Refuse a bad noise where the user gives it. A solve checks again, as tensors can change."""
    measurement, given = entry.measurement, entry.measurement.noise
    if given is None or given.is_plainly_valid():
        return
    layout = inputs_of(measurement, form)[-1][1]
    form = form._replace(dtype=torch.float64, device=torch.device("cpu"))
    rows = components_first(spread(given.value.detach()[None], layout, form))
    invalid = noise.whitener(given.form, rows, torch.finfo(given.value.dtype).eps)[1]
    for position in np.flatnonzero(invalid.any(0).cpu().numpy() & entry.kept):
        names = [
            table.label(np.broadcast_to(serials, measurement.count)[position])
            for table, serials in measurement.arguments
        ]
        raise GraphError(
            f"{measurement.model.name} on {' and '.join(names)}: {given.form} must be "
            f"{given.requirement}"
        )


def likeness(entry: Entry, inputs: list[tuple[Datum, Layout]]) -> Hashable:
    """Equal for entries that can share a batch."""
    measurement = entry.measurement
    return (
        (measurement.model, entry.size, entry.loss, entry.hard),
        tuple(argument.table.space for argument in measurement.arguments),
        measurement.noise and measurement.noise.form,
        measurement.bounds is None,
        tuple((x.own, d.tensor.is_floating_point() or d.tensor.dtype) for d, x in inputs),
    )
