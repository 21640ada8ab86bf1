"""Errors, the missing `dim`, `out=` and keywords."""

import random
import warnings

import pytest
import torch
from torch.autograd import forward_ad

import torch_mlu_cross

from .samples import assert_same_bits, random_call, view_of_shape

cross = torch_mlu_cross.cross
pytestmark = pytest.mark.filterwarnings("ignore:Using torch.cross without")

BAD_SHAPES = [
    ((2, 4), (2, 4), None, RuntimeError, "no dimension of size 3 in input"),
    ((3,), (2, 3), -1, RuntimeError, "must have the same number of dimensions"),
    ((2, 3), (2, 3), 2, IndexError, "Dimension out of range"),
    ((2, 3), (2, 3), -3, IndexError, "Dimension out of range"),
    ((), (), 0, IndexError, "tensor has no dimensions"),
    ((2, 1), (2, 3), 1, RuntimeError, "inputs dimension 1 must have length 3. Got 1 and 3"),
    ((2, 3), (4, 3), 1, RuntimeError, "must match the size of tensor b"),
    ((5000, 3), (4000, 3), 1, RuntimeError, "must match the size of tensor b"),
    ((0, 3), (2, 3), 1, RuntimeError, "must match the size of tensor b"),
]


@pytest.mark.parametrize("where", ["plain", "grad", "inference", "meta"])
@pytest.mark.parametrize(("a", "b", "dim", "kind", "fragment"), BAD_SHAPES)
def test_bad_shapes_raise_as_torch_does_and_are_shown(where, a, b, dim, kind, fragment):
    with pytest.raises(kind, match=fragment):
        torch.cross(torch.ones(a), torch.ones(b), dim)
    options = {"requires_grad": where == "grad", "device": "meta" if where == "meta" else "cpu"}
    with torch.inference_mode(where == "inference"), pytest.raises(kind, match=fragment) as error:
        torch.ops.mlu.cross(torch.ones(a, **options), torch.ones(b, **options), dim)
    assert f"{a} and {b}" in str(error.value)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("rows", [0, 2, 5000])
@pytest.mark.parametrize(
    "dtype",
    ["bool", "uint16", "uint32", "uint64", "complex32", "float8_e4m3fn", "float8_e5m2"],
)
def test_refused_dtypes(dtype, rows):
    a = torch.empty(rows, 3, dtype=getattr(torch, dtype))
    with pytest.raises(RuntimeError) as theirs:
        torch.cross(a, a, 1)
    with pytest.raises(NotImplementedError) as ours:
        cross(a, a, 1)
    assert str(theirs.value) in str(ours.value)


@pytest.mark.parametrize("rows", [0, 2, 5000])
def test_mixed_dtypes(backend, rows):
    a = torch.ones(rows, 3)
    cross(a, a, 1)
    with pytest.raises(RuntimeError, match="expected scalar type Float but found Double"):
        cross(a, a.double(), 1)


def test_sparse_and_mixed_devices():
    a = torch.ones(2, 3)
    with pytest.raises(NotImplementedError):
        cross(a.to_sparse(), a, 1)
    with pytest.raises(NotImplementedError, match="must be dense"):
        cross(a.to_sparse(), a, 1, out=a.clone())
    with pytest.raises(RuntimeError, match="same device"):
        cross(a, a.to("meta"), 1)


def test_missing_dim_is_the_first_of_size_three_in_the_first_input():
    a, b = torch.randn(1, 3), torch.randn(3, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_bits(torch.ops.mlu.cross(a, b), torch.cross(a, b, 1))
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="dimension 0 must have"):
        torch.ops.mlu.cross(b, a)


@pytest.mark.parametrize("how", ["plain", "grad", "inference", "out", "vmap"])
def test_an_ambiguous_dim_warns_once_at_the_callers_line(how):
    a = torch.randn(2, 3, 3, requires_grad=how == "grad")
    with pytest.warns(UserWarning) as caught, torch.inference_mode(how == "inference"):
        if how == "vmap":
            torch.vmap(torch.ops.mlu.cross)(a[None], a[None])
        else:
            cross(a, a, out=torch.empty(0) if how == "out" else None)
    (warning,) = caught
    assert "axes [1, 2]" in str(warning.message) and "dim=1" in str(warning.message)
    assert warning.filename == __file__


def test_torchs_keywords_and_kinds_of_dim():
    a, b = torch.randn(2, 3, 3)
    expected = torch.cross(a, b, 1)
    assert_same_bits(cross(input=a, other=b, axis=1), expected)
    assert_same_bits(cross(a=a, b=b, dim=torch.tensor(1)), expected)
    assert_same_bits(torch.ops.mlu.cross(a, b, dim=1), expected)
    for dim in (True, 1.0, "1", torch.tensor(1.0), torch.tensor(True)):
        with pytest.raises(TypeError):
            cross(a, b, dim)
    with pytest.raises(TypeError, match="both 'dim' and its alias"):
        cross(a, b, dim=1, axis=1)
    with pytest.raises(TypeError, match="'b' must be a Tensor"):
        cross(a, [1, 2, 3])


def test_out_of_any_strides_is_filled_and_keeps_them(backend):
    rng = random.Random(2)
    for _ in range(40):
        a, b, dim = random_call(rng, torch.float32)
        expected = torch.cross(a, b, dim)
        out = view_of_shape(rng, expected.shape, torch.float32)
        if 0 in out.stride():
            continue
        strides = out.stride()
        assert cross(a, b, dim, out=out) is out
        assert out.stride() == strides
        assert_same_bits(out, expected)


@pytest.mark.parametrize("step", [1, 3, 5, 7, 20])
def test_nothing_beside_out_is_written(step):
    a, b = torch.randn(2, 1027, 3, step)
    padded = torch.full((1029, 3, step), 7.0)
    cross(a, b, 1, out=padded[1:-1])
    assert_same_bits(padded[1:-1], torch.cross(a, b, 1))
    assert (padded[[0, -1]] == 7).all()


def test_out_is_resized_with_a_warning_unless_empty():
    a, b = torch.randn(2, 4, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same_bits(cross(a, b, 1, out=torch.empty(0)), torch.cross(a, b, 1))
    with pytest.warns(UserWarning, match=r"resized from \(5,\) to \(4, 3\)"):
        assert_same_bits(cross(a, b, 1, out=torch.empty(5)), torch.cross(a, b, 1))


@pytest.mark.parametrize("rows", [4, 5000])
def test_out_that_overlaps_an_input_gets_the_right_values(backend, rows):
    for a_of, out_of in [
        (lambda z: z[:-1, :3], lambda z: z[:-1, :3]),
        (lambda z: z[:-1, :3], lambda z: z[1:, 1:4]),
        (lambda z: z.view(-1, 3)[:rows], lambda z: z.view(-1, 3)[1 : rows + 1]),
    ]:
        z, b = torch.randn(rows + 1, 6), torch.randn(rows, 3)
        expected = torch.cross(a_of(z), b, 1)
        assert_same_bits(cross(a_of(z), b, 1, out=out_of(z)), expected)


@pytest.mark.parametrize("rows", [4, 5000])
def test_refused_outs(rows):
    a = torch.randn(rows, 3)
    with pytest.raises(RuntimeError, match="single memory location"):
        cross(a, a, 1, out=torch.empty(1, 3).expand(rows, 3))
    with pytest.raises(RuntimeError, match=r"out must be torch\.float32"):
        cross(a, a, 1, out=a.double())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        cross(a.clone().requires_grad_(), a, 1, out=torch.empty_like(a))


@pytest.mark.parametrize("rows", [4, 5000])
def test_out_does_not_slip_past_autograd(rows):
    weight = torch.randn(rows, 3, requires_grad=True)
    a, b, out = (torch.randn(rows, 3) for _ in range(3))
    loss = (weight * out).sum()
    cross(a, b, 1, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with forward_ad.dual_level():
        cross(forward_ad.make_dual(a, weight.detach()), b, 1, out=out)
        assert_same_bits(forward_ad.unpack_dual(out).tangent, torch.cross(weight.detach(), b, 1))


def test_out_that_is_a_lazy_view():
    a, b = torch.randn(2, 5000, 3)
    out = torch.zeros(5000, 3, dtype=torch.complex64).conj().imag
    assert_same_bits(cross(a, b, 1, out=out).resolve_neg(), torch.cross(a, b, 1))
