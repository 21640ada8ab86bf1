"""`pytest -m mlu`: the checks for whoever has a card."""

import numpy as np
import pytest
import torch

from torch_mlu_cross import use_backend
from torch_mlu_cross.backends import bangpy

from .cases import DESIGN_CASES, DTYPES, uniform_pair

cross = torch.ops.mlu.cross
pytestmark = [pytest.mark.mlu, pytest.mark.filterwarnings("ignore:the BANGPy kernel copies")]

LAYOUTS = [((100_003, 3), 1), ((3, 1_000_003), 0), ((5, 3, 97, 101), 1), ((0, 3), 1)]
LAYOUTS += [((5003, 3, step), 1) for step in (2, 3, 8, 9, 17, 49, 701)]


@pytest.fixture(autouse=True)
def on_the_card():
    usable, detail = bangpy.status()
    if not usable:
        pytest.skip(detail)
    with use_backend("bangpy"):
        yield


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "dim"), DESIGN_CASES + LAYOUTS)
def test_diff3_is_zero(shape, dim, dtype):
    a, b = uniform_pair(shape, dtype)
    result = cross(torch.from_numpy(a).to("mlu"), torch.from_numpy(b).to("mlu"), dim)
    assert result.device.type == "mlu"
    assert np.array_equal(result.cpu().numpy(), np.cross(a, b, axis=dim))


def test_broadcast_and_strided_inputs_with_gradients():
    def run(device, function):
        a, b = (x.detach().to(device).requires_grad_() for x in leaves)
        result = function(a[:, 1:4, ::2], b.permute(2, 1, 0), 1)
        result.backward(upstream.to(device))
        return [x.detach().cpu() for x in (result, a.grad, b.grad)]

    leaves, upstream = (torch.randn(50, 5, 8), torch.randn(4, 3, 1)), torch.randn(50, 3, 4)
    torch.testing.assert_close(run("mlu", cross), run("cpu", torch.cross))
