"""Compiled code on disk is used only while all the source that went into it is unchanged."""

import importlib
import sys
import time

import pytest

from torch_mlu_cross import _sources

FILES = {
    "__init__.py": "from . import unrelated",
    "unrelated.py": "",
    "other/__init__.py": "from .constants import SCALE",
    "other/constants.py": "SCALE = 2",
    "other/helpers.py": """
import numba
from . import SCALE

@numba.njit
def scaled(x):
    return SCALE * x + 0
""",
    "other/enclosed.py": """
from numba.extending import register_jitable

@register_jitable
def offset():
    return 0
""",
    "loops/__init__.py": "",
    "loops/neighbour.py": "",
    "loops/kernel.py": """
import numba
from torch_mlu_cross import _jit
from ..other import helpers

def build(offset, on_miss):
    def function(x):
        return helpers.scaled(x) + offset()

    kernel = numba.njit(function)
    _jit.enable_cache(kernel, function, on_miss)
    return kernel
""",
}


class Program:
    """A package on disk, which each `start` imports afresh, as a new process would."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        for name, text in FILES.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    def edit(self, name, old, new):
        path = self.folder / name
        path.write_text(path.read_text().replace(old, new))

    def forget(self):
        _sources._read.cache_clear()
        for name in [name for name in sys.modules if name.partition(".")[0] == "program"]:
            del sys.modules[name]

    def start(self):
        self.forget()
        self.monkeypatch.setattr(_sources, "_IMPORTED_AT", time.time())
        self.compilations = []
        offset = importlib.import_module("program.other.enclosed").offset
        build = importlib.import_module("program.loops.kernel").build
        return build(offset, lambda: self.compilations.append(1))

    def run(self, x=10):
        """The kernel's result, and whether it had to be compiled."""
        return self.start()(x), bool(self.compilations)


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    program = Program(tmp_path / "program", monkeypatch)
    yield program
    program.forget()


def test_an_edit_recompiles_exactly_if_the_kernel_reaches_it(program):
    assert program.run() == (20, True)
    for name in ("unrelated.py", "loops/neighbour.py"):
        program.edit(name, "", "# edited")
    assert program.run() == (20, False)
    program.edit("other/helpers.py", "+ 0", "+ 1")
    assert program.run() == (21, True)
    program.edit("other/constants.py", "2", "3")
    assert program.run() == (31, True)
    program.edit("other/enclosed.py", "0", "100")
    assert program.run() == (131, True)
    assert program.run() == (131, False)


def test_a_full_disk_after_an_edit_leaves_no_stale_code(program):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    assert program.run() == (20, True)
    program.edit("loops/kernel.py", "+ offset()", "- offset() - 1")
    # The small index still fits, and the code does not.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("numba.core.caching.IndexDataCacheFile._save_data", no_space)
        assert program.run() == (19, True)
    assert program.run() == (19, True)


def test_code_in_memory_is_not_stored_under_a_newer_source(program):
    kernel = program.start()
    time.sleep(0.02)  # File times come from a coarser clock.
    program.edit("other/constants.py", "2", "3")
    assert kernel(10) == 20
    assert program.run() == (30, True)
