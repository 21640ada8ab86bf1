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
    """This process's files, by token. They go when it does, even if it is killed.

    A file is a count of frames, their lengths, and the frames.
    """

    def __init__(self) -> None:
        self._name, self._lock = _PREFIX + owners.new_name(), threading.Lock()
        self._paths: dict[str, str] = {}
        self.folders = [os.path.join(root, self._name) for root in _roots()]
        # Unlike `atexit`, this also acts in a worker process, and not in a fork.
        self.close = multiprocessing.util.Finalize(self, remove, (self.folders,), exitpriority=0)

    def put(self, token: str, frames: Sequence[Any]) -> str:
        """Write a file, unless the host has it, and return its path."""
        with self._lock:
            if found := self.find(token):
                return found
            if not self._paths:
                remove_abandoned()
            # A container's /dev/shm is often 64 MB. Pages of a file on disk are shared as well.
            for folder in self.folders[:-1]:
                with contextlib.suppress(OSError):
                    return self._write(folder, token, frames)
            return self._write(self.folders[-1], token, frames)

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
        with contextlib.suppress(KeyError, OSError):
            os.unlink(self._paths.pop(token))

    def _write(self, folder: str, token: str, frames: Sequence[Any]) -> str:
        os.makedirs(folder, 0o700, exist_ok=True)
        path, sizes = os.path.join(folder, token), [memoryview(frame).nbytes for frame in frames]
        try:
            with open(path + ".part", "wb") as file:
                for frame in (np.array([len(sizes), *sizes], np.int64).tobytes(), *frames):
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    file.write(frame)
        except BaseException:
            Path(path + ".part").unlink(missing_ok=True)
            raise
        os.rename(path + ".part", path)
        self._paths[token] = path
        return path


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


def _folders_in(root: str) -> Iterator[Path]:
    """The shelves of this user alone, as a file on one is unpickled."""
    for folder in Path(root).glob(_PREFIX + "*"):
        with contextlib.suppress(OSError):
            if not hasattr(os, "getuid") or folder.lstat().st_uid == os.getuid():
                yield folder
