"""Turns what was written into values: follows `${...}`, and makes the dimensions.

Plain references are followed here, since one may lead to a dimension. OmegaConf does the rest of
its grammar: resolvers such as `${oc.env:HOME}`, computed keys and escapes.
"""

import contextvars
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import SweepError
from ..dim import Dim, Given
from ..nesting import holds_sweep
from . import declarations, documents
from .declarations import Path, children, dotted
from .per_cell import Cell, tabulated

ABSENT: Any = object()
_PLAIN = re.compile(r"(?<!\\)\$\{\s*(\.*[^\s${}():'\"\\.][^\s${}():'\"\\]*)\s*\}")
_RESOLVER = "tensor_orch.value"
_resolving: contextvars.ContextVar[tuple["Tree", Cell]] = contextvars.ContextVar("resolving")


class _PlacedError(SweepError):
    """Its message already says at which key."""


class Tree:
    """The values of a configuration.

    Args:
        written: its sections.
        loose: by key, overrides for which they have no place.
        apart: as for `declarations.names`.

    Attributes:
        used: the top-level keys to which something refers.
    """

    def __init__(self, written: dict[Any, Any], loose: dict[Path, Any], apart: set[int]) -> None:
        self.written, self._loose = written, loose
        self.used: set[Any] = set()
        self._declared = dict(declarations.found_in(written, ()))
        for path, node in loose.items():
            self._declared |= dict(declarations.found_in(node, path))
        self._names = declarations.names(self._declared, apart)
        self._values: dict[tuple[Path, int], Any] = {}
        self._open: list[tuple[Path, int]] = []
        self._slots: list[Callable[[Cell], Any]] = []
        self._slot_of: dict[int, str] = {}

    def resolve_texts(self, node: Any, path: Path = ()) -> None:
        """Now, so that a bad reference is found at once and the environment is read once."""
        if isinstance(node, str):
            documents.require_bounded(self.value(path, node))
        for key, item in children(node):
            if isinstance(item, str | dict | list | tuple):
                self.resolve_texts(item, (*path, key))

    def value(self, path: Path, node: Any) -> Any:
        """Of the `node` that was written at `path`. It may be a dimension, or hold some."""
        if isinstance(node, str) and node == "???":
            raise _PlacedError(f"{dotted(path)}: the value is missing (???); give an override")
        if not (isinstance(node, dict | list | tuple) or (isinstance(node, str) and "${" in node)):
            return node
        if (key := (path, id(node))) not in self._values:
            if key in self._open or len(self._open) > 2 * documents.MOST_DEPTH:
                cause = "leads back to itself" if key in self._open else "is too long a chain"
                raise _PlacedError(f"{dotted(path)}: the reference {cause}")
            self._open.append(key)
            try:
                self._values[key] = self._worked_out(path, node)
            except _PlacedError:
                raise
            except SweepError as error:
                raise _PlacedError(f"{dotted(path)}: {error}") from None
            finally:
                self._open.pop()
        return self._values[key]

    def at(self, key: str, here: Path = ()) -> Any:
        """The value at a dotted key, which with leading dots is relative to the value at `here`."""
        up = len(key) - len(key.lstrip("."))
        parts = (*(here[:-up] if up else ()), *filter(None, re.split(r"[.\[\]]", key)))
        path: Path = ()
        node = self.written
        while len(path) < len(parts) and (own := key_in(node, parts[len(path)])) is not ABSENT:
            path, node = (*path, own), node[own]
        if len(path) < len(parts):
            given = (x for x in self._loose.items() if parts[: len(x[0])] == x[0])
            path, node = next(given, (path, node))
        rest = parts[len(path) :]
        leads_on = isinstance(node, str) or path in self._declared or path in self._loose
        if not path or up > len(here) or (rest and not leads_on):
            raise SweepError(f"there is no key {key!r}")
        self.used.add(path[0])
        return functools.reduce(functools.partial(_part, key), rest, self.value(path, node))

    def _worked_out(self, path: Path, node: Any) -> Any:
        if isinstance(node, str):
            return self._text(path, node)
        inside = {key: self.value((*path, key), item) for key, item in children(node)}
        if not isinstance(node, dict):
            return list(inside.values()) if isinstance(node, list) else tuple(inside.values())
        listed = declarations.are_coords(inside.get("dim"))
        if path in self._declared and (listed or declarations.is_drawn(node)):
            return self._dimension(path, node, inside)
        return inside

    def _dimension(self, path: Path, node: dict[Any, Any], inside: dict[Any, Any]) -> Given:
        keys = declarations.DRAWN if declarations.is_drawn(node) else declarations.LISTED
        for key in node.keys() - set(keys):
            raise SweepError(f"a dimension has {', '.join(keys)}, and no {key!r}")
        name, along = inside.get("name", self._names[path]), self._along(inside.get("along"))
        if declarations.is_drawn(node):
            return declarations.drawn(name, inside["random"], along, inside.get("seed", 0))
        coords = inside["dim"]
        if not holds_sweep(coords):
            coords = declarations.spelt_range(coords) if isinstance(coords, str) else coords
            return Dim(name, coords, along=along)
        # Its values depend on other dimensions, so tables show them as they were written.
        written = coords if isinstance(node["dim"], str) else node["dim"]
        dim = Dim(name, _described(coords, written), along=along)
        values = list(coords.values() if isinstance(coords, dict) else coords)
        return tabulated(lambda cell: cell.of(values[cell.position(dim)]))

    def _along(self, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        paths = [path for path, name in self._names.items() if given in (name, dotted(path))]
        if not paths:
            known = sorted(set(self._names.values()))
            raise SweepError(f"it goes along {given!r}, and the dimensions are {known}")
        self.used.add(paths[0][0])
        return self.value(paths[0], self._declared[paths[0]])

    def _text(self, path: Path, text: str) -> Any:
        pieces = _PLAIN.split(text)
        between, values = pieces[::2], [self.at(key, path) for key in pieces[1::2]]
        if between == ["", ""]:
            return values[0]
        documents.require_bounded(values)
        plain = not any("${" in piece for piece in between)

        def compute(cell: Cell) -> Any:
            spelt = [_as_text(x, cell) if plain else self._slot(cell.of(x)) for x in values]
            if sum(map(len, spelt)) > documents.MOST_BYTES:
                raise SweepError(f"the text is over {documents.MOST_BYTES:,} characters long")
            whole = "".join(map(str.__add__, between, [*spelt, ""]))
            return whole if plain else self._by_omegaconf(path, whole, cell)

        return tabulated(compute)

    def _by_omegaconf(self, path: Path, text: str, cell: Cell) -> Any:
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        register_resolver(_RESOLVER, _fetched)
        node: Any = self.written
        parent = self._mirror
        for key in path[:-1]:
            if not self._is_mirrored(node := node.get(key)):
                break
            parent = parent[key]
        spare, token = f"_text_{len(self._open)}", _resolving.set((self, cell))
        try:
            parent[spare] = text
            found = parent[spare]
            return (
                OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found
            )
        except OmegaConfBaseException as error:
            raise SweepError(str(error).partition("\n")[0]) from None
        finally:
            _resolving.reset(token)
            if spare in list(parent):
                del parent[spare]

    @functools.cached_property
    def _mirror(self) -> Any:
        """The same keys for OmegaConf, each of which asks this tree for its value."""
        from omegaconf import OmegaConf

        def fetch(path: Path, node: Any, cell: Cell) -> Any:
            self.used.add(path[0])
            return cell.of(self.value(path, node))

        def mirrored(path: Path, node: Any) -> Any:
            if path and not self._is_mirrored(node):
                return self._call(functools.partial(fetch, path, node))
            return {k: mirrored((*path, k), item) for k, item in node.items() if k is not None}

        return OmegaConf.create(mirrored((), self.written))

    @staticmethod
    def _is_mirrored(node: Any) -> bool:
        return isinstance(node, dict) and not declarations.declares_only(node)

    def _slot(self, value: Any) -> str:
        """The same text for the same value, since a resolver's cache goes by the text."""
        if id(value) not in self._slot_of:
            self._slot_of[id(value)] = self._call(lambda cell: value)
        return self._slot_of[id(value)]

    def _call(self, fetch: Callable[[Cell], Any]) -> str:
        self._slots.append(fetch)
        return f"${{{_RESOLVER}:{len(self._slots) - 1}}}"


def mentioned(node: Any) -> Iterator[str]:
    """The top-level keys that its references and pairings may name."""
    for key, item in children(node):
        if isinstance(item, str):
            yield from re.findall(r"^[\w-]+" if key == "along" else r"\$\{\s*\.*([\w-]+)", item)
        elif isinstance(item, dict | list | tuple):
            yield from mentioned(item)


def key_in(node: Any, part: Any) -> Any:
    """The key or position of a container that a part of a dotted key names, or else `ABSENT`."""
    if isinstance(node, dict):
        return part if part in node else next((k for k in node if str(k) == part), ABSENT)
    if isinstance(node, list | tuple) and re.fullmatch(r"-?\d+", str(part)):
        return int(part) % len(node) if -len(node) <= int(part) < len(node) else ABSENT
    return ABSENT


def _part(key: str, value: Any, part: Any) -> Any:
    if isinstance(value, Given):
        return tabulated(lambda cell: _part(key, cell.of(value), part))
    if (own := key_in(value, part)) is ABSENT:
        raise SweepError(f"there is no key {key!r}")
    return value[own]


def _as_text(value: Any, cell: Cell) -> str:
    """Text names a dict of settings by its label: runs/small.pt."""
    own = cell.of(value)
    if isinstance(own, dict) and isinstance(value, Given):
        dim = value if isinstance(value, Dim) else value._sources()[0]
        if isinstance(dim, Dim) and isinstance(dim._given, dict):
            return str(dim._labels().values[cell.position(dim)])
    return str(own)


def _described(coords: Any, written: Any) -> Any:
    """The coordinates, with text in place of whatever is swept."""
    if isinstance(coords, Given):
        return written if isinstance(written, str) else "swept"
    alike = type(written) is type(coords)
    items = {k: _described(x, written[k] if alike else None) for k, x in children(coords)}
    if isinstance(coords, dict):
        return items
    return type(coords)(items.values()) if type(coords) in (list, tuple) else coords


def _fetched(slot: int) -> Any:
    from omegaconf import OmegaConf

    tree, cell = _resolving.get()
    value = tree._slots[slot](cell)
    # As a config, so that a longer key can lead into it.
    nested = type(value) in (dict, list, tuple)
    return OmegaConf.create(value, flags={"allow_objects": True}) if nested else value


def register_resolver(name: str, function: Callable[..., Any], **options: Any) -> None:
    from omegaconf import OmegaConf

    if not OmegaConf.has_resolver(name):
        # Before OmegaConf 2.4, the first name is that of an older interface.
        register: Any = OmegaConf.register_resolver
        if "replace" not in inspect.signature(register).parameters:
            register = OmegaConf.register_new_resolver
        register(name, function, **options)
