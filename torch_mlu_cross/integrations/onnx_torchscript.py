"""The op for `torch.onnx.export(dynamo=False)`."""

from typing import Any

import torch
from torch.onnx import register_custom_op_symbolic, symbolic_helper

from . import onnx_nodes

_OLDEST_OPSET = 9


def register() -> None:
    register_custom_op_symbolic("mlu::cross", _cross, _OLDEST_OPSET)


@symbolic_helper.parse_args("v", "v", "i")
def _cross(graph: Any, a: Any, b: Any, dim: int | None) -> Any:
    axis = onnx_nodes.axis_of(dim, a.type().varyingSizes())

    def pick(x: Any, order: list[int]) -> Any:
        indices = graph.op("Constant", value_t=torch.tensor(order, device="cpu"))
        return graph.op("Gather", x, indices, axis_i=axis)

    return onnx_nodes.product(a, b, pick, graph.op)
