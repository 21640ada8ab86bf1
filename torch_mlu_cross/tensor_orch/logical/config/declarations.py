"""How a dimension is written, as `{dim: [...]}` or `{random: ..., along: ...}`, and what it is named."""

import decimal
import math
import re
from collections.abc import Iterator
from typing import Any

from ...errors import SweepError
from ..dim import Dim
from ..labels import MAX_CELLS

Path = tuple[Any, ...]
LISTED, DRAWN = ("dim", "name", "along"), ("random", "name", "along", "seed")
_RANGE = re.compile(r"range\((.*)\)")


def may_declare(node: Any) -> bool:
    """Whether it is a dimension, or will be if its reference leads to a list."""
    if not isinstance(node, dict):
        return False
    coords = node.get("dim")
    if isinstance(coords, str) and coords.startswith("${"):
        return node.keys() <= set(LISTED)
    return is_drawn(node) or (are_coords(coords) and not may_declare(coords))


def declares_only(node: Any) -> bool:
    """Whether it has nothing else, as a section has that gives a parameter called dim."""
    return may_declare(node) and node.keys() <= {*LISTED, *DRAWN}


def is_drawn(node: dict[Any, Any]) -> bool:
    return "random" in node and "along" in node


def are_coords(value: Any) -> bool:
    # `dim: 3` is an ordinary argument, and a common one.
    return isinstance(value, list | tuple | range | dict) or is_range(value)


def is_range(value: Any) -> bool:
    return isinstance(value, str) and bool(_RANGE.fullmatch(value))


def spelt_range(text: str) -> range | list[float]:
    """Hydra's range(start, stop, step), which takes floats too."""
    try:
        bounds = list(map(decimal.Decimal, text[len("range(") : -1].split(",")))
        if all(x.as_tuple().exponent == 0 for x in bounds):
            return range(*map(int, bounds))
        start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
        count = min(math.ceil((stop - start) / step), MAX_CELLS + 1)  # type: ignore[operator]
        return [float(start + at * step) for at in range(count)]  # type: ignore[operator]
    except (ArithmeticError, ValueError, TypeError):
        raise SweepError(f"{text!r} is not of the form range(start, stop, step)") from None


def drawn(name: str, source: Any, along: Dim, seed: Any) -> Dim:
    """`source` is what stands under `random`."""
    options = dict(source) if isinstance(source, dict) else {"choices": source}
    for key in options.keys() - {"choices", "low", "high", "log"}:
        raise SweepError(f"random has choices, or low and high, and log, and no {key!r}")
    if is_range(options.get("choices")):
        options["choices"] = spelt_range(options["choices"])
    return Dim.random(name, **options, along=along, seed=seed)


def found_in(node: Any, path: Path) -> Iterator[tuple[Path, dict[Any, Any]]]:
    if path and may_declare(node):
        yield path, node
    for key, item in children(node):
        if isinstance(item, dict | list | tuple):
            yield from found_in(item, (*path, key))


def children(node: Any) -> Any:
    """Pairs of a key or a position, and an item."""
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def names(found: dict[Path, dict[Any, Any]], apart: set[int]) -> dict[Path, str]:
    """Each is named as its key. Where two would share a name by chance, they take more of their paths.

    Parameters of one name in two sections share a dimension, unless their ids are in `apart`.
    """
    named, groups = {}, {}  # type: ignore[var-annotated]
    for path, node in found.items():
        if isinstance(node.get("name"), str):
            named[path] = node["name"]
        else:
            # An alias is the same object, and so the same dimension.
            groups.setdefault(_ending(path, 1), {}).setdefault(id(node), []).append(path)
    for short, group in groups.items():
        firsts = [paths[0] for paths in group.values()]
        length = next(
            (n for n in range(1, 9) if len({_ending(x, n) for x in firsts}) == len(firsts)), 9
        )
        for identity, paths in group.items():
            shares = len(paths[0]) <= 2 and identity not in apart
            named |= dict.fromkeys(paths, short if shares else _ending(paths[0], length))
    return named


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _ending(path: Path, length: int) -> str:
    while length < len(path) and isinstance(path[-length], int):
        length += 1
    return dotted(path[-length:])
