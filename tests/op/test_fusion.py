"""Under Inductor the op is fused, unless that would change its bits or bypass a named back end."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torch_mlu_cross import _torch_internals as internals
from torch_mlu_cross import use_backend
from torch_mlu_cross.backends.cpu import rounding
from torch_mlu_cross.integrations import dynamo

from .samples import any_bits, assert_same_bits

op = torch.ops.mlu.cross
pytestmark = pytest.mark.skipif(not dynamo.SUPPORTED, reason="this torch is too old to fuse on")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def uncached():
    """torch's graph caches know nothing of what a test has patched, or of an edit to the lowering."""
    with internals.inductor_config.patch(fx_graph_cache=False):
        yield


def rotate(q, v, cross=op):
    twice = 2 * cross(q[:, 1:], v, -1)
    return v + q[:, :1] * twice + cross(q[:, 1:], twice, -1)


def test_fused_code_has_eagers_bits_and_the_rest_keeps_the_kernel(uncached, launches):
    def products(cross, rows, planes, halves):
        return (
            -cross(rows, rows.flip(0), 1),
            -cross(planes, planes[:1, :, :1], -2),
            -cross(torch.full_like(rows, 0.1), torch.full_like(rows, 0.3), 1),
            -cross(halves, halves.flip(0), 1),
            cross(planes[:1], planes[1:], 1),
        )

    inputs = (
        any_bits((3000, 3), torch.float32),
        any_bits((2, 3, 1001), torch.float64),
        any_bits((2000, 3), torch.bfloat16),
    )
    actual = torch.compile(products, fullgraph=True)(op, *inputs)
    for pair in zip(actual, products(torch.cross, *inputs), strict=True):
        assert_same_bits(*pair)
    # 16 bits, and the product with no neighbour.
    assert sorted(launches) == [(1, 3, 1001), (2000, 3)]


def test_each_call_of_a_compiled_function_takes_the_back_end_in_force(launches):
    q, v = torch.randn(2000, 4), torch.randn(2000, 3, requires_grad=True)
    expected = rotate(q, v, torch.cross)

    def kernels_run():
        launches.clear()
        result = compiled(q, v)
        result.sum().backward()
        assert_same_bits(result, expected)
        return len(launches)

    # The second round finds both forms in torch's disk caches.
    for _ in range(2):
        torch.compiler.reset()
        compiled = torch.compile(rotate, fullgraph=True)
        assert kernels_run() == 0
        with use_backend("cpu"), ThreadPoolExecutor(1) as other_thread:
            assert kernels_run() == 4
            assert other_thread.submit(kernels_run).result() == 0
        assert kernels_run() == 0


def negated(a, b):
    return -op(a, b, 1)


@pytest.mark.parametrize("fused", [rounding.NEITHER, rounding.FIRST, rounding.SECOND])
def test_fused_code_follows_other_builds_of_torch(uncached, monkeypatch, fused):
    monkeypatch.setattr(rounding, "fused_product", lambda dtype: fused)
    a, b = torch.randn(2, 50, 3, dtype=torch.float64)
    actual = torch.compile(negated)(a, b)
    with use_backend("cpu"):
        assert_same_bits(actual, negated(a, b))


@pytest.mark.parametrize("obstacle", [None, "no Dynamo", "math", "contraction", *dynamo.NEEDED])
def test_the_op_stays_whole_where_fusing_is_unsafe(monkeypatch, obstacle):
    from torch._inductor.decomposition import select_decomp_table

    if obstacle in dynamo.NEEDED:
        monkeypatch.setitem(internals.PATHS, obstacle, "torch:gone")
    options = {
        "math": {"cpp.enable_unsafe_math_opt_flag": True},
        "contraction": {"cpp.enable_floating_point_contract_flag": "fast"},
    }
    code = []

    def decompose(graph, inputs):
        code.append(make_fx(graph, select_decomp_table(), tracing_mode="fake")(*inputs).code)
        return graph

    inputs = torch.randn(4, 3), torch.randn(4, 3)
    with internals.inductor_config.patch(options.get(obstacle, {})):
        if obstacle == "no Dynamo":
            decompose(negated, inputs)
        else:
            torch.compile(negated, backend=decompose)(*inputs)
    assert ("mlu.cross" if obstacle else "mlu._fusible_cross") in code[0]
