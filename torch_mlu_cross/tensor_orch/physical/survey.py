"""Lists the tensors, files and definitions that a value reaches, without hashing any of them."""

from pathlib import Path
from typing import Any

from .calls import Task
from .fingerprint import LEAVES, File, Walk


class Survey(Walk):
    """A walk that reads no content.

    Attributes:
        paths: that of each `File`.
        unreadable: the things for which a key would be refused.
    """

    reads = False

    def __init__(self, ignore: frozenset[str] = frozenset()) -> None:
        super().__init__(ignore)
        self.paths: list[Path] = []
        self.unreadable: list[Any] = []

    def _file(self, file: File) -> None:
        # On a distant worker it leads to a copy.
        self.paths.append(Path(vars(file).get("_original", file)))

    def _unreadable(self, value: Any, why: str) -> None:
        if not isinstance(value, Task):
            self.unreadable.append(value)

    def _items(self, tag: str, items: Any) -> None:
        for item in items:
            if type(item) not in LEAVES:
                self.add(item)

    def _text(self, tag: str, text: str) -> None:
        pass

    def _version(self, module: str) -> str:
        return ""
