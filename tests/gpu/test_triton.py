"""The Triton back end: on a GPU, and in the interpreter through `test_without_a_gpu.py`."""

import os
import random

import numpy as np
import pytest
import torch

from torch_mlu_cross import BackendError, use_backend
from torch_mlu_cross.backends import triton

from ..op.samples import FLOATS, random_call
from ..op.test_derivatives import CHECKS, curved, ours, torchs
from .mlu_grid import launch_as_on_an_mlu

DEVICES = (
    ["cpu"]
    if os.environ.get("TRITON_INTERPRET") == "1"
    else [pytest.param("cuda", marks=pytest.mark.cuda)]
)


@pytest.fixture(params=DEVICES)
def device(request):
    with use_backend("triton"):
        yield request.param


def moved(x, device):
    """With its strides and offset."""
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def assert_within_rounding(a, b, dim):
    result = ours(a, b, dim)
    assert result.is_contiguous() and (result.dtype, result.device) == (a.dtype, a.device)
    limits, (a, b) = torch.finfo(a.dtype), (x.cpu().double() for x in (a, b))
    sizes = (a.roll(1, dim) * b.roll(2, dim)).abs() + (a.roll(2, dim) * b.roll(1, dim)).abs()
    error = (result.cpu().double() - torchs(a, b, dim)).abs()
    assert (error <= 2 * limits.eps * sizes + limits.tiny).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_random_calls(device, dtype):
    rng = random.Random(1)
    for _ in range(40):
        a, b, dim = random_call(rng, dtype)
        assert_within_rounding(moved(a, device), moved(b, device), dim)


@pytest.mark.parametrize("step", [1, 2, 3, 5, 8, 31, 32, 1500])
def test_dense_steps_across_blocks(device, step):
    assert_within_rounding(*torch.randn(2, 3000 // step + 1, 3, step, device=device), 1)


@pytest.mark.parametrize("step", [1, 1500])
def test_fewer_programs_than_blocks_as_on_an_mlu(device, step, monkeypatch):
    old = tuple(map(int, triton._kernels().VERSION.split(".")[:2])) < (3, 9)
    if device == "cpu" and old and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.xfail("this interpreter may not run a loop whose length is an argument")
    launch_as_on_an_mlu(monkeypatch, clusters=1, cores=2)
    assert_within_rounding(*torch.randn(2, 4500 // step, 3, step, device=device), 1)


def test_more_axes_than_the_kernel_has(device):
    a, b = (
        torch.randn(2, 1, 4, 1, 2, 1, 3, device=device),
        torch.randn(1, 3, 1, 2, 1, 5, 3, device=device),
    )
    assert_within_rounding(a, b, 6)


@pytest.mark.parametrize("strides", [(5 << 28, 1), (1, 5 << 26)])
def test_offsets_past_two_to_the_31(device, strides):
    a = torch.empty(3 << 30, dtype=torch.float16, device=device).as_strided((3, 9), strides)
    assert_within_rounding(a.copy_(torch.randn(3, 9)), torch.randn(3, 9, device=device).half(), 0)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("name", CHECKS)
def test_derivatives(device, name, monkeypatch):
    import torch.utils.checkpoint

    launches, launch = [], triton._launch
    monkeypatch.setattr(triton, "_launch", lambda *arguments: launches.append(launch(*arguments)))
    x = torch.randn(2, 3, dtype=torch.float64, device=device)
    torch.testing.assert_close(CHECKS[name](curved(ours), x), CHECKS[name](curved(torchs), x))
    assert launches


def test_under_torch_compile(device):
    a, b = torch.randn(2, 50, 3, device=device)
    compiled = torch.compile(
        ours, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    assert torch.equal(compiled(a, b), ours(a, b))


def test_it_never_falls_back(device):
    with pytest.raises(BackendError, match="float16, bfloat16"):
        ours(*torch.ones(2, 3, dtype=torch.int32, device=device))


@pytest.mark.cuda
def test_streams_graphs_and_autocast():
    a, b = torch.randn(2, 5000, 3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with use_backend("triton"):
        with torch.autocast("cuda"):
            assert ours(a.half(), b).dtype == torch.float32
        # A capture is on a side stream, and fails at any synchronisation.
        with torch.cuda.graph(graph):
            result = ours(a, b)
    a.normal_()
    graph.replay()
    torch.testing.assert_close(result, torchs(a, b))


@pytest.mark.cuda
def test_more_than_two_to_the_31_dense_elements():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("it needs 16 GiB")
    a, b = (torch.rand(2**31 // 3 + 999, 3, dtype=torch.float16, device="cuda") for _ in range(2))
    with use_backend("triton"):
        torch.testing.assert_close(
            ours(a, b)[-2000:], torchs(a[-2000:], b[-2000:]), atol=2e-3, rtol=0
        )
