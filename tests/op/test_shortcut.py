"""A call's size and spelling choose its way, and never its result or who gets to see it."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_mlu_cross
from torch_mlu_cross import shortcut
from torch_mlu_cross.backends import dispatch

from .samples import assert_same_bits

op = torch.ops.mlu.cross
SPELLINGS = {
    "op": op,
    "keyword": lambda a, b, dim: op(a, b, dim=dim),
    "overload": op.default,
    "function": torch_mlu_cross.cross,
}
SMALL, SMALL_WITH_GRADIENT = dispatch._SMALL // 3, shortcut._SMALL_WITH_GRADIENT // 3
ROWS = [4, SMALL - 1, SMALL, SMALL_WITH_GRADIENT - 1, SMALL_WITH_GRADIENT]
every_spelling = pytest.mark.parametrize("cross", SPELLINGS.values(), ids=SPELLINGS)


def everything(cross, a, b, c):
    """The value with and without autograd, two orders of gradients, and tangents."""
    with torch.inference_mode():
        inferred = cross(a, b, 1), cross(a.clone(), b, 1)
    x, y = torch.nn.Parameter(a), b.clone().requires_grad_()
    with torch.no_grad():
        assert not cross(x, y, 1).requires_grad
    first = torch.autograd.grad(cross(x, y, 1), (x, y), c, create_graph=True)
    second = torch.autograd.grad(first[0].abs().sum(), y)
    with forward_ad.dual_level():
        dual_a, dual_b = forward_ad.make_dual(a, -a), forward_ad.make_dual(b, c)
        duals = cross(dual_a, b, 1), cross(a, dual_b, 1), cross(x, dual_b, 1)
        tangents = [forward_ad.unpack_dual(dual).tangent for dual in duals]
    return cross(a, b, 1), *inferred, *first, *second, *tangents


@every_spelling
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128], ids=str)
def test_values_and_derivatives_on_both_sides_of_each_threshold(cross, rows, broadcast, dtype):
    a, b, c = (torch.randn(n, 3, dtype=dtype) for n in (1 if broadcast else rows, rows, rows))
    pairs = zip(everything(cross, a, b, c), everything(torch.cross, a, b, c), strict=True)
    for actual, expected in pairs:
        assert_same_bits(actual, expected)


@every_spelling
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("accelerated", [False, True])
def test_errors_on_both_sides_of_each_threshold(cross, rows, requires_grad, accelerated):
    a = torch.ones(rows, 3, requires_grad=requires_grad)
    for b, dim in [(a, 2), (a, 0), (a[1:], 1), (a[0], -1), (a.double(), 1), (a.to_sparse(), 1)]:
        with pytest.raises((RuntimeError, IndexError)) as theirs:
            torch.cross(a, b, dim)
        block = torch_mlu_cross.accelerate() if accelerated else contextlib.nullcontext()
        with block, pytest.raises(theirs.type) as ours:
            cross(a, b, dim)
        assert ours.type is theirs.type and f"shapes {(rows, 3)} and" in str(ours.value)


@every_spelling
def test_the_thresholds_are_where_the_kernel_takes_over(cross, launches):
    for rows in ROWS:
        cross(*torch.randn(2, rows, 3), 1)
    assert launches == [(rows, 3) for rows in ROWS[2:]]
    launches.clear()
    for rows in ROWS:
        cross(*torch.randn(2, rows, 3, requires_grad=True), 1).sum().backward()
    assert launches == [(ROWS[-1], 3)] * 3


@pytest.mark.parametrize("name", ["op", "keyword", "function"])
@pytest.mark.parametrize("rows", [4, 5000])
def test_a_plain_call_does_not_enter_the_dispatcher(monkeypatch, name, rows):
    monkeypatch.setattr(op, "_op", None)
    monkeypatch.setattr(op.default, "_op", None)
    a, b = torch.randn(2, rows, 3)
    assert_same_bits(SPELLINGS[name](a, b, 1), torch.cross(a, b, 1))


def seen_by_mode(base, method):
    def names(call, a):
        seen = []

        def handle(self, function, types, args=(), keywords=None):
            seen.append(function)
            return function(*args, **keywords or {})

        with type("Recorder", (base,), {method: handle})():
            call(a, a)
        return seen

    return names


def seen_by_subclass(call, a):
    seen = []

    class Recorded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *rest):
            seen.append(function)
            return super().__torch_function__(function, *rest)

    call(a, a.as_subclass(Recorded))
    return seen


def seen_by_profiler(call, a):
    with torch.profiler.profile() as profile:
        call(a, a)
    return [event.name for event in profile.events()]


WATCHERS = {
    "dispatch mode": seen_by_mode(TorchDispatchMode, "__torch_dispatch__"),
    "function mode": seen_by_mode(TorchFunctionMode, "__torch_function__"),
    "subclass": seen_by_subclass,
    "profiler": seen_by_profiler,
    "make_fx": lambda call, a: make_fx(call)(a, a).code,
    "before dispatch": lambda call, a: make_fx(call, pre_dispatch=True)(a, a).code,
    "symbolic_trace": lambda call, a: torch.fx.symbolic_trace(call).code,
}
if hasattr(torch.jit, "trace"):
    WATCHERS["jit.trace"] = lambda call, a: torch.jit.trace(call, (a, a)).graph


@every_spelling
@pytest.mark.parametrize("watcher", WATCHERS)
def test_whatever_watches_calls_sees_the_op(cross, watcher):
    seen = WATCHERS[watcher](lambda a, b: cross(a, b, 1), torch.randn(4, 3))
    assert "mlu.cross" in str(seen).replace("::", ".")


def test_vmap_goes_by_the_size_of_the_whole_batch(launches):
    torch.vmap(lambda a, b: op(a, b, 0))(*torch.randn(2, 5000, 3))
    assert launches == [(5000, 3)]


def test_a_tensor_without_memory_does_not_reach_the_kernel():
    zeros = torch._efficientzerotensor(5000, 3)
    assert not op(zeros, torch.randn(5000, 3), 1).any()
