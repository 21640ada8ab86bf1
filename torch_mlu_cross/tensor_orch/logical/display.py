"""A node or a result as rows: for a notebook, a terminal or a CSV file. It needs no pandas."""

import csv
import html as markup
from collections.abc import Sequence
from typing import Any, TextIO

import numpy as np

from ..errors import CellError
from ..physical import stacking
from . import axes
from .labels import Labels
from .tables import leaves, score, to_numpy

_MOST_ROWS, _WIDEST = 60, 48
# A spreadsheet runs text that starts so as a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def table(grid: Any, positions: np.ndarray, brief: bool = True) -> dict[str, list[Any]]:
    """The columns of the cells at these flat positions: their settings, and a result's values.

    `brief` leaves out the fields that are the same all along a dimension.
    """
    places = np.unravel_index(positions, grid.shape) if grid.dims else ()
    columns = {
        name: [column.values[at] for at in own.tolist()]
        for axis, own in zip(grid._axes.values(), places, strict=True)
        for name, column in _settings(axis, brief).items()
    }
    settings = set(columns)
    errors: list[str | None] = [None] * len(positions)
    for row, cell in enumerate(grid._cells.ravel()[positions] if hasattr(grid, "_cells") else ()):
        for name, value in leaves(cell):
            if isinstance(value, CellError):
                errors[row] = "".join(value.traceback.strip().splitlines()[-1:])
                continue
            name = f"value.{name}" if name in settings else name
            if name not in columns:
                columns[name] = [None] * len(positions)
            columns[name][row] = value
    for name in columns.keys() - settings:
        columns[name] = [
            np.nan if e and x is None else x for e, x in zip(errors, columns[name], strict=True)
        ]
    return columns | (
        {"cell error" if "error" in columns else "error": errors} if any(errors) else {}
    )


def html(title: str, grid: Any) -> str:
    header, rows = _shown(grid, grid._positions(), _MOST_ROWS)

    def line(tag: str, texts: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{markup.escape(x)}</{tag}>' for x in texts)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return (
        f"<p>{markup.escape(title.strip('<>'))}</p>"
        f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    )


def text(grid: Any, positions: np.ndarray, most: int = _MOST_ROWS) -> str:
    header, rows = _shown(grid, positions, most)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def ranking(name: str, column: list[Any], maximize: bool) -> tuple[np.ndarray, bool]:
    """The rows from best to worst and then those that are NaN, and whether any is not."""
    scores = np.array([score(value, f"the column {name!r}") for value in column], float)
    return np.argsort(-scores if maximize else scores, kind="stable"), not np.isnan(scores).all()


def side_by_side(results: dict[str, Any]) -> dict[str, Any]:
    """Results that have the same cells, as one with a field for each. Others stay apart."""
    first, *others = results.values()
    if not others or any(
        _labels(x) != _labels(first) or not np.array_equal(x._positions(), first._positions())
        for x in others
    ):
        return results
    rows = zip(*(x._cells.ravel().tolist() for x in results.values()), strict=True)
    cells = stacking.objects([dict(zip(results, row, strict=True)) for row in rows])
    joined = first._with(first._axes, cells)
    joined._exists = first._exists
    return {"": joined}


def write_csv(columns: dict[str, list[Any]], file: TextIO) -> None:
    """Numbers have all their digits. Text is quoted, and follows a ' if it would be a formula."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in (columns, *zip(*columns.values(), strict=True)):
        writer.writerow(map(_saved, row))


def _labels(grid: Any) -> list[tuple[str, list[Any]]]:
    """Those of each dimension, and of the paired dimensions and fields along it."""
    columns = (x for axis in grid._axes.values() for x in (axis, *axis.columns.values()))
    return [(column.name, list(column.values)) for column in columns]


def _settings(axis: Labels, brief: bool) -> dict[str, Labels]:
    """An axis and its columns. Fields that tell its values apart take the place of their numbers."""
    shown = {axis.name: axis, **axis.columns}
    for name in axis.objects:
        fields = [x for key, x in axis.columns.items() if key.startswith(f"{name}.")]
        distinct = len(set(zip(*(x.values for x in fields), strict=True))) == len(axis)
        if not fields or not (distinct or name in axis.paired):
            continue
        if whole := axes.whole_value(axis, name):
            shown[name] = shown.pop(whole.name)
        else:
            del shown[name]
    constant = [
        name
        for name, column in shown.items()
        if name != axis.name and name not in axis.paired and len(set(column.values)) == 1
    ]
    if brief and len(constant) < len(shown):
        return {name: column for name, column in shown.items() if name not in constant}
    return shown


def _shown(grid: Any, positions: np.ndarray, most: int) -> tuple[list[str], list[list[str]]]:
    long = len(positions) > most
    head = (most + 1) // 2
    ends = np.delete(positions, slice(head, len(positions) - most + head)) if long else positions
    columns = table(grid, ends)
    rows = [list(map(_short, row)) for row in zip(*columns.values(), strict=True)]
    if long:
        rows.insert(head, ["..."] * len(columns))
    return list(map(_printable, columns)), rows


def _short(value: Any) -> str:
    if getattr(value, "shape", ()) and np.prod(value.shape) > 6:
        return f"{type(value).__name__} of shape {tuple(value.shape)}"
    value = _plain(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    if type(value) in (list, tuple):
        ends = "[]" if type(value) is list else "()"
        shown = ends[0] + ", ".join(map(_short, value[:_WIDEST])) + ends[1]
    else:
        shown = "" if value is None else _printable(str(value))
    widest = _WIDEST * (4 if isinstance(value, str) else 1)
    return shown if len(shown) <= widest else f"{shown[: widest - 3]}..."


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def _saved(value: Any) -> Any:
    value = _plain(value)
    if value is None or isinstance(value, int | float):
        return value
    return f"'{value}" if str(value).startswith(_FORMULA) else str(value)


def _plain(value: Any) -> Any:
    value = to_numpy(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
