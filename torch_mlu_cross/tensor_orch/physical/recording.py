"""Turns what a cell was seen to run into the `Use`s that its key does not cover."""

import inspect
import os
import sys
from collections.abc import Iterable
from types import CodeType, ModuleType
from typing import Any

import torch

from . import origins, tracing, uses
from .calls import Call
from .fingerprint import Walk
from .loans import Lender, Loans
from .survey import Survey
from .uses import WHOLE_MODULE, Use
from .watching import SCALARS, Watch

_NONE: frozenset[Use] = frozenset()
# For each module that a cell imported, its spec then and all that the cell used.
_brought: dict[str, tuple[Any, frozenset[Use]]] = {}
# Generated code that belongs to none of the user's modules, as a library's dataclass has.
_foreign: set[CodeType] = set()
_FOREIGN_CODES = 10_000


class UnsoundError(Exception):
    """The cell used something of which no digest can be made."""


class Recorder:
    """For the cells of one chunk. `tracer` has to have run the cell that it is asked about."""

    def __init__(self, lender: Lender, call: Call, loans: Loans) -> None:
        self.tracer, self._lender, self._loans = tracing.Tracer(), lender, loans
        self._call, self._own, self._ignore = call, lender.function(call), call.task._ignore
        self._present = lender.memory.setdefault("present", uses.Present())
        # The code that needs no record, by id. It is kept so that the id stays its own.
        self._idle: dict[int, CodeType | None] = dict.fromkeys(self._own.codes)
        self._found: set[Use] = set()
        self._covering: list[Watch] = []

    def uses(self, definitions: Iterable[Any], paths: Iterable[Any]) -> frozenset[Use]:
        """Of the last cell, whose value holds these user's `definitions` and `File`s' `paths`."""
        tracer, memory = self.tracer, self._lender.memory
        more = tracer.taken or tracer.imported or tracer.inner or definitions or paths
        if not (more or self._own.names_ops or tracer.codes is None):
            for code in tracer.codes:
                if id(code) not in self._idle:
                    break
            else:
                return memory.get(self._call, _NONE)
        self._found = {Use("file", "", str(path)) for path in paths}
        self._covering = [self._own, *self._loans.covered]
        self._add_traced()
        for definition in definitions:
            if not any(id(definition) in watch.objects for watch in self._covering):
                self._add_value(definition.__module__, definition.__qualname__.partition(".")[0])
        if any(watch.names_ops for watch in self._covering):
            built = (x for x in torch.ops.loaded_libraries if not origins.is_library_file(x))
            self._found.update(Use("file", "", path) for path in built)
        found = frozenset(self._found) | memory.get(self._call, _NONE)
        for name, module in tracer.imported.items():
            # Another thread's cell may have seen the same import.
            spec, known = _brought.get(name, (False, _NONE))
            _brought[name] = module.__spec__, found | known if spec is module.__spec__ else found
            memory["as imported", name] = True
        # An import may fill a registry, which the later cells then find filled.
        if tracer.imported and self._loans.accept_imports(tracer.imported.values()):
            memory[self._call] = found
        return found

    def _add_traced(self) -> None:
        tracer = self.tracer
        codes, taken = tracer.codes, set(tracer.taken)
        for inner in tracer.inner:
            if type(inner) is frozenset:
                self._found |= inner
            else:
                codes = None if codes is None or inner[0] is None else codes + inner[0]
                taken |= inner[1]
        users = self._users(codes or [])
        ran = {
            x.co_filename: x for x in users if x.co_name == "<module>" and x.co_filename[0] != "<"
        }
        self._add_sources(ran, tracer.imported if codes is not None else tracing.users_modules())
        for module, name in taken:
            if not any((module, name) in watch.taken for watch in self._covering):
                self._add_value(module, name)
        # Outer functions come first, as each covers the code inside it.
        for code in sorted(users, key=lambda code: (code.co_firstlineno, code.co_name[0] == "<")):
            covered = code.co_filename in ran or code.co_name == "<module>"
            if not (covered or any(id(code) in watch.codes for watch in self._covering)):
                self._add_unnamed(code)
        self._start_watches(code for code in users if code.co_filename in ran)

    def _start_watches(self, codes: Iterable[CodeType]) -> None:
        """On the functions that a cell both imported and ran, to see what the next one changes."""
        modules = {tracing.file_of(module): module for module in self.tracer.imported.values()}
        for code in codes:
            module, name = modules.get(code.co_filename), _qualified_name(code).partition(".")[0]
            if module and code.co_flags & inspect.CO_OPTIMIZED and uses.has(module, name):
                self._watch(uses.value_in(module, name), self._ignore)

    def _users(self, codes: list[CodeType]) -> list[CodeType]:
        for code in codes:
            file = code.co_filename or "<>"
            if id(code) not in self._idle and (
                origins.is_library_file(file) or "torchinductor_" in file or code in _foreign
            ):
                self._idle[id(code)] = code
        return [code for code in codes if id(code) not in self._idle]

    def _add_sources(self, ran: dict[str, CodeType], modules: dict[str, ModuleType]) -> None:
        """`ran` has the code of files that were run, which is surer than what is in them now."""
        names = {file: name for name, x in modules.items() if (file := tracing.file_of(x))}
        for file in {*ran, *names}:
            digest = uses.code_digest(ran[file]) if file in ran else ""
            self._found.add(Use("source", names.get(file, ""), os.path.abspath(file), digest))
        for name in (names[file] for file in ran if file in names):
            # The attributes that were taken of it are not known, so all stand in where they can.
            ignore = tuple(sorted(self._ignore))
            if (found := Walk(self._ignore).over(sys.modules[name])).digest:
                self._found.add(Use("value", name, WHOLE_MODULE, found.digest.hex(), True, ignore))
            (survey := Survey(self._ignore)).over(sys.modules[name])
            self._found.update(Use("file", "", str(path)) for path in survey.paths)

    def _add_value(self, module: str, name: str, code: CodeType | None = None) -> bool:
        """Record a module's attribute, unless that fails to cover the `code`. Whether it does."""
        if (owner := sys.modules.get(module)) is None:
            return False
        values = [uses.value_in(owner, name)] if uses.has(owner, name) else []
        if code and not any(id(code) in self._watch(x, self._ignore).codes for x in values):
            return False
        # What is taken of a submodule is seen in its turn.
        is_module = values and name != WHOLE_MODULE and isinstance(values[0], ModuleType)
        if name not in self._ignore and not is_module:
            self._add(Use("value", module, name), values)
        return True

    def _add_unnamed(self, code: CodeType) -> None:
        """Code that the cell did not take from a module, so that a library must have called it."""
        module = next(
            (k for k, x in self.tracer.modules.items() if tracing.file_of(x) == code.co_filename),
            "",
        )
        name = _qualified_name(code)
        if "<" in name or not self._add_value(module, name.partition(".")[0], code):
            again = code.co_filename[0] != "<" and id(code) not in self._lender.memory
            self._lender.memory[id(code)] = code
            function = next((x for x in self._present.functions(again) if x.__code__ is code), None)
            if function is None:
                self._add_stray(code, module)
                return
            module, name = function.__globals__["__name__"], function.__qualname__
            if "<" in name or not self._add_value(module, name.partition(".")[0], code):
                namesakes = self._present.namesakes(sys.modules[module], name)
                use = Use("function", module, name)
                self._add(use, [function] if use.is_a_lambda else namesakes)
        self._found.add(Use("mentions", module, name.partition(".")[0], lazy=self._is_lazy(module)))

    def _add_stray(self, code: CodeType, module: str) -> None:
        """Code whose function is gone, or is from a file that was run and not imported."""
        if code.co_filename[0] != "<":
            self._found.add(Use("source", module, os.path.abspath(code.co_filename)))
            return
        if len(_foreign) > _FOREIGN_CODES:
            _foreign.clear()
        _foreign.add(code)

    def _add(self, use: Use, values: list[Any]) -> None:
        memory, lazy = self._lender.memory, self._is_lazy(use.module)
        if (key := (use, self._ignore, *map(id, values))) not in memory:
            ignore = self._ignore if lazy else self._ignore | self._filled_by_imports(use, values)
            memory[key] = values, ignore, [Walk(ignore).over(value) for value in values]
        _, ignore, found = memory[key]
        problem = next((one.problem for one in found if one.problem), "")
        if problem and not lazy:
            raise UnsoundError(f"it uses {use}, where {problem}")
        if use.name in ignore:
            return
        for value in values:
            self._covering.append(watch := self._watch(value, ignore))
            self._loans.add(watch)
        if not problem:
            digest = uses.joined(found)
            self._found.add(use._replace(digest=digest, lazy=lazy, ignore=tuple(sorted(ignore))))

    def _filled_by_imports(self, use: Use, values: list[Any]) -> set[str]:
        """The names of registries that cells' imports have added to. A new process has them empty.

        What a cell runs from one is seen as it runs.
        """
        if not (_brought or self.tracer.imported):
            return set()
        search = _Registries(self._ignore)
        search.path, search.names = [use.name], set()
        search.modules = {*self.tracer.imported, *filter(_was_brought, _brought)}
        search.over(tuple(values))
        return search.names

    def _is_lazy(self, module: str) -> bool:
        """Whether a cell imported it, so that its source stands for it.

        If that was an earlier cell, its uses are added.
        """
        if _was_brought(module) and self._is_as_imported(module):
            self._found.update(
                x for x in _brought[module][1] if x.name != WHOLE_MODULE or not x.lazy
            )
            return True
        return module in self.tracer.imported

    def _is_as_imported(self, module: str) -> bool:
        """The program may have changed it between runs. Within a run, the watches would notice."""
        memory = self._lender.memory
        if (key := ("as imported", module)) not in memory:
            whole = [x for x in _brought[module][1] if (x.module, x.name) == (module, WHOLE_MODULE)]
            memory[key] = not whole or any(map(self._present.holds, whole))
        return memory[key]

    def _watch(self, value: Any, ignore: frozenset[str]) -> Watch:
        watch = self._lender.watch(value, ignore, with_code=True)
        return self._lender.memory.setdefault(watch, watch)


class _Registries(Survey):
    """Finds the `names` of the dicts and lists that hold definitions from these `modules`."""

    names: set[str]
    modules: set[str]

    def _reference(self, value: Any, reach: Any) -> None:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                if type(item) not in SCALARS and getattr(item, "__module__", None) in self.modules:
                    self.names.add(self.path[-1])
                    return
        super()._reference(value, reach)


def _qualified_name(code: CodeType) -> str:
    """Before Python 3.11, code knows only its own name."""
    return getattr(code, "co_qualname", code.co_name)


def _was_brought(module: str) -> bool:
    """Whether a cell imported it, and it has not been imported again since."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return module in _brought and _brought[module][0] is spec
