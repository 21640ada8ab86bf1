"""The content of declared files and folders, and whether it is still what a key describes."""

import os
import time
from pathlib import Path
from typing import Any

# File systems stamp a change by a coarse clock, so a second one this soon may leave the same stamp.
_STAMP_SECONDS = 2


class Snapshot:
    """A file or a folder as it is now. Making one feeds its content to the `hashers`."""

    def __init__(self, path: Path, *hashers: Any) -> None:
        from xxhash import xxh3_128

        self.path, self._place, self._read_at = path, path.absolute(), time.time()
        self._stamps, own = _stamps(path), xxh3_128()
        _read(path, own, *hashers)
        self.digest: bytes = own.digest()

    def is_current(self) -> bool:
        """False too if it was changed and changed back, as a cell may have read it in between."""
        from xxhash import xxh3_128

        try:
            if _stamps(self._place) != self._stamps:
                return False
            latest = max((stamp[0] for stamp in self._stamps), default=0) / 1e9
            if abs(self._read_at - latest) > _STAMP_SECONDS:
                return True
            now = time.time()
            _read(self._place, own := xxh3_128())
        except OSError:
            return False
        self._read_at = now
        return own.digest() == self.digest


def _stamps(path: Path) -> list[tuple[int, ...]]:
    states = map(os.stat, files_in(path))
    return [(x.st_ctime_ns, x.st_mtime_ns, x.st_size, x.st_ino) for x in states]


def _read(path: Path, *hashers: Any) -> None:
    for one in files_in(path):
        size = str(one.stat().st_size)
        block = f"{one.relative_to(path)}:{len(size)}:{size}".encode(errors="surrogatepass")
        with open(one, "rb") as file:
            while block:
                for hasher in hashers:
                    hasher.update(block)
                block = file.read(1 << 20)


def files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # `rglob` would pass over a linked folder, which is how data sets are often put together.
    folders = os.walk(path, followlinks=True)
    found = (Path(folder, name) for folder, _, names in folders for name in names)
    return sorted(one for one in found if one.is_file())
