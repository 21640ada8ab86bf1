"""`Config`: YAML whose sections supply the missing arguments of functions."""

import contextlib
import contextvars
import difflib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...errors import SweepError
from .. import dispatching
from ..tensor_node import TensorNode
from . import documents, parameters, references
from .declarations import Path
from .overrides import Override, applied
from .parameters import EMPTY, Expected, suggestion

# In a section, a condition for the `where` of the function's node.
_WHERE = "_where_"
_ANY, _NO_FILE = "**", "the configuration"
_entered: contextvars.ContextVar[tuple["Config", ...]] = contextvars.ContextVar(
    "configs", default=()
)
# The parameters of every function that has been defined, by its name.
_defined: dict[str, set[str]] = {}


class Config:
    """Inside its `with` block, a call takes missing arguments from the section named as its function.

    `{dim: [...]}` declares a value a dimension, named as its key unless it has a `name`. A key that
    is no parameter is an error, and so is, as the block ends, a section that nothing has used.

    Args:
        source: a YAML file, or a dict.
        overrides: such as "train.lr=1e-3", or "lr=1e-2,1e-3" for a dimension. Each is for a key
            that exists, or for a parameter of a function that has been defined.
    """

    _from_shell = False

    def __init__(
        self, source: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()
    ) -> None:
        self._where = _NO_FILE if isinstance(source, Mapping) else os.fspath(source)
        self._overrides: list[Override] = []
        self._called: dict[str, set[str]] = {}
        with self._explained():
            if isinstance(source, Mapping):
                sections, anchored = documents.copied(source), set[str]()
                documents.require_bounded(sections)
            else:
                sections, anchored = documents.read(source)
            # An override may take the place of the only reference to a key.
            self._spared = anchored.union(references.mentioned(sections))
            for text in [overrides] if isinstance(overrides, str) else overrides:
                with self._explained(f"the override {text!r}"):
                    self._overrides.append(applied(sections, text, self._from_shell))
            passed_on = self._from_the_command(sections)
            loose = {x.key: x.node for x in self._overrides if not x.exact}
            fresh = {id(x.node) for x in (*self._overrides, *passed_on) if x.is_new}
            self._tree = references.Tree(sections, loose, fresh)
            self._tree.resolve_texts(sections)
            if not self._from_shell:
                self._require_known_keys(_defined)

    def __getitem__(self, key: str) -> Any:
        """The value at a dotted key. One that is declared a dimension is a `Dim`."""
        with self._explained():
            return self._tree.at(key)

    def __enter__(self) -> "Config":
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        _entered.set(_entered.get()[:-1])
        if kind is None:
            with self._explained():
                self._require_all_used()

    def _from_the_command(self, sections: dict[Any, Any]) -> list[Override]:
        """Under `run`, its overrides edit the program's own file too, so that references follow."""
        passed_on = []
        for config in _entered.get():
            for override in config._overrides if config._from_shell else ():
                if not override.exact:
                    with self._explained(f"the override {override.text!r}"):
                        passed_on.append(own := applied(sections, override.text, True))
                    override.taken |= bool(own.places)
        return passed_on

    def _require_known_keys(self, functions: dict[str, set[str]]) -> None:
        for override in self._overrides:
            first, rest = override.key[0], override.key[1:]
            named = rest and first in functions and _takes(functions[first], rest[0])
            if not (override.places or override.exact or named or first in _all(functions)):
                raise _unknown(override, functions, self._tree.written)

    def _require_all_used(self) -> None:
        for name in self._unused():
            raise SweepError(
                f"{name!r} names no function, and nothing refers to it{suggestion(name, _defined)}"
            )

    def _unused(self) -> list[str]:
        written, used = self._tree.written, self._tree.used | self._spared
        return [str(name) for name in written if name not in used and name not in _defined]

    def _section(self, function: str, signature: inspect.Signature) -> dict[str, Any]:
        sections = self._tree.written
        if function not in sections:
            # Now, and not after a long run with the function's defaults.
            unused = [name for name in self._unused() if isinstance(sections.get(name), dict)]
            for name in difflib.get_close_matches(function, unused, 1, 0.8):
                if sections[name].keys() <= signature.parameters.keys():
                    raise SweepError(f"{name!r} names no function; did you mean {function!r}?")
            return {}
        section = sections[function] or {}
        if isinstance(section, dict):
            section = {key: self._tree.value((function, key), x) for key, x in section.items()}
        elif not isinstance(section := self._tree.value((function,), section), dict):
            raise SweepError(f"the section {function!r} must have keys and values")
        names = _names(signature)
        for key in section:
            if not _takes(names, key):
                raise SweepError(f"{function} has no parameter {key!r}{suggestion(key, names)}")
        return dict(section)

    def _supply(self, call: "_Call") -> None:
        self._called[call.name] = _names(call.signature)
        call.configured |= self._section(call.name, call.signature)
        for override in self._overrides:
            if not (path := self._parameter_of(override, call)):
                continue
            given = path[0] in call.given
            whole = len(path) == 1 and override.key[0] != call.name
            if given and (not self._from_shell or (whole and call.is_node(path[0]))):
                continue
            override.taken = True
            placed = next((x for x in override.places if x[0] == call.name), None)
            if given or not placed:
                with self._explained(f"the override {override.text!r}"):
                    new = self._tree.value(placed or override.key, override.node)
                    call.patch(path, new, self._from_shell)

    def _parameter_of(self, override: Override, call: "_Call") -> Path:
        """The path within this call's arguments that an override sets, which is empty if none."""
        first, rest, names = override.key[0], override.key[1:], _names(call.signature)
        if override.deletes:
            return ()
        if first == call.name and rest and _takes(names, rest[0]):
            return rest
        return override.key if first in names and not override.exact else ()

    @contextlib.contextmanager
    def _explained(self, where: str | None = None) -> Iterator[None]:
        try:
            yield
        except (SweepError, RecursionError) as error:
            cause = error if isinstance(error, SweepError) else "its references go too deep"
            raise SweepError(f"{where or self._where}: {cause}") from error.__cause__


class CommandLine(Config):
    """For `torch-mlu-cross run`, where an override has the last word, over the program's own too.

    Its overrides are checked as its block ends, since the functions may be defined inside it.

    Attributes:
        entry: the name and signature of the function that the command calls. The top-level keys of
            the file may be its parameters, and an override for one of those goes to it alone.
    """

    _from_shell = True
    entry: tuple[str, inspect.Signature] | None = None

    def __init__(self, path: str | None, overrides: Iterable[str]) -> None:
        super().__init__({} if path is None else path, overrides)

    def _explained(self, where: str | None = None) -> Any:
        has_file = where or self._where != _NO_FILE
        return super()._explained(where) if has_file else contextlib.nullcontext()

    def _section(self, function: str, signature: inspect.Signature) -> dict[str, Any]:
        flat = {}
        if self.entry and function == self.entry[0]:
            self._tree.used.add(function)
            keys = self._tree.written.keys() & {*signature.parameters, _WHERE} - _defined.keys()
            flat = {key: self._tree.at(key) for key in keys}
        return flat | super()._section(function, signature)

    def _parameter_of(self, override: Override, call: "_Call") -> Path:
        first, names = override.key[0], _names(self.entry[1]) if self.entry else set()
        named = first in names or (_ANY in names and not override.places and first not in _defined)
        if self.entry and named and first not in (call.name, self.entry[0]):
            for_entry = call.name == self.entry[0] and not override.deletes
            return override.key if for_entry and not override.exact else ()
        return super()._parameter_of(override, call)

    def require_plausible_overrides(self) -> None:
        """An argument may be missing because its override is misspelt, which is the better message."""
        with self._explained():
            self._require_known_keys(_defined | self._called)

    def _require_all_used(self) -> None:
        reached = self._tree.used | self._called.keys()
        for override in self._overrides:
            tops = [path[0] for path in override.places] or override.key[: override.exact]
            if not (override.taken or reached.intersection(tops)):
                raise _unknown(override, self._called, self._tree.written)
        if self.entry:
            name, signature = self.entry
            for key in self._tree.written.keys() & signature.parameters.keys() - reached:
                raise SweepError(
                    f"{key!r} names both a parameter of {name} and a function that is not called; "
                    f"to set the parameter, put it in the section {name!r}"
                )
        super()._require_all_used()


class _Call:
    """The arguments of one call, as the configurations in force fill them in.

    Attributes:
        given: by the program, by name.
        configured: by a configuration. They take the place of given ones only once patched.
    """

    def __init__(
        self, name: str, function: Any, signature: inspect.Signature, given: dict[str, Any]
    ) -> None:
        self.name, self.signature, self.given = name, signature, given
        self._function = inspect.unwrap(function)
        self.configured: dict[str, Any] = {}

    def is_node(self, name: str) -> bool:
        return isinstance(self.given[name], TensorNode)

    def patch(self, path: Path, new: Any, keep_dim: bool) -> None:
        name = path[0]
        old = self.given.pop(name) if name in self.given else self.configured.get(name, EMPTY)
        self.configured[name] = parameters.patched(
            old, path[1:], new, self._expected(name), keep_dim
        )

    def arguments(self) -> dict[str, Any]:
        arguments = dict(self.given)
        for name, value in self.configured.items():
            if name not in arguments:
                try:
                    arguments[name] = parameters.fitted(value, self._expected(name))
                except SweepError as error:
                    raise SweepError(f"{self.name}.{name}: {error}") from error.__cause__
        return arguments

    def _expected(self, name: str) -> Expected:
        found = self.signature.parameters.get(name)
        return Expected(found.annotation, found.default, self._function) if found else Expected()


def register(name: str, function: Callable[..., Any]) -> None:
    """A section or an override for this function is no misspelling."""
    _defined.setdefault(name, set()).update(_names(signature_of(function)))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return dispatching.signature(function)
    except ValueError:  # Most of torch's own functions have none.
        return inspect.signature(lambda *args, **kwargs: None)


def bound_for(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[inspect.BoundArguments, Any]:
    """A call's arguments with those of the configurations in force, and its condition or None.

    The command line has the last word, and before it the innermost configuration.

    Raises:
        TypeError: they do not fit the function.
    """
    signature = signature_of(function)
    if not _entered.get():
        return signature.bind(*args, **kwargs), None
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    leading = [p.name for p in signature.parameters.values() if p.kind in kinds]
    signature.bind_partial(*args, **kwargs)
    call = _Call(name, function, signature, dict(zip(leading, args, strict=False)) | kwargs)
    for config in sorted(_entered.get(), key=lambda config: config._from_shell):
        with config._explained():
            config._supply(call)
    condition = call.configured.pop(_WHERE, None)
    arguments = call.arguments()
    first = [arguments.pop(key) for key in leading[: len(args)]]
    return signature.bind(*first, *args[len(leading) :], **arguments), condition


def _names(signature: inspect.Signature) -> set[str]:
    found = signature.parameters.values()
    return {_ANY if p.kind is p.VAR_KEYWORD else p.name for p in found}


def _takes(names: set[str], key: Any) -> bool:
    return key in names or key == _WHERE or _ANY in names


def _all(functions: dict[str, set[str]]) -> set[str]:
    return set().union(*functions.values())


def _unknown(override: Override, functions: dict[str, set[str]], keys: Iterable[Any]) -> SweepError:
    first, rest = override.key[0], override.key[1:]
    if first in functions and rest:
        cause = f"{first} has no parameter {rest[0]!r}{suggestion(rest[0], functions[first])}"
    elif first in _all(functions):
        cause = f"{first!r} is the result of another function, whose parameters can be set"
    else:
        known = {*functions, *_all(functions), *keys} - {first}
        cause = f"the sweep has no function or parameter {first!r}{suggestion(first, known)}"
    return SweepError(f"the override {override.text!r} sets nothing: {cause}")
