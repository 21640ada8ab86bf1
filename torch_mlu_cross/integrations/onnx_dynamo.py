"""The op for `torch.onnx.export(dynamo=True)`, which takes its translations from `onnxscript`."""

from typing import Any

from onnxscript import opset18
from onnxscript.function_libs.torch_lib.registration import torch_op
from onnxscript.function_libs.torch_lib.tensor_typing import TTensor

from . import onnx_nodes


def register() -> None:
    torch_op("mlu::cross", trace_only=True)(_cross)


# `onnxscript` reads the annotations from the source, to tell inputs from attributes.
def _cross(a: TTensor, b: TTensor, dim: int | None = None) -> TTensor:
    axis = onnx_nodes.axis_of(dim, a.shape)

    def pick(x: Any, order: list[int]) -> Any:
        return opset18.Gather(x, opset18.Constant(value_ints=order), axis=axis)

    return onnx_nodes.product(a, b, pick, lambda name, x, y: getattr(opset18, name)(x, y))
