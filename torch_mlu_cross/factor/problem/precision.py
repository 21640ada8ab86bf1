"""The dtype and the device of a graph."""

from collections.abc import Iterable

import torch

from ..errors import GraphError
from ..model.feed import Datum, Format


class Precision:
    """Follows the tensors that a graph is given. The arguments are those of `Graph`."""

    def __init__(self, batch: int | None, dtype: torch.dtype | None) -> None:
        if batch is not None and (not isinstance(batch, int) or batch < 1):
            raise GraphError(f"batch must be a positive integer, not {batch!r}")
        if dtype not in (None, torch.float32, torch.float64):
            raise GraphError(f"a graph is float32 or float64, not {dtype}")
        self._batch, self._dtype = batch, dtype
        self._seen: set[torch.dtype] = set()
        self._device = torch.device("cpu")
        self._format: Format | None = None

    @property
    def is_chosen(self) -> bool:
        """Whether the user has named the dtype."""
        return self._dtype is not None

    def observe(self, data: Iterable[Datum]) -> None:
        for datum in data:
            tensor = datum.tensor
            is_news = tensor.dtype not in self._seen or not tensor.is_cpu
            if is_news and not datum.plain and tensor.is_floating_point():
                self._seen.add(tensor.dtype)
                self._device = self._device if tensor.is_cpu else tensor.device
                self._format = None

    def assume(self, dtype: torch.dtype) -> None:
        """Go on as if all tensors so far had been of this dtype."""
        self._seen, self._format = {dtype}, None

    def format(self) -> Format:
        """That of the user's tensors, and so of results that lose nothing by it."""
        if self._format is None:
            single = bool(self._seen) and torch.float64 not in self._seen
            dtype = self._dtype or (torch.float32 if single else torch.float64)
            self._format = Format(self._batch or 1, self._batch is not None, dtype, self._device)
        return self._format
