"""A smoother and its graph in a file. docs/online-method.md describes the format."""

import io
import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import FileFormatError, GraphError, listed
from ..formats import files
from ..graph import Graph, contents_of
from ..manifolds.custom import CustomSpace, as_space
from ..model.table import Table
from ..model.variables import Ids
from ..problem.contents import Contents
from .core import Core
from .engine import factor_at, variable_at
from .mirror import Key, Start
from .recipes import Reader, Writer, name_of
from .records import numbers_at
from .rows import Sort, add_rows, rows_of

FORMAT, _WHAT = 1, "torch-mlu-cross smoother"
_DAMAGED = (
    LookupError, TypeError, ValueError, AttributeError, EOFError, RecursionError, NotImplementedError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip

Arrays = dict[str, np.ndarray]


def save(path: files.PathLike, core: Core) -> None:
    contents, writer, arrays = core.mirror.contents, Writer(), Arrays()
    tables = [_table(core, table, k, arrays) for k, table in enumerate(contents.tables.values())]
    header = {
        "what": _WHAT,
        "format": FORMAT,
        "lag": core.ages.lag,
        "clock": core.ages.clock,
        "tolerance": core.engine.record.tolerance,
        "dtype": writer.recipe(contents.precision.format().dtype),
        "dtype is chosen": contents.precision.is_chosen,
        "notes": core.graph.notes,
        "issued": {name: ids.issued for name, ids in contents.ids.items()},
        "spaces": [writer.recipe(space) for space in contents.tables],
        "labels": tables,
        "sorts": [writer.recipe(tuple(sort)) for sort in _entries(core, arrays)],
        "custom": list(writer.custom),
    }
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with files.replacing(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def load(path: files.PathLike, custom: Mapping[str, Any] | Iterable[Any]) -> Core:
    name = os.fspath(path)
    if not isinstance(custom, Mapping):
        given = list(custom) if isinstance(custom, Iterable) else [custom]
        custom = {name_of(one): one for one in given}
        if len(custom) < len({id(one) for one in given}):
            raise GraphError("some of custom have the same name; give a dictionary of them by name")
    try:
        with np.load(io.BytesIO(Path(path).read_bytes()), allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays["header"].tobytes())
        if header["what"] != _WHAT:
            raise ValueError
        version, wanted = int(header["format"]), list(header["custom"])
    except _DAMAGED:
        raise FileFormatError(f"{name}: this is no saved smoother, or is damaged") from None
    if version > FORMAT:
        raise FileFormatError(f"{name}: it has format {version}, which needs a later release")
    if missing := [repr(one) for one in wanted if one not in custom]:
        raise GraphError(f"{name} uses {listed(missing)}, which you have to give as custom=...")
    try:
        return _restored(header, arrays, Reader(custom))
    except _DAMAGED as error:
        cause = "custom is not what it was saved with, or it is" if wanted else "it is"
        raise FileFormatError(f"{name}: {cause} damaged: {error}") from error


def _table(core: Core, table: Table, number: int, arrays: Arrays) -> list[tuple[str, int]]:
    """Put in its arrays, which have a row for each variable, and return the names and ids."""
    space, keys = table.space, [(table, serial) for serial in table.roster.serials.tolist()]
    form = core.mirror.contents.precision.format()._replace(dtype=torch.float64)
    starts = np.full((len(keys), 2 * space.size + space.tangent_size + 1), np.nan)
    for row, key in zip(starts, keys, strict=True):
        if start := _start_of(core, key):
            row[:] = np.hstack(start)
    ages = core.ages.stamps, core.ages.given, core.ages.kept
    arrays[f"guesses {number}"] = table.guess(form)[:, 0].T.numpy(force=True)
    arrays[f"fixed {number}"], arrays[f"starts {number}"] = table.fixed_entries().T, starts
    arrays[f"ages {number}"] = np.array([[x.get(key, np.nan) for x in ages] for key in keys], float)
    return [table.labels.of(serial) for _, serial in keys]


def _start_of(core: Core, key: Key) -> Start | None:
    address, size = core.mirror.address_of(key), key[0].space.size
    if not address or not (variable := variable_at(address)).placed:
        return core.mirror.starts.get(key)
    estimate, point = (numbers_at(at, size) for at in (variable.estimate, variable.point))
    return Start(estimate, point, numbers_at(variable.delta, variable.width), bool(variable.held))


def _entries(core: Core, arrays: Arrays) -> list[Sort]:
    """Put in, for each sort, its factors' numbers, and their slots and flags."""
    contents, sorts, entries = core.mirror.contents, dict[Sort, tuple[int, list[Any]]](), []
    for number, entry in contents.store.entries.items():
        if not entry.kept.any():
            continue
        (sort, rows), added = rows_of(entry), core.mirror.added.get(number)
        if added and added.kind and added.entry.measurement is entry.measurement:
            # The user may have written to the tensors since, as to a buffer that is used again.
            for row, address in zip(rows, added.addresses, strict=True):
                row[:] = numbers_at(factor_at(address).data, len(row)) if address else row
        slots = [
            np.broadcast_to(table.roster.slots_of(serials), len(rows))
            for table, serials in entry.measurement.arguments
        ]
        # A factor that was removed keeps its position, with the variables of one that is there.
        places = np.where(entry.kept, np.arange(len(rows)), entry.kept.argmax())
        links = np.stack([*(own[places] for own in slots), entry.trusted, entry.kept], 1)
        index, parts = sorts.setdefault(sort, (len(sorts), []))
        parts.append((rows[places], links))
        entries.append((index, len(rows) if entry.measurement.shape else -1))
    for index, parts in sorts.values():
        arrays[f"rows {index}"], arrays[f"links {index}"] = map(
            np.concatenate, zip(*parts, strict=True)
        )
    arrays["entries"] = np.array(entries, np.int64)
    return list(sorts)


def _restored(header: dict[str, Any], arrays: Arrays, reader: Reader) -> Core:
    dtype = reader.made(header["dtype"])
    graph = Graph(dtype=dtype if header["dtype is chosen"] else None)
    core, contents = Core(graph, header["lag"], float(header["tolerance"])), contents_of(graph)
    graph.notes, core.ages.clock = list(header["notes"]), dict(header["clock"])
    for number, (space, labels) in enumerate(zip(header["spaces"], header["labels"], strict=True)):
        _restore_table(core, reader.made(space), labels, number, arrays)
    for name, issued in header["issued"].items():
        contents.ids.setdefault(name, Ids(name)).issued = int(issued)
    _restore_entries(contents, [Sort(*reader.made(one)) for one in header["sorts"]], arrays)
    contents.precision.assume(dtype)
    return core


def _restore_table(core: Core, space: Any, labels: list[Any], number: int, arrays: Arrays) -> None:
    contents, end = core.mirror.contents, 0
    guesses, fixed, starts, ages = (
        arrays[f"{name} {number}"] for name in ("guesses", "fixed", "starts", "ages")
    )
    as_space(space.manifold if isinstance(space, CustomSpace) else space)
    size, table = space.size, contents.tables.setdefault(space, Table(space))
    if (guesses.shape[1], starts.shape[1]) != (size, 2 * size + space.tangent_size + 1):
        raise GraphError(f"its {space} have other sizes")
    for name, own in itertools.groupby(labels, lambda label: label[0]):
        ids = [label[1] for label in own]
        values = torch.from_numpy(guesses[end : (end := end + len(ids))].T)
        contents.add_variables(space, space.unpack(values), ids, name)
    table.fix(np.flatnonzero(fixed.all(1)), None)
    for entry in range(size):
        table.fix(np.flatnonzero(fixed[:, entry] & ~fixed.all(1)), [entry])
    for serial, (_, row, (stamp, given, kept)) in enumerate(zip(labels, starts, ages, strict=True)):
        key = table, serial
        if np.isfinite(row).all():
            core.mirror.starts[key] = Start(
                row[:size], row[size : 2 * size], row[2 * size : -1], bool(row[-1])
            )
        for target, value in (core.ages.stamps, stamp), (core.ages.given, given):
            if not np.isnan(value):
                target[key] = float(value)
        if kept == 1:
            core.ages.kept[key] = True


def _restore_entries(contents: Contents, sorts: list[Sort], arrays: Arrays) -> None:
    ends = [0] * len(sorts)
    for index, count in arrays["entries"].tolist():
        sort, first = sorts[index], ends[index]
        ends[index] += abs(count)
        own = first if count < 0 else slice(first, ends[index])
        rows, links = arrays[f"rows {index}"][own], arrays[f"links {index}"][own]
        *serials, trusted, kept = links.T
        for space, slots in zip(sort.spaces, serials, strict=True):
            if not 0 <= slots.min() <= slots.max() < contents.tables[space].labels.count:
                raise GraphError("a factor has a variable that is not there")
        if not first:
            _require_fit(sort, rows.reshape(-1, rows.shape[-1])[0])
        handle = add_rows(contents, sort, serials, rows, trusted != 0)
        if not kept.all():
            contents.store.remove(contents.store.number_of(handle), np.flatnonzero(kept == 0))


def _require_fit(sort: Sort, row: np.ndarray) -> None:
    """The model takes such data, and gives residuals of the size that they had."""
    data = [
        torch.from_numpy(x.copy()).to(own)
        for x, (_, own) in zip(sort.split(row), sort.layout, strict=True)
    ]
    tensors = [x[..., None, None] for x in (*(s.identity().cpu() for s in sort.spaces), *data[:-1])]
    for dtype in (torch.float64, torch.float32):
        try:
            with torch.no_grad():
                size = len(
                    sort.model.residual(
                        *(x.to(dtype) if x.is_floating_point() else x for x in tensors)
                    )
                )
            break
        except RuntimeError as error:  # A float32 network takes only the second.
            if dtype == torch.float32:
                raise GraphError(f"{sort.model.name} fails: {error}") from error
    if size != sort.size:
        raise GraphError(f"{sort.model.name} gives {size} numbers, and gave {sort.size}")
