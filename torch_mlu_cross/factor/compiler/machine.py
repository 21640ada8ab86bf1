"""Compiles LLVM's text for this processor, through a cache on disk.

An entry is named by a digest of the text and of the compiler, so it cannot be stale. It starts with
a digest of its name and its code, so a damaged one is a miss. No failure of the disk is an error.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from .emit import ENTRY
from .expressions import NotCompilable

# An entry takes some 20 kB. Beyond this many, the older half goes.
_MOST_ENTRIES = 2000
_DIGEST_BYTES = 32
# Longer text is compiled without optimising. That is five times as quick, and the code is two thirds
# as fast and gives the same bits. At this length LLVM would take a quarter of a second.
_LONGEST_OPTIMISED = 250_000


class Code:
    """The `address` of a C function `(begin, end, block)`, which lives as long as this."""

    def __init__(self, text: str, functions: tuple[str, ...]) -> None:
        # An engine's module must be in a context that outlives it, as the global one does.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
        for name in functions:
            # LLVM would end the process over it.
            if not name.startswith("llvm.") and not llvm.address_of_symbol(name):
                raise NotCompilable(f"it calls {name}, which this system's C library lacks")
        key = hashlib.sha256(f"{_compiler()}\n{text}".encode()).hexdigest()
        code = _load(key)
        if code is None:
            with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
                module.triple = llvm.get_process_triple()
                code = _target(optimize=len(text) <= _LONGEST_OPTIMISED).emit_object(module)
            _save(key, code)
        # The engine reads it in place.
        self._code = code
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address = self._engine.get_function_address(ENTRY)


@functools.lru_cache(maxsize=256)
def compiled(text: str, functions: tuple[str, ...]) -> Code:
    return Code(text, functions)


def folder() -> Path:
    """Beside Numba's cache if the user has placed that, and otherwise in their cache folder."""
    chosen = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(chosen or Path.home() / ".cache", "torch-mlu-cross", "factors")


@functools.cache
def _compiler() -> tuple[str, ...]:
    """The processor, its features, and all else on which the code depends."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm.get_host_cpu_name(), features, llvm.get_process_triple(), llvmlite.__version__


def _target(optimize: bool = False) -> llvm.TargetMachine:
    cpu, features, triple, _ = _compiler()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=int(optimize), jit=True
    )


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _load(key: str) -> bytes | None:
    # A RuntimeError says that the user has no home.
    with contextlib.suppress(OSError, RuntimeError):
        entry = (folder() / key).read_bytes()
        if entry[:_DIGEST_BYTES] == _seal(key, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    return None


def _save(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        place = folder()
        place.mkdir(parents=True, exist_ok=True)
        # Another process sees all of an entry or none.
        with tempfile.TemporaryDirectory(dir=place) as scratch:
            Path(scratch, key).write_bytes(_seal(key, code) + code)
            Path(scratch, key).replace(place / key)
        entries = [entry for entry in os.scandir(place) if len(entry.name) == len(key)]
        if len(entries) > _MOST_ENTRIES:
            entries.sort(key=lambda entry: entry.stat().st_mtime)
            for entry in entries[: len(entries) // 2]:
                os.unlink(entry)
