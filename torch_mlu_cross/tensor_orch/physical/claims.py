"""Tells the other runs on a cache which cells this one is computing.

A claim is a file of keys, named after its process, so it is void as soon as that process is gone.
Claims only save work: where the files cannot be used, each run computes what it needs.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from . import owners

FOLDER_NAME = "tensor_orch.claims"
_KEY_BYTES = 16


class Claims:
    """Those of one run."""

    def __init__(self, cache: Path) -> None:
        self._folder = str(cache / FOLDER_NAME)
        self._own: set[str] = set()

    def take(self, keys: Collection[bytes]) -> tuple[str, set[bytes]]:
        """A claim on those keys that no other run has, for `release`, and the keys that others have.

        Each run writes before it reads, so of two that want a key, at least one sees the other.
        Both may, and then both try again later.
        """
        name = self._write(keys)
        theirs = self.of_others().intersection(keys)
        if theirs:
            wider, name = name, self._write([key for key in keys if key not in theirs])
            self.release(wider)
        return name, theirs

    def release(self, name: str) -> None:
        self._own.discard(name)
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._folder, name))

    def of_others(self) -> set[bytes]:
        """The keys that running processes have claimed. One that is suspended is not waited for."""
        keys: set[bytes] = set()
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._folder)) - self._own:
                if (state := owners.state(name)) == "gone":
                    self.release(name)
                elif state == "running":
                    with contextlib.suppress(FileNotFoundError):
                        data = Path(self._folder, name).read_bytes()
                        keys.update(
                            data[i : i + _KEY_BYTES] for i in range(0, len(data), _KEY_BYTES)
                        )
        return keys

    def close(self) -> None:
        for name in list(self._own):
            self.release(name)
        with contextlib.suppress(OSError):
            os.rmdir(self._folder)

    def _write(self, keys: Collection[bytes]) -> str:
        self._own.add(name := owners.new_name())
        with contextlib.suppress(OSError):
            # The folder is not there at first, and another run that ends may remove it.
            for _ in range(3):
                try:
                    with open(os.path.join(self._folder, name), "wb", buffering=0) as file:
                        file.write(b"".join(keys))
                    break
                except FileNotFoundError:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(self._folder)
        return name
