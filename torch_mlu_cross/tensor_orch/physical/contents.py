"""What counts in some libraries' objects, whose pickles have too much or too little for a key.

A table or a sparse matrix pickles how it was built and used, and a compiled function leaves out
how it is compiled. pandas, SciPy and Numba are not imported here.
"""

import sys
from typing import Any

import numpy as np
from torch.library import CustomOpDef

_SPARSE_NOTES = ("_has_sorted_indices", "_has_canonical_format", "has_canonical_format")
_OP_PARTS = ("_namespace", "_name", "_schema", "_fn", "_fns", "_dtype", "_disabled_kernel")
_PLAIN = (type(None), bool, int, float, complex, str, bytes, type, np.dtype)


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def canonical(value: Any) -> tuple[Any, ...] | None:
    """Parts that are equal for equal tables, indexes, sparse matrices or ops. None for anything else."""
    if is_sparse(value):
        return tuple(sorted(x for x in vars(value).items() if x[0] not in _SPARSE_NOTES))
    if isinstance(value, CustomOpDef):
        # Its name, its schema and the user's functions, without its handle on the dispatcher.
        return tuple(x for x in vars(value).items() if x[0].endswith(_OP_PARTS))
    if (pandas := sys.modules.get("pandas")) is None:
        return None
    if is_table(value):
        own = {k: v for k, v in vars(value).items() if k[0] != "_" or k in value._metadata}
        if value.ndim == 1:
            labels, columns = value.name, [_column(value)]
        else:
            labels, columns = value.columns, [_column(column) for _, column in value.items()]
        return labels, value.index, columns, own, value.attrs, repr(value.flags)
    if isinstance(value, pandas.MultiIndex):
        return tuple(value.names), tuple(value.levels), tuple(value.codes)
    if isinstance(value, pandas.RangeIndex):
        return value.name, range(value.start, value.stop, value.step)
    if isinstance(value, pandas.Index):
        return value.name, _column(value), repr(getattr(value, "freq", None))
    return None


def options(wrapper: Any) -> dict[str, Any]:
    """What a library's wrapper of a function was told, other than the function."""
    if type(wrapper).__module__.partition(".")[0] == "numba":
        return _numba_options(wrapper)
    attributes = getattr(wrapper, "__dict__", {})
    return {name: x for name, x in attributes.items() if name[0] != "_" and _is_plain(x)}


def _column(column: Any) -> tuple[Any, ...]:
    array = column.array
    if isinstance(column.dtype, np.dtype):
        return (np.asarray(column),)
    if hasattr(array, "categories"):
        return array.categories, array.ordered, array.codes
    if hasattr(array, "asi8"):
        return repr(column.dtype), array.asi8
    return repr(column.dtype), np.asarray(array, dtype=object)


def _numba_options(compiled: Any) -> dict[str, Any]:
    # A function that may still compile gains signatures as it is used, and those do not count.
    inner = getattr(getattr(compiled, "gufunc_builder", None), "nb_func", None)
    inner = inner or getattr(compiled, "_dispatcher", compiled)
    fixed = getattr(compiled, "_frozen", False) or not getattr(compiled, "_can_compile", True)
    flags = {**getattr(inner, "targetoptions", {})}
    flags.pop("nopython", None)
    found = {
        "signatures": list(getattr(inner, "overloads", ())) if fixed else None,
        "results": getattr(compiled, "nopython_signatures", None) if fixed else None,
        "callback": getattr(compiled, "_sig", None),
        "layout": getattr(compiled, "signature", None),
        "identity": getattr(compiled, "identity", None),
        "locals": getattr(inner, "locals", None),
        **{name: sorted(x) if isinstance(x, set) else x for name, x in flags.items()},
    }
    return {name: repr(x) for name, x in found.items() if x not in (None, {}) and x is not False}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return isinstance(value, _PLAIN)
