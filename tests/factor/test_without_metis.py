"""`pymetis` has no wheel for Windows or aarch64 Linux, so the solver must do without it."""

import importlib
import sys

import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor.sparse import ordering


@pytest.fixture
def without_pymetis():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "pymetis", None)
        importlib.reload(ordering)
        yield
    importlib.reload(ordering)


def test_a_graph_that_would_be_dissected_is_solved(without_pymetis, monkeypatch):
    monkeypatch.setattr(ordering, "_FLOPS_PER_EDGE", 0)
    graph = factor.Graph()
    x = graph.add_poses(4, dim=2)
    side = factor.Pose(torch.pi / 2, [2.0, 0.0])
    graph.add(factor.between(x, x[[1, 2, 3, 0]], side), sigmas=0.1)
    corners = torch.tensor([[0, 0], [2, 0], [2, 2], [0, 2]], dtype=torch.float64)
    torch.testing.assert_close(graph.optimize()[x].t, corners, atol=1e-6, rtol=0)
