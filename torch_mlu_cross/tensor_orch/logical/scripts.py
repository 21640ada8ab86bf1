"""The two programs that trace a sweep."""

from typing import Any

from ..physical.node import Node
from ..physical.scripting import Script, call
from .dim import Dim


def logical(ordered: list[Any]) -> str:
    """For dims and tensor nodes, each after what it needs."""
    script, names = Script(), {}  # type: ignore[var-annotated]
    for item in ordered:
        if isinstance(item, Dim):
            hint, text = item.name, f"orch.Dim({item.name!a}, {script.value(item._given)})"
        elif item.function is None:
            source = item.inputs[0]
            wanted = {
                name: [axis.values[at] for at in positions]
                if positions.ndim
                else axis.values[positions]
                for name, axis in source._axes.items()
                for positions in [item.alignment[0][name]]
                if item._axes.get(name) is not axis
            }
            labels = [script.value(label) for label in wanted.values()]
            hint, text = "selected", call(f"{names[id(source)]}.sel", labels, list(wanted))
        else:
            arguments = [
                names.get(id(value)) or script.value(value) for value in item.inputs.values()
            ]
            function = script.value(item.function)
            hint, text = item.function._name, call(function, arguments, item._call().keywords)
        names[id(item)] = script.assign(hint, text)
    return script.finish(f"{names[id(ordered[-1])]}.run()")


def physical(coords: dict[str, list[Any]], roots: list[Node]) -> str:
    script = Script()
    cells = ", ".join(script.calls(roots))
    return script.finish(f"orch.Result({script.value(coords)}, [{cells}])")
