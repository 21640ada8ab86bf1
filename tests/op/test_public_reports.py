"""Cases that users reported against `torch.cross` and custom ops, by PyTorch issue number."""

import numpy as np
import pytest
import torch

import torch_mlu_cross

from .samples import assert_same_bits

cross = torch.ops.mlu.cross
pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(("shape", "taken"), [((3, 3), 0), ((2, 3, 3), 1)], ids=["65752", "108664"])
def test_a_missing_dim_names_the_axis_taken(shape, taken):
    a, b = torch.randn(2, *shape)
    with pytest.warns(UserWarning, match=f"Taking dim={taken}"):
        result = cross(a, b)
    np.testing.assert_allclose(result, np.cross(a.numpy(), b.numpy(), axis=taken), atol=1e-6)


def test_softras_62_look_at_with_a_batch_of_three():
    up, forward = torch.tensor([[0.0, 1, 0]] * 3), torch.tensor([[0.0, 0, 1]] * 3)
    with pytest.warns(UserWarning, match="pass dim"):
        cross(up, forward)
    assert cross(up, forward, -1).tolist() == [[1, 0, 0]] * 3


def test_17229_minus_one_is_a_dim():
    a, b = torch.randn(2, 3, 3)
    np.testing.assert_allclose(cross(a, b, -1), np.cross(a.numpy(), b.numpy()), atol=1e-6)


def test_76588_parallel_vectors_give_what_torch_gives():
    a, b = torch.full((3,), 4.294968e9), torch.full((3,), 3.0)
    assert_same_bits(cross(a, b), torch.cross(a, b, 0))
    assert cross(a, b).abs().tolist() in ([0] * 3, [512] * 3)


@pytest.mark.parametrize(
    ("a", "b", "dim"),
    [((2, 3), (3,), -1), ((4, 3), (1,), -1), ((2, 3), (5, 2, 3), 2)],
    ids=["39656", "77629", "83756"],
)
def test_unequal_ranks_are_refused_in_the_forward(a, b, dim):
    with pytest.raises(RuntimeError, match="same number of dimensions"):
        cross(torch.ones(a, requires_grad=True), torch.ones(b), dim)


def test_132031_out_is_an_input():
    a, b = torch.randn(2, 3, 4)
    expected = torch.cross(a, b, 0)
    assert_same_bits(torch_mlu_cross.cross(a, b, out=a), expected)


def test_108940_bfloat16():
    a, b = torch.randn(2, 100, 3, dtype=torch.bfloat16)
    assert_same_bits(cross(a, b), torch.cross(a, b, 1))


def test_86926_vmap_checks_the_unbatched_ranks():
    with pytest.raises(RuntimeError, match=r"same number of dimensions.*\(3,\) and \(4, 3\)"):
        torch.vmap(lambda a, b: cross(a, b, -1), (0, None))(*torch.randn(2, 4, 3))


def test_179652_jacrev():
    jacobian = torch.func.jacrev(cross, 1)(torch.tensor([1.0, 2, 3]), torch.ones(3))
    assert jacobian.tolist() == [[0, -3, 2], [3, 0, -1], [-2, 1, 0]]


def test_192985_compiled_jvp():
    a, b, tangent = torch.randn(3, 4, 3)

    def push(a, tangent):
        return torch.func.jvp(lambda x: cross(x, b, 1), (a,), (tangent,))[1]

    torch.compiler.reset()
    compiled = torch.compile(push, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(a.clone(), tangent.clone()), torch.cross(tangent, b, 1))


def test_139500_a_call_without_derivatives_builds_no_function(monkeypatch):
    monkeypatch.delattr(torch_mlu_cross.autograd, "_Cross")
    a, b = torch.randn(2, 4, 3)
    assert_same_bits(cross(a, b, 1), torch.cross(a, b, 1))
