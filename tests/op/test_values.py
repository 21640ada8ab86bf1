"""The op's results against `torch.cross`, bit for bit."""

import random
from fractions import Fraction

import pytest
import torch

from torch_mlu_cross import _numba_internals, use_backend
from torch_mlu_cross.backends import aten
from torch_mlu_cross.backends.cpu import rounding

from ..support import run_code
from .samples import FLOATS, OTHERS, any_bits, assert_same_bits, random_call, values

cross = torch.ops.mlu.cross


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("calls", [50, pytest.param(120, marks=pytest.mark.slow)])
def test_random_calls_on_the_kernel(dtype, calls):
    rng = random.Random(1)
    with use_backend("cpu"):
        for _ in range(calls):
            a, b, dim = random_call(rng, dtype)
            result = cross(a, b, dim)
            assert_same_bits(result, torch.cross(a, b, dim))
            assert result.is_contiguous()


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_random_calls_with_no_back_end_named(dtype):
    rng = random.Random(1)
    for _ in range(60):
        a, b, dim = random_call(rng, dtype)
        assert_same_bits(cross(a, b, dim), torch.cross(a, b, dim))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("step", [1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 49])
def test_every_bit_pattern_around_block_and_tile_ends(dtype, step):
    with use_backend("cpu"):
        for rows in (2, 31, 32, 33, 1023, 1024, 1025, 2055, 17001):
            a, b = any_bits((rows, 3, step), dtype), any_bits((rows, 3, step), dtype)
            assert_same_bits(cross(a, b, 1), torch.cross(a, b, 1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_triple_of_special_values(dtype):
    limits = torch.finfo(dtype)
    special = [0.0, -0.0, 1.0, -3.0, limits.max, limits.tiny * limits.eps, torch.inf, torch.nan]
    vectors = torch.cartesian_prod(*[torch.tensor(special, dtype=dtype)] * 3)
    a, b = vectors[:, None], vectors[None]
    assert_same_bits(cross(a, b, 2), torch.cross(a, b, 2))


def test_an_output_on_huge_pages():
    a, b = torch.randn(3, 3_000_001), torch.randn(3, 1)
    assert_same_bits(cross(a, b, 0), torch.cross(a, b, 0))


def test_offsets_past_two_to_the_32_bytes():
    a = torch.empty(3 << 30, dtype=torch.float16).as_strided((3, 4096), (5 << 28, 1))
    a.copy_(torch.randn(3, 4096))
    assert_same_bits(cross(a, a.flip(1), 0), torch.cross(a, a.flip(1), 0))


@pytest.mark.parametrize("capability", ["default", "avx2", "avx512"])
def test_bits_under_each_cpu_capability(capability):
    if capability != "default":
        flag = {"avx2": "+avx2", "avx512": "+avx512f"}[capability]
        if flag not in _numba_internals.target_features():
            pytest.skip(f"this processor has no {capability}")
    run_code(
        """
        import torch, torch_mlu_cross
        from tests.op.samples import FLOATS, any_bits, assert_same_bits, values
        with torch_mlu_cross.use_backend("cpu"):
            for dtype in FLOATS:
                for shape in [(5000, 3), (2, 3, 5000)]:
                    for make in (values, any_bits):
                        a, b = make(shape, dtype), make(shape, dtype)
                        assert_same_bits(torch.ops.mlu.cross(a, b, 1), torch.cross(a, b, 1))
        """,
        env={"ATEN_CPU_CAPABILITY": capability},
    )


def build_of_torch(keeps_first, keeps_second):
    """A stand-in for ATen that leaves the chosen products unrounded, in exact arithmetic."""

    def cross_rows(a, b, dim):
        def product(x, y, exact):
            return Fraction(x.item()) * Fraction(y.item()) if exact else Fraction((x * y).item())

        rows = [
            [
                float(product(x[i], y[j], keeps_first) - product(x[j], y[i], keeps_second))
                for i, j in ((1, 2), (2, 0), (0, 1))
            ]
            for x, y in zip(a, b, strict=True)
        ]
        return torch.tensor(rows, dtype=torch.float64).to(a.dtype)

    return cross_rows


@pytest.mark.parametrize(
    ("kept", "fused"),
    [((False, False), "neither"), ((True, False), "first"), ((False, True), "second")],
)
def test_the_kernel_follows_other_builds_of_torch(monkeypatch, kept, fused):
    other_build = build_of_torch(*kept)
    monkeypatch.setattr(aten, "cross", other_build)
    monkeypatch.setattr(rounding, "fused_product", rounding.fused_product.__wrapped__)
    assert rounding.fused_product(torch.float64) == fused
    a, b = torch.randn(2, 50, 3, dtype=torch.float64)
    with use_backend("cpu"):
        assert_same_bits(cross(a, b, 1), other_build(a, b, 1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_build_that_computes_wider_is_not_imitated(monkeypatch, dtype):
    monkeypatch.setattr(aten, "cross", build_of_torch(True, True))
    assert rounding.fused_product.__wrapped__(dtype) is None


@pytest.mark.parametrize("rows", [4, 5000])
def test_conjugate_and_negative_views(rows):
    a, b = values((rows, 3), torch.complex64), values((rows, 3), torch.complex64)
    result = cross(a.conj(), b, 1)
    assert not result.is_conj()
    assert_same_bits(result, torch.cross(a.conj(), b, 1))
    negated = a.conj().imag
    assert negated.is_neg()
    assert_same_bits(cross(negated, b.real, 1), torch.cross(-a.imag, b.real, 1))
    assert_same_bits(cross(b.real, negated, 1), torch.cross(b.real, -a.imag, 1))


def test_integers_wrap():
    a, b = torch.tensor([[100, 0, 0], [0, 2, 0]], dtype=torch.int8)
    assert cross(a, b).tolist() == [0, 0, -56]


def test_defaults_of_the_process_change_nothing():
    run_code("""
        import torch, torch_mlu_cross
        a, b = torch.randn(2, 5000, 3)
        expected = torch.cross(a, b, 1)
        torch.set_default_device("meta")
        torch.set_default_dtype(torch.float64)
        assert torch.equal(torch.ops.mlu.cross(a, b, 1), expected)
    """)
