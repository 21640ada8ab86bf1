"""The two programs that trace a sweep."""

from typing import Any

from ..physical.scripting import Script, call
from .dim import Dim, Tabulated


def logical(ordered: list[Any]) -> str:
    """For dims and tensor nodes, each after what it needs."""
    script, names = Script(), {}  # type: ignore[var-annotated]
    for item in ordered:
        names[id(item)] = _spelt(item, script, names)
    return script.finish(f"{names[id(ordered[-1])]}.run()")


def physical(node: Any, roots: list[Any]) -> str:
    """`roots` has what each cell of the node that exists stands for."""
    script = Script()
    cells = dict(zip(node._positions().tolist(), script.calls(roots), strict=True))
    coords = {name: x if x.columns else list(x.values) for name, x in node._axes.items()}
    size = len(cells) if node._exists is None else node._exists.size
    listed = ", ".join(cells.get(at, "None") for at in range(size))
    where = "" if node._exists is None else f".where({script.value(node._exists.tolist())})"
    return script.finish(f"orch.Result({script.value(coords)}, [{listed}]){where}")


def _spelt(item: Any, script: Script, names: dict[int, str]) -> str:
    """An expression for it, which is a name unless it is only an argument of the next."""
    if isinstance(item, Dim):
        along = f", along={names[id(item._along)]}" if item._along else ""
        text = f"orch.Dim({item.name!a}, {script.value(item._given)}{along})"
        return script.assign(item.name, text)
    if isinstance(item, Tabulated):
        dims = ", ".join(names[id(dim)] for dim in item._dims)
        text = f"{script.value(Tabulated)}([{dims}], {script.value(item._values)})"
        return script.assign("resolved", text)
    arguments = [names.get(id(value)) or script.value(value) for value in item.inputs.values()]
    if item.function:
        text = call(script.value(item.function), arguments, item._call().keywords)
        return script.assign(item.function._name, text)
    if item._recipe:
        return script.assembled(item._recipe, arguments, lazily=True)
    if item._condition is not None:
        given = item._condition if isinstance(item._condition, str) else item._condition.tolist()
        return script.assign("filtered", f"{arguments[0]}.where({script.value(given)})")
    wanted = {
        name: [axis.values[at] for at in positions] if positions.ndim else axis.values[positions]
        for name, axis in item.inputs[0]._axes.items()
        for positions in [item.alignment[0][name]]
        if item._axes.get(name) is not axis
    }
    labels = [script.value(label) for label in wanted.values()]
    return script.assign("selected", call(f"{arguments[0]}.sel", labels, list(wanted)))
