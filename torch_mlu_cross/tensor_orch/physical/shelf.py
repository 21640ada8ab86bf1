"""Large values as files in memory, which all the processes of a host map and so share."""

import contextlib
import multiprocessing.util
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import owners

_PREFIX, _MEMORY = "tensor-orch-", "/dev/shm"
# As torch aligns its own tensors. Some kernels round differently at other addresses.
_ALIGNMENT = 64
_mappings: weakref.WeakValueDictionary[range, np.ndarray] = weakref.WeakValueDictionary()


class Shelf:
    """This process's files, by token. They go when it does, or if it is killed, with the next run.

    A file is a count of frames, their lengths, and the frames.
    """

    def __init__(self) -> None:
        self._name, self._lock = _PREFIX + owners.new_name(), threading.Lock()
        self._paths: dict[str, str] = {}
        self._parts: dict[str, str] = {}
        self.folders = [os.path.join(root, self._name) for root in _roots()]
        # Unlike `atexit`, this also acts in a worker process, and not in a fork.
        self.close = multiprocessing.util.Finalize(self, remove, (self.folders,), exitpriority=0)

    def put(self, token: str, frames: Sequence[Any], shared: bool = True) -> str:
        """Write a file and return its path. `shared` is whether other processes may `find` it."""
        views = laid_out(frames)
        with self._lock:
            if token not in self._paths:
                self._begin(token, sum(map(len, views)))
                with open(self._parts[token], "r+b") as file:
                    file.writelines(views)
                self._end(token, "" if shared else ".own")
            return self._paths[token]

    def put_piece(self, token: str, size: int, offset: int, piece: bytes) -> None:
        """Write a file of `size` bytes, `laid_out` already, from its first piece to its last."""
        with self._lock:
            if not offset:
                self._begin(token, size)
            with open(self._parts[token], "r+b") as file:
                file.seek(offset)
                file.write(piece)
            if offset + len(piece) == size:
                self._end(token, "")

    def annex(self, token: str) -> str:
        """The path for a folder on disk, which is dropped with the token."""
        os.makedirs(self.folders[-1], 0o700, exist_ok=True)
        return os.path.join(self.folders[-1], f"{token}.annex")

    def find(self, token: str) -> str | None:
        """The path of a file that this process has, or that it can link from another of the host."""
        if token in self._paths:
            return self._paths[token]
        for folder in self.folders:
            for theirs in _folders_in(os.path.dirname(folder)):
                with contextlib.suppress(OSError):
                    if (theirs / token).exists():
                        os.makedirs(folder, 0o700, exist_ok=True)
                        os.link(theirs / token, path := os.path.join(folder, token))
                        return self._paths.setdefault(token, path)
        return None

    def drop(self, token: str) -> None:
        for paths in (self._paths, self._parts):
            with contextlib.suppress(KeyError, OSError):
                os.unlink(paths.pop(token))
        remove([os.path.join(self.folders[-1], f"{token}.annex")])

    def _begin(self, token: str, size: int) -> None:
        if not self._paths:
            remove_abandoned()
        # A container's /dev/shm is often 64 MB, and a `DataLoader` needs some of that. Pages of a
        # file on disk are shared as well.
        roomy = (x for x in self.folders if _has_room(os.path.dirname(x), 2 * size))
        folder = next(roomy, self.folders[-1])
        os.makedirs(folder, 0o700, exist_ok=True)
        self._parts[token] = os.path.join(folder, f"{token}.part")
        Path(self._parts[token]).write_bytes(b"")

    def _end(self, token: str, ending: str) -> None:
        part = self._parts.pop(token)
        os.rename(part, path := part.removesuffix(".part") + ending)
        self._paths[token] = path


def laid_out(frames: Sequence[Any]) -> list[memoryview]:
    """The bytes of their file, in order."""
    views = [memoryview(frame).cast("B") for frame in frames]
    header = memoryview(np.array([len(views), *map(len, views)], np.int64).tobytes())
    laid, end = [], 0
    for view in (header, *views):
        laid += [memoryview(bytes(-end % _ALIGNMENT)), view]
        end += -end % _ALIGNMENT + len(view)
    return laid


def mapped(path: str) -> list[np.ndarray]:
    """The frames of a file, as bytes. Writing to one copies a page, and leaves the file as it is."""
    # `mmap.mmap` would keep a file open for each.
    whole = torch.from_file(path, False, os.path.getsize(path), dtype=torch.uint8, device="cpu")
    data = _mappings[range(whole.data_ptr(), whole.data_ptr() + len(whole))] = whole.numpy()
    end = 8 * (1 + int(data[:8].view(np.int64)[0]))
    frames = []
    for size in data[8:end].view(np.int64).tolist():
        start = end + -end % _ALIGNMENT
        frames.append(data[start : (end := start + size)])
    return frames


def is_mapped(address: int) -> bool:
    """Whether it lies in a frame that `mapped` has given."""
    return any(address in span for span in list(_mappings))


def remove(folders: Sequence[str | Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned() -> None:
    """Remove the shelves of this user's processes that were killed."""
    for root in _roots():
        remove([folder for folder in _folders_in(root) if owners.state(folder.name) == "gone"])


def _roots() -> list[str]:
    return [_MEMORY] * os.path.isdir(_MEMORY) + [tempfile.gettempdir()]


def _has_room(root: str, size: int) -> bool:
    return os.access(root, os.W_OK) and shutil.disk_usage(root).free >= size


def _folders_in(root: str) -> Iterator[Path]:
    """The shelves of this user alone, as a file on one is unpickled."""
    for folder in Path(root).glob(_PREFIX + "*"):
        with contextlib.suppress(OSError):
            if not hasattr(os, "getuid") or folder.lstat().st_uid == os.getuid():
                yield folder
