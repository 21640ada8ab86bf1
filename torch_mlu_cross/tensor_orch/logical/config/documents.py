"""Reads YAML as OmegaConf does, under limits of our own.

OmegaConf's loader is not used: its limits change between releases, and it makes an object of each
value, which takes minutes for a long list.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import SweepError

MOST_BYTES, MOST_VALUES, MOST_DEPTH = 1 << 22, 5_000_000, 100
_TAG = "tag:yaml.org,2002:"
# YAML 1.1 wants a point and a signed exponent, and takes 1e-3 for text.
_FLOAT = re.compile(r"[-+]?(?:\d[\d_]*(?:\.[\d_]*)?|\.\d[\d_]*)[eE][-+]?\d+$")


def read(path: str | os.PathLike[str]) -> tuple[dict[Any, Any], set[str]]:
    """A file's sections, and the names of those that have an anchor, as `common: &common`."""
    with open(path, "rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise SweepError(f"the file is larger than the limit of {MOST_BYTES:,} bytes")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SweepError(f"the file is not UTF-8: {error}") from None
    sections = parse(text)
    if not sections:
        raise SweepError("the file is empty")
    if not isinstance(sections, dict):
        raise SweepError("the top level must be sections with names")
    return sections, set(re.findall(r"^([\w-]+) *: *&", text, re.MULTILINE))


def parse(text: str) -> Any:
    import yaml

    try:
        _require_shallow(text)
        value = yaml.load(text, _loader())
    except (yaml.YAMLError, ValueError, TypeError) as error:
        if (mark := getattr(error, "problem_mark", None)) is None:
            raise SweepError(str(error)) from None
        # The parser does not show a tab or a no-break space, and neither does an editor.
        lines = [*text.splitlines(), ""]
        numbers = {min(x.line, len(lines) - 1) for x in (mark, error.context_mark) if x}  # type: ignore[union-attr]
        places = " and ".join(f"line {at + 1}: {lines[at][:200]!r}" for at in sorted(numbers))
        cause = ", ".join(filter(None, (getattr(error, x) for x in ("context", "problem"))))
        raise SweepError(f"{cause}, in {places}") from None
    require_bounded(value)
    return value


def scalar(text: str) -> Any:
    """The number, boolean or None that YAML takes the text for, or else the very text."""
    import yaml

    loader = _loader()("")
    tag = loader.resolve(yaml.ScalarNode, text, (True, False))
    plain = tag.removeprefix(_TAG) in ("int", "float", "bool", "null")
    return loader.construct_object(yaml.ScalarNode(tag, text)) if plain else text


def copied(value: Any, depth: int = 0) -> Any:
    """A configuration that was given in Python, as plain containers."""
    if depth > MOST_DEPTH:
        raise _too_deep()
    if type(value).__module__.startswith("omegaconf."):
        from omegaconf import OmegaConf

        return OmegaConf.to_container(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: copied(item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copied(item, depth + 1) for item in value)
    return value


def require_bounded(value: Any) -> None:
    """Aliases and references share their targets, so a few lines can stand for any amount."""
    sizes: dict[int, int] = {}

    def size(item: Any, depth: int) -> int:
        if not isinstance(item, dict | list | tuple):
            return 1
        if depth > MOST_DEPTH:
            raise _too_deep()
        if id(item) not in sizes:
            inside = item.values() if isinstance(item, dict) else item
            sizes[id(item)] = 1 + sum(size(x, depth + 1) for x in inside)
        return sizes[id(item)]

    if size(value, 0) > MOST_VALUES:
        raise _too_many()


def _require_shallow(text: str) -> None:
    """Before anything is built, as the parser's recursion would overflow the stack."""
    import yaml

    count = 0
    open_at: list[tuple[str, int]] = []
    anchored: dict[str, int] = {}
    for event in yaml.parse(text, _loader()):
        if isinstance(event, yaml.CollectionStartEvent):
            open_at.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_at.pop()
            anchored[anchor] = count - start
        # A merge, `<<: *name`, copies what it names as the file is loaded.
        count += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_at) > MOST_DEPTH:
            raise _too_deep()
        if count > 2 * MOST_VALUES:
            raise _too_many()


def _too_deep() -> SweepError:
    return SweepError(f"values are nested more than {MOST_DEPTH} deep, or one holds itself")


def _too_many() -> SweepError:
    return SweepError(f"with aliases and references written out, it is over {MOST_VALUES:,} values")


@functools.cache
def _loader() -> Any:
    import yaml

    class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
        def flatten_mapping(self, node: Any) -> None:
            # Each alias of a mapping comes here again, when the merged keys are among its own.
            if not hasattr(node, "checked"):
                node.checked, seen = True, set()
                for key, _ in node.value:
                    if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                        if (key.tag, key.value) in seen:
                            problem = f"found duplicate key {key.value}"
                            raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
                        seen.add((key.tag, key.value))
            super().flatten_mapping(node)

    Loader.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))
    for tag in ("timestamp", "value"):
        Loader.add_constructor(_TAG + tag, Loader.construct_yaml_str)
    # As `yaml.dump` and `OmegaConf.save` write a path.
    Loader.add_multi_constructor(
        f"{_TAG}python/object/apply:pathlib.",
        lambda loader, _, node: Path(*loader.construct_sequence(node)),
    )
    return Loader
