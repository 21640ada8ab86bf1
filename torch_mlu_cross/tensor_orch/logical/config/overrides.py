"""Overrides such as `train.lr=1e-2,1e-3`, spelt as in Hydra, and their places in a configuration."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from ...errors import SweepError
from . import declarations, documents
from .declarations import Path, children
from .references import ABSENT, key_in

_CLOSING = {"[": "]", "{": "}", "(": ")"}
# YAML 1.1 reads 010 as 8 and 12:30 as 750.
_NOT_DECIMAL = re.compile(r"[-+]?(0[\d_]+|[\d_]+(:[\d.]+)+)")


@dataclasses.dataclass
class Override:
    """One `key=value`. `+key=value` adds a key, and `~key` deletes one.

    Attributes:
        node: the value, as a file would have it.
        places: the paths at which it was put into the sections.
        exact: whether its key was a whole path there, or was added as one.
        is_new: whether a dimension that it makes is another than the sections had there.
        taken: whether a call has received it.
    """

    text: str
    key: Path
    node: Any = None
    places: list[Path] = dataclasses.field(default_factory=list)
    exact: bool = False
    is_new: bool = False
    deletes: bool = False
    taken: bool = False


def applied(sections: dict[Any, Any], text: str, from_shell: bool) -> Override:
    """Edit the sections. What they share through an alias is copied first."""
    spelt, equals, value = (part.strip() for part in text.partition("="))
    key = tuple(filter(None, re.split(r"[.\[\]]", spelt.lstrip("+~"))))
    if not key or not (equals or spelt.startswith("~")):
        raise SweepError("it is not of the form key=value")
    path = _path_in(sections, key)
    if spelt.startswith("~"):
        if path is None:
            raise SweepError("there is no such key to delete")
        _put(sections, path, ABSENT)
        return Override(text, key, exact=True, deletes=True)
    if path and path[-1] == "dim" and declarations.declares_only(_node_at(sections, path[:-1])):
        listed = _parsed(value, commas=True, from_shell=from_shell)
        _put(sections, path, listed["dim"] if declarations.may_declare(listed) else listed)
        return Override(text, key[:-1], _node_at(sections, path[:-1]), [path[:-1]], exact=True)
    exact = path is not None or spelt.startswith("+")
    places = [path or key] if exact else _places_by_ending(sections, key)
    old: Any = _node_at(sections, places[0]) if places else None
    # In a program, commas in place of text have always been text.
    commas = from_shell or not isinstance(old, str) or "${" in old or old == "???"
    node = _parsed(value, commas, from_shell)
    if declared := declarations.declares_only(old):
        node = _in_place_of(old, node, from_shell)
        _narrow_followers(sections, places[0], old, node)
    for place in places:
        _put(sections, place, node)
    return Override(text, key, node, places, exact, is_new=not declared)


def chosen(old: Any, given: Any) -> Any:
    """New coordinates for a dimension. Where it has named values, their labels choose among them."""
    labels = isinstance(given, list) and all(isinstance(x, str | int | float) for x in given)
    if isinstance(old, dict) and labels:
        if all(label in old for label in given):
            return {label: old[label] for label in given}
        if all(isinstance(value, dict) for value in old.values()):
            raise SweepError(f"its labels are {list(old)}, not {given}")
    return given


def _in_place_of(old: dict[Any, Any], node: Any, from_shell: bool) -> Any:
    """It keeps the name and the pairing. From a shell one value keeps the dimension, for reductions."""
    kept = {key: old[key] for key in ("name", "along") if key in old}
    if declarations.may_declare(node):
        listed = node.keys() == {"dim"}
        return kept | {"dim": chosen(old.get("dim"), node["dim"])} if listed else node
    if not from_shell or "along" in old:
        return node
    return kept | {"dim": chosen(old.get("dim"), [node])}


def _narrow_followers(sections: dict[Any, Any], path: Path, old: Any, new: Any) -> None:
    """Where fewer of a dimension's labels are asked for, those paired with it keep their partners."""
    before, after = old.get("dim"), new.get("dim") if isinstance(new, dict) else None
    if not (isinstance(before, list | dict) and isinstance(after, list | dict)):
        return
    before = list(before)
    if len(after) >= len(before) or not all(label in before for label in after):
        return
    kept = [before.index(label) for label in after]
    leaders = {old.get("name", path[-1]), declarations.dotted(path)}
    for place, node in list(declarations.found_in(sections, ())):
        coords = node.get("dim")
        if str(node.get("along")) in leaders and isinstance(coords, list | dict):
            items = list(coords.items() if isinstance(coords, dict) else coords)
            if len(items) == len(before):
                _put(sections, (*place, "dim"), type(coords)(items[at] for at in kept))
                leaders |= {node.get("name", place[-1]), declarations.dotted(place)}


def _places_by_ending(sections: dict[Any, Any], key: Path) -> list[Path]:
    """For a key without its section: in each section that has it, or else wherever it is once."""
    paths = list(_paths(sections, ()))
    found = [path for path in paths if tuple(map(str, path[-len(key) :])) == key]
    if direct := [path for path in found if len(path) == len(key) + 1]:
        return direct
    declared = declarations.found_in(sections, ())
    found = found or [path for path, node in declared if node.get("name") == ".".join(key)]
    if len(found) > 1:
        raise SweepError(f"it may be any of {list(map(declarations.dotted, found))}")
    return found


def _paths(node: dict[Any, Any], path: Path) -> Iterator[Path]:
    for key, item in node.items():
        yield (*path, key)
        if isinstance(item, dict) and not declarations.declares_only(item):
            yield from _paths(item, (*path, key))


def _path_in(node: Any, key: Path) -> Path | None:
    path: Path = ()
    for part in key:
        if (own := key_in(node, part)) is ABSENT:
            return None
        path, node = (*path, own), node[own]
    return path


def _node_at(node: Any, path: Path) -> Any:
    for part in path:
        node = None if (own := key_in(node, part)) is ABSENT else node[own]
    return node


def _put(sections: dict[Any, Any], path: Path, value: Any) -> None:
    def edited(node: Any, rest: Path) -> Any:
        if not rest:
            return value
        own, items = key_in(node, rest[0]), dict(children(node))
        if own is ABSENT and not isinstance(node, dict | None):
            raise SweepError(f"{node!r} cannot have a key {rest[0]!r}")
        own = rest[0] if own is ABSENT else own
        items[own] = edited(items.get(own), rest[1:])
        items = {key: item for key, item in items.items() if item is not ABSENT}
        return type(node)(items.values()) if isinstance(node, list | tuple) else items

    whole = edited(sections, path)
    sections.clear()
    sections.update(whole)


def _parsed(text: str, commas: bool, from_shell: bool) -> Any:
    if commas and declarations.is_range(text):
        return {"dim": text}
    call = (
        re.fullmatch(r"(choice|interval|glob|sort|shuffle|tag)\((.*)\)", text) if commas else None
    )
    if call and call[1] != "choice":
        raise SweepError(f"of Hydra's functions there are range and choice, and no {call[1]}")
    pieces = _split(call[2] if call else text) if commas else [text]
    if len(pieces) > 1 and "" in pieces:
        raise SweepError("a value between commas is empty; write no space after a comma")
    values = [_piece(piece, from_shell) for piece in pieces]
    return {"dim": values} if call or len(values) > 1 else values[0]


def _piece(text: str, from_shell: bool) -> Any:
    if text.startswith(("[", "{", "'", '"')):
        return documents.parse(text)
    if from_shell and (not text or _NOT_DECIMAL.fullmatch(text)):
        return text
    return documents.scalar(text.replace("\\,", ","))


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes, and not written \\,."""
    quoted = r"""(?:^|(?<=[\s,\[{(:]))(?:'[^']*'|"(?:[^"\\]|\\.)*")"""
    cuts, waiting = [-1], []
    for token in re.finditer(rf"\\,|{quoted}|[,\[\]{{}}()]", text):
        if token[0] in _CLOSING:
            waiting.append(_CLOSING[token[0]])
        elif waiting[-1:] == [token[0]]:
            waiting.pop()
        elif token[0] == "," and not waiting:
            cuts.append(token.start())
    return [text[a + 1 : b].strip() for a, b in zip(cuts, [*cuts[1:], len(text)], strict=True)]
