"""Brings a Dask worker the parcels and `File`s that it lacks, a piece at a time.

Dask's own `scatter` would hold whole copies in the scheduler and in each worker of a host.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import SweepError
from . import carried, cluster_worker, owners, shelf
from .parcels import Needs

_PIECE_BYTES = 1 << 22


class Supplier:
    """For one run. It gives up between pieces once it is `stopped`."""

    def __init__(self, client: Any) -> None:
        self._client, self.stopped = client, False
        self._digest = functools.cache(carried.digest)

    def supply(self, lacking: cluster_worker.Lacking, needs: Needs) -> None:
        """Raises `OSError` if the worker has gone."""
        worker = lacking.worker
        for parcel, frames in needs.items():
            if parcel.token not in lacking.tokens:
                continue
            # Another chunk may have brought it since.
            if self._ask(worker, cluster_worker.has, parcel.token):
                continue
            if parcel.file:
                self._send_file(worker, parcel.token, parcel.file)
            elif lacking.host != owners.host() or not self._link(worker, parcel.token, frames()):
                views = shelf.laid_out(frames())
                size = sum(map(len, views))
                for offset, piece in _pieces(views):
                    self._ask(worker, cluster_worker.take_piece, parcel.token, size, offset, piece)

    def _link(self, worker: str, token: str, frames: list[Any]) -> bool:
        """Hand it over through the memory of this host, if the worker can reach that."""
        own = shelf.Shelf()
        try:
            own.put(token, frames)
            return self._ask(worker, cluster_worker.has, token)
        except OSError:
            return False
        finally:
            own.close()

    def _send_file(self, worker: str, token: str, file: carried.Original) -> None:
        theirs = self._ask(worker, carried.digest, file.path)
        if theirs is not None and theirs == self._digest(file.absolute):
            self._ask(worker, cluster_worker.take_file, token, file, file.path)
            return
        if theirs is not None and file.is_dependency:
            raise SweepError(
                f"it depends on {file.path}, and the worker {worker} has other content there"
            )
        for batch in carried.batches(file, _PIECE_BYTES):
            self._ask(worker, cluster_worker.take_file_pieces, token, file, batch)
        self._ask(worker, cluster_worker.take_file, token, file, None)

    def _ask(self, worker: str, function: Any, *arguments: Any) -> Any:
        if self.stopped:
            raise ConnectionAbortedError("the run has ended")
        answers = self._client.run(cluster_worker.aside, function, *arguments, workers=[worker])
        return answers[worker]


def _pieces(views: Iterable[memoryview]) -> Iterator[tuple[int, bytes]]:
    """The same bytes in pieces of one size, each with its offset."""
    offset, piece = 0, bytearray()
    for view in views:
        while view:
            room = _PIECE_BYTES - len(piece)
            piece += view[:room]
            view = view[room:]
            if len(piece) == _PIECE_BYTES:
                yield offset, bytes(piece)
                offset, piece = offset + len(piece), bytearray()
    if piece:
        yield offset, bytes(piece)
