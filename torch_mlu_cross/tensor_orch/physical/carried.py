"""A `File` on a Dask worker: the worker's own if that is the same, and otherwise a copy."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import SweepError
from .files import Snapshot, files_in
from .fingerprint import File

_MOST_BYTES = 16 << 30
# A file's path below the original, where in it some bytes go, and those bytes.
Piece = tuple[str, int, bytes]


class Original(NamedTuple):
    """`is_dependency` is whether a cell may open it by its `path`, which no copy can serve."""

    path: str
    absolute: str
    stamp: int | None
    is_dependency: bool

    @classmethod
    def of(cls, file: File, is_dependency: bool) -> "Original":
        return cls(str(file), os.path.abspath(file), stamp(str(file)), is_dependency)

    def shared_at(self) -> str | None:
        """Its path on this machine, if that has the caller's disk."""
        paths = dict.fromkeys([self.path, self.absolute])
        if self.is_dependency and os.path.exists(self.path):
            paths = {self.path: None}
        return next((path for path in paths if stamp(path) == self.stamp), None)

    def copy_in(self, folder: str) -> Path:
        """It keeps its name, as readers go by the suffix."""
        return Path(folder, os.path.basename(self.absolute))


def stamp(path: str) -> int | None:
    """Of the names, sizes and times of its files. Unlike `digest`, it reads none."""
    from xxhash import xxh3_64_intdigest

    try:
        found = [(name, (s := file.stat()).st_size, s.st_mtime_ns) for name, file in _listed(path)]
    except OSError:
        return None
    return xxh3_64_intdigest(ascii(found).encode())


def digest(path: str) -> bytes | None:
    """Of the names and content of its files, or None if it is absent."""
    return Snapshot(Path(path)).digest if os.path.exists(path) else None


def batches(original: Original, size: int) -> Iterator[list[Piece]]:
    """Its content, about `size` bytes at a time."""
    total = sum(file.stat().st_size for _, file in _listed(original.absolute))
    if total > _MOST_BYTES:
        raise SweepError(
            f"{original.path} has {total / 2**30:,.0f} GiB, and at most {_MOST_BYTES >> 30} are "
            "copied to a worker: put it at that path on each"
        )
    batch, filled = [], 0
    for piece in _read(original.absolute, size):
        batch.append(piece)
        if (filled := filled + len(piece[0]) + len(piece[2])) >= size:
            yield batch
            batch, filled = [], 0
    yield batch


def write(copy: Path, batch: list[Piece]) -> None:
    for name, offset, data in batch:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        with open(copy / name, "r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)


def _listed(path: str) -> list[tuple[str, Path]]:
    return [(file.relative_to(path).as_posix(), file) for file in files_in(Path(path))]


def _read(path: str, size: int) -> Iterator[Piece]:
    for name, one in _listed(path):
        with open(one, "rb") as file:
            yield name, 0, file.read(size)
            while data := file.read(size):
                yield name, file.tell() - len(data), data
