"""The back end's launches, through Triton's own argument binder and compiler, for an sm_90.

The tensors are on the meta device, so they can be of any size. Only the launch itself is left out.
"""

import collections
import re
import types

import pytest
import torch

from torch_mlu_cross.backends import triton as backend

from ..op.samples import FLOATS
from .mlu_grid import launch_as_on_an_mlu

triton = pytest.importorskip("triton")
Launch = collections.namedtuple("Launch", "programs compiled")


@pytest.fixture
def launches(monkeypatch):
    from triton.backends.compiler import GPUTarget

    if backend._kernels().INTERPRETED:
        pytest.skip("the interpreter binds no arguments")
    # A device of its own keeps what is compiled here apart from a real GPU's kernels.
    driver = types.SimpleNamespace(
        get_current_device=lambda: -1,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(type(triton.runtime.driver), "active", driver, raising=False)
    monkeypatch.setitem(vars(triton.runtime.driver), "active", driver)
    found, run = [], triton.runtime.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        found.append(Launch(*grid, run(kernel, *arguments, grid=grid, warmup=True, **options)))

    monkeypatch.setattr(triton.runtime.JITFunction, "run", compile_only)
    return found


@pytest.fixture
def ptx_of(launches):
    def ptx(a, dim):
        backend._launch(a, a, a.new_empty(a.shape), dim)
        compiled = launches.pop().compiled
        assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
        return compiled.asm["ptx"]

    return ptx


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def integer_bits(ptx):
    """The widths of the parameters that follow the three tensors."""
    return [int(bits) for bits in re.findall(r"\.param \.[us](\d+)[^,)]*_param_\d+", ptx)[3:]]


@pytest.mark.parametrize(("rows", "bits"), [(715_827_882, 32), (720_000_000, 64)])
def test_a_count_past_two_to_the_31_is_passed_in_64_bits(ptx_of, rows, bits):
    assert integer_bits(ptx_of(meta(rows, 3), 1))[0] == bits


def test_counts_and_strides_past_two_to_the_31_are_passed_in_64_bits(ptx_of):
    # The count, the three strides between components, and the size of the one batch axis.
    assert integer_bits(ptx_of(meta(3, 2**31), 0))[:5] == [64] * 5
    assert integer_bits(ptx_of(meta(3, 2**31)[:, :4096], 0))[:5] == [32, 64, 64, 32, 32]


@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        ((3, 2**20), 0, torch.float32),
        ((3, 2**31), 0, torch.float32),
        ((8, 3, 224, 224), 1, torch.float32),
        ((8, 3, 224, 224), 1, torch.float16),
    ],
    ids=str,
)
def test_strides_of_1_give_loads_and_stores_of_16_bytes(ptx_of, shape, dim, dtype):
    accesses = re.findall(r"(?:ld|st)\.global\S*", ptx_of(meta(*shape, dtype=dtype), dim))
    assert set(accesses) == {"ld.global.v4.b32", "st.global.v4.b32"}


def unmergeable(rows, rank, dtype):
    """A view with `rank` batch axes that do not merge, and then the components."""
    return meta(rows, *[5] * rank, dtype=dtype)[(..., *[slice(3)] * rank)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_both_kernels_compile(ptx_of, dtype):
    assert ".entry packed" in ptx_of(meta(99, 3, 5, dtype=dtype), 1)
    assert ".entry strided" in ptx_of(unmergeable(5, backend.MAX_RANK, dtype), 4)


def test_one_vector_compiles_though_its_count_is_a_constant(ptx_of):
    assert ".entry strided" in ptx_of(meta(6)[::2], 0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_variant_compiles(ptx_of, dtype):
    for step in backend.PACKED_STEPS:
        assert ".entry packed" in ptx_of(meta(99, 3, step, dtype=dtype), 1)
    for rank in range(1, backend.MAX_RANK + 1):
        for rows in (5, 2**31):
            assert ".entry strided" in ptx_of(unmergeable(rows, rank, dtype), rank)


@pytest.mark.parametrize(("shape", "dim"), [((2**30, 3), 1), ((3, 3 * 2**30), 0)])
def test_an_mlu_gets_a_program_for_each_core_at_most(launches, monkeypatch, shape, dim):
    x = meta(*shape)
    backend._launch(x, x, x, dim)
    launch_as_on_an_mlu(monkeypatch, clusters=6, cores=4)
    backend._launch(x, x, x, dim)
    grids = [(programs, compiled.metadata.num_warps) for programs, compiled in launches]
    assert grids == [(3 * 2**20, 4), (24, 1)]
