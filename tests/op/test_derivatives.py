"""Every derivative through a direct `torch.ops.mlu.cross` call, against `torch.linalg.cross`'s."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.utils.checkpoint
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from torch_mlu_cross import use_backend

from .samples import FLOATS, assert_same_bits, random_call


def ours(a, b, dim=-1):
    return torch.ops.mlu.cross(a, b, dim)


def torchs(a, b, dim=-1):
    return torch.linalg.cross(a, b, dim=dim)


def curved(cross):
    """A function of one (2, 3) tensor that has derivatives of every order through both inputs."""
    return lambda x: cross(x.sin(), cross(x, x.flip(0).cos()))


def backward(f, x):
    x = x.clone().requires_grad_()
    f(x).square().sum().backward()
    return x.grad


def double_backward(f, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(f(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def dual(f, x, requires_grad=False):
    x = x.clone().requires_grad_(requires_grad)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.exp()))).tangent
    return torch.autograd.grad(tangent.sum(), x) if requires_grad else tangent


def scalar(f):
    return lambda x: f(x).square().sum()


def batch(x):
    return torch.stack([x, 2 * x, x.cos()])


CHECKS = {
    "backward": backward,
    "double backward": double_backward,
    "dual": dual,
    "dual under no_grad": lambda f, x: torch.no_grad()(dual)(f, x),
    "backward of dual": lambda f, x: dual(f, x, requires_grad=True),
    "grad": lambda f, x: func.grad(scalar(f))(x),
    "grad under no_grad": lambda f, x: torch.no_grad()(func.grad(scalar(f)))(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x.exp()),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.exp(),)),
    "hessian": lambda f, x: func.hessian(scalar(f))(x),
    "backward of jacfwd": lambda f, x: backward(func.jacfwd(f), x),
    "backward of vmap": lambda f, x: backward(func.vmap(f), batch(x)),
    "vmap of grad": lambda f, x: func.vmap(func.grad(scalar(f)))(batch(x)),
    "vmap of jacfwd": lambda f, x: func.vmap(func.jacfwd(f))(batch(x)),
    "grad of vmap": lambda f, x: func.grad(scalar(func.vmap(f)))(batch(x)),
    "jacfwd of vmap": lambda f, x: func.jacfwd(func.vmap(f))(batch(x)),
    "vmap of vmap": lambda f, x: func.vmap(func.vmap(f), 1)(batch(batch(x))),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "functionalize of grad": lambda f, x: func.functionalize(func.grad(scalar(f)))(x),
    "grad of functionalize": lambda f, x: func.grad(func.functionalize(scalar(f)))(x),
    "linearize": lambda f, x: func.linearize(f, x)[1](x.exp()),
    "inference mode": lambda f, x: torch.inference_mode()(f)(x),
    "vectorised jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "checkpoint": lambda f, x: backward(
        lambda y: torch.utils.checkpoint.checkpoint(f, y, use_reentrant=False), x
    ),
}


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("name", CHECKS)
def test_transform(backend, name):
    x = torch.randn(2, 3, dtype=torch.float64)
    torch.testing.assert_close(CHECKS[name](curved(ours), x), CHECKS[name](curved(torchs), x))


NESTINGS = [n for order in (1, 2, 3) for n in itertools.product(["jacfwd", "jacrev"], repeat=order)]


@pytest.mark.parametrize("nesting", NESTINGS, ids="-".join)
def test_jacobians_nested_in_any_order(backend, nesting):
    x = torch.randn(2, 3, dtype=torch.float64)
    actual, expected = curved(ours), curved(torchs)
    for name in nesting:
        actual, expected = getattr(func, name)(actual), getattr(func, name)(expected)
    assert expected(x).abs().max() > 0.01
    torch.testing.assert_close(actual(x), expected(x))


def test_inputs_that_belong_to_different_levels(backend):
    a, b = torch.randn(2, 3, dtype=torch.float64)
    for outer, inner in itertools.product([func.jacfwd, func.jacrev], repeat=2):
        actual, expected = (outer(inner(f, 0), 1)(a, b) for f in (ours, torchs))
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_against_finite_differences(dtype):
    a = torch.randn(2, 3, 1, dtype=dtype, requires_grad=True)
    b = torch.randn(1, 3, 2, dtype=dtype, requires_grad=True)
    inputs = a, b, 1
    with use_backend("aten"):  # With a name, even small calls get our derivatives.
        assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(ours, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex128], ids=str)
def test_gradients_and_tangents_have_torchs_bits(dtype):
    rng = random.Random(1)
    for _ in range(15):
        a, b, dim = random_call(rng, dtype)
        a, b = a.clone(), b.clone()
        upstream = torch.randn_like(torchs(a, b, dim))
        tangents = torch.randn_like(a), torch.randn_like(b)
        results = []
        for cross in (ours, torchs):

            def f(x, y, cross=cross, dim=dim):
                return cross(x, y, dim)

            results.append([*func.vjp(f, a, b)[1](upstream), func.jvp(f, (a, b), tangents)[1]])
        for actual, expected in zip(*results, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("rows", [4, 5000])
def test_a_tangent_survives_a_level_opened_as_compiled_graphs_do(backend, rows):
    a, b, tangent = torch.randn(3, rows, 3)
    level = torch._C._enter_dual_level()
    try:
        result = ours(torch._make_dual(a, tangent, level), b)
        assert_same_bits(torch._unpack_dual(result, level)[1], torchs(tangent, b))
    finally:
        torch._C._exit_dual_level(level=level)


@pytest.mark.parametrize("needs", [(True, False), (False, True), (True, True)])
def test_an_input_is_saved_only_if_the_other_needs_a_gradient(backend, needs):
    a, b = (torch.randn(4, 3, requires_grad=need) for need in needs)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), id):
        ours(a, b)
    expected = [x.data_ptr() for x, need in ((a, needs[1]), (b, needs[0])) if need]
    assert sorted(saved) == sorted(expected)


@pytest.mark.parametrize("named_first", [False, True])
def test_a_checkpoint_may_be_recomputed_by_the_other_derivative(named_first):
    a, b = (torch.randn(4, 3, requires_grad=True) for _ in range(2))
    blocks = [contextlib.nullcontext(), use_backend("aten")]
    with blocks[named_first]:
        loss = torch.utils.checkpoint.checkpoint(ours, a, b, use_reentrant=False).sum()
    with blocks[not named_first]:
        actual = torch.autograd.grad(loss, (a, b))
    torch.testing.assert_close(actual, torch.autograd.grad(torchs(a, b).sum(), (a, b)))


def test_an_unneeded_input_may_change_and_is_not_kept_alive(backend):
    leaf, b = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3)
    a = leaf * 1
    result = ours(a, b)
    a.mul_(2)
    watched = torch.multiprocessing.reductions.StorageWeakRef(a.untyped_storage())
    del a
    assert watched.expired()
    result.sum().backward()
    assert_same_bits(leaf.grad, torchs(b, torch.ones(4, 3)))


def test_a_missing_tangent_is_a_symbolic_zero(backend):
    a, b = torch.tensor([torch.inf, 1, 2]), torch.randn(3)
    _, tangent = func.jvp(lambda x: ours(x, b), (a,), (torch.ones(3),))
    assert_same_bits(tangent, torchs(torch.ones(3), b))


def test_derivatives_run_on_our_kernel(launches):
    a, b = (torch.randn(5000, 3, requires_grad=True) for _ in range(2))
    ours(a, b).sum().backward()
    assert len(launches) == 3


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 2), (1, 2), (-1, 0)])
@pytest.mark.parametrize("dim", [None, 1, -1])
def test_vmap_with_a_batch_of_three(backend, in_dims, dim):
    a, b = (
        torch.randn(2, 3) if axis is None else torch.randn(3, 2, 3).movedim(0, axis)
        for axis in in_dims
    )
    actual = func.vmap(lambda x, y: ours(x, y, dim), in_dims)(a, b)
    assert_same_bits(actual, func.vmap(torchs, in_dims)(a, b))
