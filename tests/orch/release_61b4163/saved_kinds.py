"""Cells of many kinds, which release 61b4163 ran into `kinds.sqlite3`. Never write that again.

`format_2/tensor_orch.sqlite3` has the same cells, as the first release of that format wrote them.
Both ran on CPython 3.11 and torch 2.13.0+cpu, in a folder whose file `data` held "7". Editing a
function here changes its keys. None names an installed library, whose version would count too.
"""

import dataclasses
import enum
import functools
import pkgutil
from pathlib import Path

from torch_mlu_cross import tensor_orch as orch


@dataclasses.dataclass
class Settings:
    width: int = 2
    names: tuple[str, ...] = ("a",)


class Colour(enum.Enum):
    RED = 1


class Versioned:
    __version__ = 3


class Forgetful:
    def __init__(self):
        self.gain = 4

    def __getstate__(self):
        return {}


@functools.cache
def memoised():
    return 5


def annotated(settings: Settings, colour: Colour) -> int:
    return settings.width + colour.value + memoised()


def seeded(seed):
    with orch.seeded(seed):
        return seed


def read(path):
    return int(Path(path).read_text())


def found(name):
    return pkgutil.resolve_name(name)()


def sound():
    """8, 6 and 7."""
    return [
        orch.define(annotated)(Settings(), Colour.RED),
        orch.define(seeded)(6),
        orch.define(read)(orch.File("data")),
    ]


def unsound():
    """5, 3 and 4. In format 1, each key missed something."""
    return [
        orch.define(abs)(orch.define(found)("saved_kinds.memoised")),
        orch.define(lambda: Versioned.__version__)(),
        orch.define(lambda x: x.gain)(Forgetful()),
    ]
