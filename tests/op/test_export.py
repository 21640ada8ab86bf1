"""TorchScript and both ONNX exporters."""

import io

import pytest
import torch

import torch_mlu_cross

from .samples import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript here")


class Products(torch.nn.Module):
    def forward(self, rows, planes):
        return (
            torch.ops.mlu.cross(rows, rows.flip(0), -1),
            torch_mlu_cross.cross(input=rows[:1], other=rows, axis=1),
            torch_mlu_cross.cross(planes, planes.flip(1)),
        )


def expected_products(rows, planes):
    return (
        torch.cross(rows, rows.flip(0), -1),
        torch.cross(rows[:1], rows, 1),
        torch.cross(planes, planes.flip(1), 0),
    )


@needs_script
def test_a_scripted_module_is_saved_loaded_and_differentiated():
    stored = io.BytesIO()
    torch.jit.save(torch.jit.script(Products()), stored)
    stored.seek(0)
    inputs = torch.randn(5000, 3, requires_grad=True), torch.randn(3, 4)
    actual, expected = torch.jit.load(stored)(*inputs), expected_products(*inputs)
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)
    assert_same_bits(*(torch.autograd.grad(y[0].sum(), inputs[0])[0] for y in (actual, expected)))


@needs_script
def test_the_scripted_function_takes_out_and_refuses_what_the_plain_one_does():
    cross = torch.jit.script(torch_mlu_cross.cross)
    a, b, out = torch.randn(4, 3), torch.randn(4, 3), torch.empty(0)
    cross(a, b, 1, out=out)
    assert_same_bits(out, torch.cross(a, b, 1))
    for keywords, message in [
        ({"b": b, "out": out.double()}, "must have the dtype"),
        ({"b": b.clone().requires_grad_(), "out": out}, "automatic differentiation"),
        ({"b": b, "other": b}, "alias"),
        ({}, "two tensors"),
    ]:
        with pytest.raises(torch.jit.Error, match=message):
            cross(a, **keywords)


@pytest.mark.parametrize(
    "exporter", ["dynamo", "trace", pytest.param("script", marks=needs_script)]
)
def test_onnx_runtime_runs_the_export_at_another_size(exporter, tmp_path):
    onnx, runtime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
    path, module = str(tmp_path / "products.onnx"), Products().eval()
    if exporter == "dynamo":
        sizes = {"dynamic_shapes": [{0: torch.export.Dim("n")}, {1: torch.export.Dim("m")}]}
    else:
        sizes = {"dynamic_axes": {"rows": {0: "n"}, "planes": {1: "m"}}}
    torch.onnx.export(
        torch.jit.script(module) if exporter == "script" else module,
        (torch.randn(5, 3), torch.randn(3, 4, dtype=torch.float64)),
        path,
        input_names=["rows", "planes"],
        dynamo=exporter == "dynamo",
        **sizes,
    )
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    rows, planes = torch.randn(9, 3), torch.randn(3, 7, dtype=torch.float64)
    found = runtime.InferenceSession(path).run(
        None, {"rows": rows.numpy(), "planes": planes.numpy()}
    )
    for actual, expected in zip(found, expected_products(rows, planes), strict=True):
        torch.testing.assert_close(torch.from_numpy(actual), expected)


def test_onnx_asks_for_dim_if_a_dynamic_size_could_be_three():
    pytest.importorskip("onnx")
    with pytest.raises(RuntimeError, match="pass dim"):
        torch.onnx.export(
            Products(),
            (torch.randn(5, 3), torch.randn(4, 3)),
            io.BytesIO(),
            input_names=["rows", "planes"],
            dynamic_axes={"planes": {0: "n"}},
            dynamo=False,
        )
