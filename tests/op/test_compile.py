"""Fake tensors, autocast, `torch.compile`, `torch.export` and `opcheck`."""

import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_mlu_cross
from torch_mlu_cross.backends import choosing
from torch_mlu_cross.integrations import dynamo

from ..support import run_code
from .samples import assert_same_bits

cross = torch.ops.mlu.cross


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("needs", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("a", "b", "dim"), [((4, 3), (4, 3), None), ((1, 3, 5), (2, 3, 1), -2), ((0, 3), (1, 3), 1)]
)
def test_opcheck(a, b, dim, needs):
    inputs = (torch.randn(a, requires_grad=needs[0]), torch.randn(b, requires_grad=needs[1]), dim)
    assert set(torch.library.opcheck(cross.default, inputs).values()) == {"SUCCESS"}


def test_inductor_fuses_with_dynamic_shapes_compiles_once_and_keeps_the_bits(launches):
    compiled = torch.compile(lambda a, b: cross(2 * a, b, -1) - 1, fullgraph=True, dynamic=True)
    for rows in (7, 5000, 11):
        a, b = torch.randn(rows, 3, requires_grad=True), torch.randn(rows, 3, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=rows != 7):
            actual = compiled(a, b)
        expected = torch.cross(2 * a, b, -1) - 1
        assert_same_bits(actual, expected)
        grads = (torch.autograd.grad(y, (a, b), b.detach()) for y in (actual, expected))
        for pair in zip(*grads, strict=True):
            assert_same_bits(*pair)
    # The gradient for `b` has no neighbour to be fused with.
    assert launches == [(5000, 3)] * (1 if dynamo.SUPPORTED else 3)


def test_inductor_on_channels_last():
    a, b = (torch.randn(2, 3, 40, 50).to(memory_format=torch.channels_last) for _ in range(2))
    actual = torch.compile(lambda a, b: cross(a, b, 1).neg(), fullgraph=True)(a, b)
    assert_same_bits(actual, torch.cross(a, b, 1).neg())


def test_the_python_function_compiles_with_out_and_keywords():
    def f(a, b, out):
        return torch_mlu_cross.cross(input=a, other=b), torch_mlu_cross.cross(a, b, 1, out=out)

    a, b, out = (torch.randn(4, 3) for _ in range(3))
    result, _ = torch.compile(f, fullgraph=True, backend="aot_eager")(a, b, out)
    assert_same_bits(result, torch.cross(a, b, 1))
    assert_same_bits(out, torch.cross(a, b, 1))


def test_a_batch_size_that_depends_on_data():
    def f(a, b):
        kept = a[a[:, 0] > 0]
        return cross(cross(kept, b, 1), kept, 1)

    a, b = torch.randn(9, 3), torch.randn(1, 3)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_bits(torch.compile(f, fullgraph=True, backend="aot_eager")(a, b), f(a, b))


@pytest.mark.parametrize("with_out", [False, True])
def test_two_batch_sizes_that_depend_on_data(with_out):
    def f(a, b):
        a, b = a[a[:, 0] > 0], b[b[:, 0] > 0]
        return torch_mlu_cross.cross(a, b, 1, out=torch.empty_like(a) if with_out else None)

    a = torch.randn(40, 3)
    b = a * torch.rand(40, 3)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(f, fullgraph=True, backend="aot_eager")
        assert_same_bits(compiled(a, b), f(a, b))
        with pytest.raises(RuntimeError):
            compiled(a, b.abs())


def test_a_missing_dim_leaves_later_axes_dynamic():
    class Planar(torch.nn.Module):
        def forward(self, a, b):
            return cross(a, b)

    columns = torch.export.Dim("columns")
    example = (torch.randn(3, 5), torch.randn(3, 5))
    program = torch.export.export(Planar(), example, dynamic_shapes=[{1: columns}] * 2)
    a, b = torch.randn(2, 3, 9)
    assert_same_bits(program.module()(a, b), torch.cross(a, b, 0))


def into(a, b, out):
    return torch_mlu_cross.cross(a, b, 1, out=out)


def test_a_recorded_call_with_out_checks_the_tensors_that_it_is_replayed_on():
    a, b, out = (torch.randn(5000, 3) for _ in range(3))
    replay = make_fx(into)(a, b, out)
    version = out._version
    assert_same_bits(replay(b, a, out), torch.cross(b, a, 1))
    assert out._version > version
    for bad in [(a, b[:7], out), (a[:4000], b[:4000], out), (a, b.half(), out)]:
        with pytest.raises(RuntimeError):
            replay(*bad)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_jit_trace_with_out():
    traced = torch.jit.trace(into, tuple(torch.randn(4, 3) for _ in range(3)))
    a, b, out = (torch.randn(5000, 3) for _ in range(3))
    traced(a, b, out)
    assert_same_bits(out, torch.cross(a, b, 1))


def test_compiled_autograd_keeps_each_calls_dim_and_back_end(launches):
    module = torch._dynamo.compiled_autograd
    enable = getattr(module, "_enable", None) or module.enable
    for dim, name, expected_launches in [(0, None, 0), (1, None, 0), (1, "cpu", 2)]:
        a, b, upstream = torch.randn(3, 3, requires_grad=True), *torch.randn(2, 3, 3)
        with choosing(name):
            result = cross(a, b, dim)
        with enable(torch.compile(backend="aot_eager")):
            result.backward(upstream)
        assert_same_bits(a.grad, torch.cross(b, upstream, dim))
        assert len(launches) == expected_launches


def test_compiled_transforms():
    # A failure inside a compiled jacfwd leaves forward mode broken for the whole process.
    run_code("""
        import torch
        from torch import func
        from torch.autograd import forward_ad
        from tests.op.test_derivatives import curved, ours, torchs

        def jvp(f):
            return lambda x: func.jvp(f, (x,), (x.exp(),))[1]

        def dual(f):
            def tangent(x):
                with forward_ad.dual_level():
                    return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.exp()))).tangent
            return tangent

        def compiled(function, backend):
            torch.compiler.reset()
            return torch.compile(function, fullgraph=True, backend=backend)

        x = torch.randn(2, 3, dtype=torch.float64)
        for transform in (func.jacrev, func.vmap, jvp, dual, func.jacfwd):
            for backend in ("eager", "aot_eager"):
                try:
                    compiled(transform(curved(torchs)), backend)(x)
                except torch._dynamo.exc.TorchDynamoException:
                    assert torch.__version__ < "2.6", "only torch 2.5 fails on its own cross"
                    assert transform is func.jacfwd
                    break
                actual = compiled(transform(curved(ours)), backend)(x)
                torch.testing.assert_close(actual, transform(curved(torchs))(x))
    """)


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_back_end_chosen_inside_a_compiled_function_is_not_lost(launches):
    def f(a, b):
        with torch_mlu_cross.use_backend("cpu"):
            return cross(a, b, 1)

    torch.compile(f, backend="aot_eager")(*torch.randn(2, 4, 3))
    assert launches == [(4, 3)]


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_op_and_its_derivative(strict):
    class Torque(torch.nn.Module):
        def forward(self, arm, force):
            return cross(arm, force, -1)

    rows = torch.export.Dim("rows")
    example = (torch.randn(4, 3), torch.randn(4, 3))
    program = torch.export.export(Torque(), example, dynamic_shapes=[{0: rows}] * 2, strict=strict)
    stored = io.BytesIO()
    torch.export.save(program.run_decompositions(), stored)
    stored.seek(0)
    program = torch.export.load(stored)
    assert cross.default in [node.target for node in program.graph.nodes]
    a, b = torch.randn(9, 3, requires_grad=True), torch.randn(9, 3)
    result = program.module()(a, b)
    assert_same_bits(result, torch.cross(a, b, 1))
    result.sum().backward()
    assert_same_bits(a.grad, torch.cross(b, torch.ones(9, 3), 1))


def test_cpu_autocast_keeps_dtypes():
    a = torch.randn(4, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert cross(a, a, 1).dtype == torch.float32
        with pytest.raises(RuntimeError, match="expected scalar type"):
            cross(a.bfloat16(), a, 1)


@pytest.mark.parametrize("a", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("b", [torch.float16, torch.float32], ids=str)
def test_cuda_autocast_promotes_fake_tensors(a, b):
    with FakeTensorMode():
        inputs = [torch.empty(4, 3, dtype=dtype, device="cuda") for dtype in (a, b)]
        torch.set_autocast_enabled("cuda", True)
        try:
            assert cross(*inputs, 1).dtype == max(a, b, key=lambda dtype: dtype.itemsize)
        finally:
            torch.set_autocast_enabled("cuda", False)
