"""Gives a Dask worker the user's modules that a cell imports as it runs.

What a function reaches through its globals travels in its pickle. An import, though, reads the
worker's disk, where the module may be absent or out of date. So a worker reports what it imported
or looked for. If the caller has another source for any of that, it lends its own, discards the
reply and sends the job again.
"""

import contextlib
import functools
import importlib.machinery
import importlib.util
import pickle
import pkgutil
import sys
import threading
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from ..._reach import reach
from . import origins, shelf, shipping
from .parcels import Needs, Parcel


class Source(NamedTuple):
    """A module as the caller has it. A namespace package has no `path`, and only a package `folders`."""

    path: str | None
    text: bytes
    folders: list[str] | None

    @classmethod
    def of(cls, spec: ModuleSpec | None) -> "Source | None":
        """None for a module that is absent or compiled."""
        if spec is None:
            return None
        folders = spec.submodule_search_locations
        if spec.origin is None and folders is not None:
            return cls(None, b"", list(folders))
        if spec.origin and spec.origin.endswith(".py"):
            with contextlib.suppress(OSError), open(spec.origin, "rb") as file:
                return cls(spec.origin, file.read(), folders and list(folders))
        return None


class Terms(NamedTuple):
    """For one job: the `token` of the parcel of sources, and the top-level names not to report."""

    run: str
    token: str | None
    libraries: frozenset[str]


class Reported(list[Any]):
    """A reply, with the digest of each module `imported`, and the `folders` that cells search."""

    imported: dict[str, int | None]
    folders: list[str]


class Exporter:
    """The caller's side, for one run."""

    def __init__(self, run: str) -> None:
        self._run, self._lock = run, threading.Lock()
        self._found: dict[str, Source | None] = {}
        self._lent: dict[str, Source] = {}
        self._libraries: set[str] = set()
        self._needs: Needs = {}
        self.tokens: list[str] = []

    def terms(self, definitions: Iterable[Any]) -> tuple[Terms, Needs]:
        """For a job with these functions in it. What they plainly import is lent beforehand."""
        with self._lock:
            before = len(self._lent)
            for function in definitions:
                if isinstance(function, FunctionType):
                    package = function.__globals__.get("__package__")
                    self._lend(_imports(function.__code__, package), ())
            self._repack(before)
            token = self.tokens[-1] if self.tokens else None
            return Terms(self._run, token, frozenset(self._libraries)), self._needs

    def accepts(self, reply: list[Any]) -> bool:
        """Whether its worker ran the caller's code. If not, what it needs is lent from now on."""
        if not isinstance(reply, Reported):
            return True
        with self._lock:
            before = len(self._lent)
            wrong = [
                name
                for name, digest in reply.imported.items()
                if (source := self._find(name, reply.folders)) and _digest(source) != digest
            ]
            self._lend(wrong, reply.folders)
            self._repack(before)
        return not wrong

    def _lend(self, names: list[str], folders: Sequence[str]) -> None:
        """These, their packages, and all that they import in turn."""
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) not in self._lent and (source := self._find(name, folders)):
                self._lent[name], parent = source, name.rpartition(".")[0]
                waiting += [parent] * bool(parent)
                with contextlib.suppress(SyntaxError, ValueError):  # The cell will say so.
                    code = compile(source.text, name, "exec", dont_inherit=True)
                    waiting += _imports(code, parent if source.folders is None else name)

    def _find(self, name: str, folders: Sequence[str]) -> Source | None:
        """One of the user's modules. It imports nothing."""
        if self._found.get(name) or name.partition(".")[0] in self._libraries:
            return self._found.get(name)
        parent, spec = name.rpartition(".")[0], None
        if parent:
            package = self._find(parent, folders)
            folders = (package and package.folders) or ()
        elif origins.is_library(name) or name == "__main__":
            self._libraries.add(name)
            return None
        else:
            with contextlib.suppress(ValueError):  # One that was made by hand has no spec.
                spec = importlib.util.find_spec(name)
        for finder in filter(None, map(pkgutil.get_importer, folders)):
            spec = spec or finder.find_spec(name)
        self._found[name] = Source.of(spec)
        return self._found[name]

    def _repack(self, before: int) -> None:
        if len(self._lent) > before:
            frames = [pickle.dumps(self._lent)]
            self._needs = {(parcel := Parcel()): lambda: frames}
            self.tokens.append(parcel.token)


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self._text = text

    def get_data(self, path: str) -> bytes:
        return self._text if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> Any:
        raise OSError("no bytecode on this disk belongs to a lent module")


class _Borrower:
    """The worker's side: a finder that comes before all others, and acts while there are `jobs`."""

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self.imported: dict[str, int | None] = {}
        self.borrowed: set[str] = set()
        self.searched: dict[str, None] = {}
        self.token: str | None = None
        self.runs: set[str] = set()
        self.folders, self.jobs = set(sys.path), 0
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self.jobs or name.partition(".")[0] in sys.stdlib_module_names:
            return None
        self.searched.update(dict.fromkeys(x for x in sys.path if x not in self.folders))
        own = _digest(Source.of(importlib.machinery.PathFinder.find_spec(name, path)))
        source = self.sources.get(name)
        self.imported[name] = _digest(source) if source else own
        if not source or _digest(source) == own:
            return None
        self.borrowed.add(name)
        loader = _Loader(name, source.path, source.text) if source.path else None
        spec = ModuleSpec(name, loader, origin=source.path)
        spec.submodule_search_locations, spec.has_location = source.folders, bool(source.path)
        return spec

    def take(self, token: str | None, paths: dict[str, str]) -> None:
        """Use these sources, and forget the user's modules if any that is loaded differs."""
        if token == self.token:
            return
        self.token = token
        self.sources = pickle.loads(shelf.mapped(paths[token])[0].tobytes()) if token else {}
        imported = dict(self.imported)
        wrong = {name for name, x in self.sources.items() if imported.get(name, -1) != _digest(x)}
        if wrong := wrong & imported.keys() & sys.modules.keys():
            # The others may hold on to what they imported from it.
            tops = {name.partition(".")[0] for name in wrong | self.borrowed}
            for name in imported:
                if name.partition(".")[0] in tops or not origins.is_library(name):
                    sys.modules.pop(name, None)
            self.borrowed.clear()

    def report(self, reply: list[Any], libraries: frozenset[str]) -> Reported:
        """Of all that is loaded, and all that has been looked for in vain."""
        reported = Reported(reply)
        reported.folders = list(self.searched)
        reported.imported = {
            name: digest
            for name, digest in list(self.imported.items())
            if name.partition(".")[0] not in libraries
        }
        return reported


def run_job(terms: Terms, job: shipping.Job, paths: dict[str, str], **more: Any) -> Reported:
    """`shipping.run_job` with the lent sources. A run's first job may only report."""
    with _lock:
        borrower = _borrower()
        borrower.take(terms.token, paths)
        is_first = terms.run not in borrower.runs
        borrower.runs.add(terms.run)
        # What another job under way has missed must stay until that job reports it.
        if not borrower.jobs:
            borrower.searched.clear()
            for name in set(borrower.imported) - sys.modules.keys():
                del borrower.imported[name]
        borrower.jobs += 1
    try:
        # Modules left by an earlier run are checked before a cell is spent on them.
        if is_first and (left := borrower.report([], terms.libraries)).imported:
            return left
        return borrower.report(shipping.run_job(job, paths, **more), terms.libraries)
    finally:
        with _lock:
            borrower.jobs -= 1


_borrower, _lock = functools.cache(_Borrower), threading.Lock()


def _digest(source: Source | None) -> int | None:
    return source and xxh3_64_intdigest(source.text)


def _imports(code: CodeType, package: str | None) -> list[str]:
    """The names that it may import, as absolute ones. Some are attributes, and no modules."""
    names = []
    for module, level, members in reach(code).imports:
        with contextlib.suppress(ImportError):
            base = importlib.util.resolve_name("." * level + module, package)
            names += [base, *(f"{base}.{member}" for member in members)]
    return names
