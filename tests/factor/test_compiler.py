"""The compiler alone, against torch's values and Jacobians."""

import contextlib
import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from torch_mlu_cross.factor.compiler import (
    arrays,
    elementwise,
    indexing,
    machine,
    programs,
    tracing,
)
from torch_mlu_cross.factor.compiler.derivatives import jacobian
from torch_mlu_cross.factor.compiler.emit import Array
from torch_mlu_cross.factor.compiler.expressions import NotCompilable
from torch_mlu_cross.factor.compiler.kernel import SHARED, Kernel, Launch, Strides
from torch_mlu_cross.factor.compiler.programs import program_of

F64 = torch.float64
TABLE = torch.linspace(-2, 3, 20, dtype=F64).square().view(4, 5)
EYE = torch.eye(3, dtype=F64)


def kernel_of(program, dtype):
    outputs, inputs = list(program.outputs[0].flat), list(program.inputs[0].flat)
    tables = [Array(own, packed=True) for own in program.tables]
    written = [outputs, jacobian(outputs, inputs).ravel()]
    return Kernel([Array(dtype), *tables, Array(F64), Array(F64)], written, {})


def compiled(function, rows):
    """The values and Jacobians at each of the rows, and whether the requirements held."""
    layout = rows[0].shape, rows.dtype
    program, tables = program_of(lambda x: [function(x)], layout, lambda: [rows[0]])
    count, size, width = len(rows), program.outputs[0].size, rows[0].numel()
    values, slopes = torch.empty(count, size, dtype=F64), torch.empty(count, size, width, dtype=F64)
    strides = [
        Strides(0, width),
        *[SHARED] * len(tables),
        Strides(0, size),
        Strides(0, size * width),
    ]
    tensors = [x.contiguous() for x in (rows, *tables, values, slopes)]
    launch = Launch(program.derived(kernel_of, rows.dtype), 1, count, strides)
    return values, slopes, launch([x.data_ptr() for x in tensors])


def gradient(y, x):
    return torch.autograd.grad(y, x, retain_graph=True, materialize_grads=True)[0]


class SlopedAtBounds(torch.overrides.TorchFunctionMode):
    """`clamp` with the slope of 1 at a bound, which it has in compiled code and in torch 2.13."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def clamp(x, min=-math.inf, max=math.inf):
            return torch.where((min <= x) & (x <= max), x, function(*args, **kwargs or {}))

        forms = {"clamp": clamp, "clamp_min": clamp, "clamp_max": lambda x, max: clamp(x, max=max)}
        return forms.get(function.__name__, function)(*args, **kwargs or {})


_bound = torch.zeros((), requires_grad=True)
reference = contextlib.nullcontext if gradient(_bound.clamp(min=0), _bound) else SlopedAtBounds


def compared(function, rows, tolerance=1e-11):
    """Asserts that values agree, and derivatives where torch's are finite. Returns how many were."""
    values, slopes, met = compiled(function, rows)
    assert met
    checked = 0
    for row, value, slope in zip(rows, values, slopes, strict=True):
        row = row.clone().requires_grad_()
        with reference():
            expected = function(row).double().flatten()
        close = {"rtol": tolerance, "atol": tolerance, "msg": lambda text, x=row: f"{text} at {x}"}
        torch.testing.assert_close(value, expected.detach(), equal_nan=True, **close)
        for entry, own in zip(expected, slope, strict=True):
            wanted = torch.zeros_like(own)
            if entry.requires_grad:
                wanted = gradient(entry, row).double().flatten()
            finite = wanted.isfinite() & entry.isfinite()
            torch.testing.assert_close(own[finite], wanted[finite], **close)
            checked += int(finite.sum())
    return checked


def of_each(owner, names):
    return {name: getattr(owner, name) for name in names.split()}


UNARY = {
    **of_each(torch, "abs neg sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p"),
    **of_each(torch, "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc sinc"),
    **of_each(torch, "floor ceil round trunc frac sign sgn signbit deg2rad rad2deg nan_to_num"),
    **of_each(torch, "relu sigmoid isnan isinf isfinite logical_not"),
    **of_each(F, "softplus silu gelu elu leaky_relu hardtanh relu6"),
    **{f"power {n}": lambda x, n=n: x**n for n in (0, 1, 3, 8, 11, -1, -2, 0.5, -0.5, 1.5)},
    "power of a number": lambda x: 2.5**x,
    "from a number": lambda x: 1 - x,
    "by zero": lambda x: 0 * x.log(),
    "clamp": lambda x: x.clamp(-1, 0.5),
    "clamp below": lambda x: x.clamp(min=0) + x.clamp_min(0.5),
    "clamp above": lambda x: x.clamp(max=1) + x.clamp_max(0),
    "root of a clamp": lambda x: x.clamp(min=0).sqrt(),
    "round to decimals": lambda x: x.round(decimals=1),
    "stand-ins": lambda x: (1 / x).nan_to_num(1, 2, 3),
    "sharp softplus": lambda x: F.softplus(x, 4, 2),
    "rough gelu": lambda x: F.gelu(x, approximate="tanh"),
    "detach": lambda x: x * x.detach(),
    "single": lambda x: x.float().double() - x,
    "whole": lambda x: 1 / x.nan_to_num().long().double(),
    "truth": lambda x: x.bool() * x,
}
BINARY = {
    **of_each(torch, "add sub mul div pow atan2 hypot maximum minimum fmod remainder copysign"),
    **of_each(torch, "lt le gt ge eq ne logical_and logical_or logical_xor logaddexp"),
    "floor_divide": lambda a, b: a.detach() // b.detach(),
    "floor mode": lambda a, b: a.div(b, rounding_mode="floor"),
    "trunc mode": lambda a, b: a.div(b, rounding_mode="trunc"),
    "alpha": lambda a, b: a.add(b, alpha=3) * a.sub(b, alpha=-2),
    "addcmul": lambda a, b: a.addcmul(a, b, value=2),
    "addcdiv": lambda a, b: a.addcdiv(a, b, value=-1),
    "lerp": lambda a, b: a.lerp(a * a, b) + a.lerp(b, 0.25),
    "where": lambda a, b: torch.where(a > b, a * a, b.sin()),
    "bits": lambda a, b: torch.where(((a > 0) & ~(b > 0)) | ((a < b) ^ (b < 1)), a, 2.0),
    "masked_fill": lambda a, b: a.masked_fill(b <= 0, 3),
    "clamp by tensors": lambda a, b: a.clamp(b, b + 1.5),
}
# Zeros of both signs, the ends of domains, the knees above, ties, and ordinary points.
POINTS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 0.3, -1.7, 6.0]


def place(x, size):
    return (x.detach().abs() * 2).long() % size


def written(x):
    y = torch.zeros(3, 3, dtype=x.dtype)
    y[0], y[1, 1:], y[2, 0] = x[2], x[0, :2] * 2, 4
    y.T[2] += x[1]
    y.diagonal().mul_(x[0, 0])
    y[2, 1:2].zero_()
    return y + torch.empty_like(x).fill_(2)


# Each takes a 3 x 3 matrix.
SHAPED = {
    **{
        f"{name} {dim}": lambda x, name=name, dim=dim: getattr(x, name)(**dim)
        for name in ("sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "var", "norm")
        for dim in ({}, {"dim": 0}, {"dim": -1, "keepdim": True})
    },
    **{f"norm {p}": lambda x, p=p: x.norm(p, dim=1) for p in (0, 1, 3, math.inf, -math.inf)},
    **{name: lambda x, f=name: getattr(x, f)(1) for name in ("cumsum", "cumprod", "logsumexp")},
    **{name: lambda x, f=name: getattr(x, f)(0) for name in ("softmax", "log_softmax", "flip")},
    **of_each(torch, "trace tril triu diag diag_embed max min"),
    "extremes with places": lambda x: torch.cat([*x.max(0), *x.min(1)]),
    "sum in integers": lambda x: (3 * x.detach()).sum(0, dtype=torch.int64) * x[0],
    "any and all": lambda x: torch.cat([(x > 0).any(0), (x >= 0).all(1)]) * x[0, 0],
    "normalize": lambda x: F.normalize(x + 0.25, dim=1),
    "products": lambda x: (x @ x.T + x[0] @ x[1]) @ x[2],
    "batched products": lambda x: torch.einsum("ij,ik,kl->il", x, x, x).baddbmm(x[None], x[None]),
    "linear": lambda x: F.linear(x, TABLE[:2, :3], TABLE[3, :2]),
    "addmv": lambda x: x[0].addmv(x, x[1], beta=2, alpha=-1),
    "outer": lambda x: x[0].outer(x[1]),
    # The offsets keep products from cancelling, where torch's fused rounding would leave a sign.
    "cross": lambda x: torch.ops.mlu.cross(x, x[:1] + TABLE[:1, :3], 1),
    "torch's cross": lambda x: torch.linalg.cross(x, x.T + TABLE[:3, :3], dim=0),
    "det": lambda x: torch.linalg.det(x + 0.3 * EYE),
    "inverse": lambda x: torch.linalg.inv(x + 1.3 * EYE.flip(0)),
    "solve": lambda x: torch.linalg.solve(x + 1.3 * EYE, x[0]),
    "views": lambda x: torch.cat([*x.T[1:].unbind(), x.flatten()[::2], x.diagonal(1)]),
    "moves": lambda x: torch.stack([x.roll(1, 0), x[:1].repeat(3, 1), x[[2, 0, 0]]]),
    "padding": lambda x: F.pad(torch.block_diag(x[:1], x[1:, :1]), (1, 0), value=2),
    "constant mask": lambda x: x[torch.eye(3) > 0] + x.take(torch.tensor([8, 0, 4])),
    "scatters": lambda x: x.scatter(1, torch.tensor([[2], [0]]), x[:2, :1]).index_fill(
        0, torch.tensor(2), 7
    ),
    "puts": lambda x: x.index_put((torch.tensor([1]),), x[0]).index_copy(
        1, torch.tensor([0]), x[:, 2:]
    ),
    "writes": written,
    "table": lambda x: x[0] * TABLE[place(x[1], 4), -1 - place(x[2], 5)],
    "rows of a table": lambda x: x[0, 0] * TABLE.T[:, place(x[1:], 4)],
    "parted indices": lambda x: x[0, 0] * TABLE.view(2, 2, 5)[place(x[0], 2), :, place(x[1], 5)],
    "own table": lambda x: x[0] * torch.arange(5.0, dtype=F64).index_select(0, place(x[1], 5)),
    "computed index": lambda x: x.gather(1, place(x[:2], 3)) + x[place(x[0, :2], 3)],
    "torch's part": lambda x: x @ torch.linalg.matrix_exp(-TABLE[1:, :3] / 9),
}


def matrices(count):
    """Zero, then matrices with many ties and zeros, then ordinary ones."""
    ties = torch.randint(-2, 3, (count, 3, 3)) / 2
    return torch.cat([0 * ties[:1], ties, torch.randn(count, 3, 3)]).double()


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_number(name):
    assert compared(UNARY[name], torch.tensor([*POINTS, math.nan], dtype=F64)[:, None])


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_numbers(name):
    pairs = torch.tensor(list(itertools.product(POINTS[:8], repeat=2)), dtype=F64)
    assert compared(lambda x: BINARY[name](x[:1], x[1:]), pairs)


@pytest.mark.parametrize("name", SHAPED)
def test_a_function_of_a_matrix(name):
    assert compared(SHAPED[name], matrices(2))


def test_every_rule_is_among_those_cases(monkeypatch):
    used, original = set(), tracing._Tracer._scalars
    monkeypatch.setattr(
        tracing._Tracer,
        "_scalars",
        lambda *a: used.add(a[2].replace("bitwise", "logical")) or original(*a),
    )
    pairs = [lambda x, f=f: f(x[0], x[1]) for f in BINARY.values()]
    for function in (*UNARY.values(), *pairs, *SHAPED.values()):
        tracing.trace(lambda x, f=function: [f(x)], [torch.rand(3, 3, dtype=F64)])
    # These two are primitives whose operators have other names.
    assert {*elementwise.RULES, *arrays.RULES, *indexing.RULES} - used == {"fabs", "rint"}


def random_program(seed):
    rng = random.Random(seed)
    # Rounding to float32 and singular matrices would magnify a last bit beyond any tolerance.
    kinds = [
        [f for name, f in cases.items() if name not in ("single", "inverse", "solve")]
        for cases in (UNARY, BINARY, SHAPED)
    ]
    steps = [(kind, rng.choice(kinds[kind]), rng.random(), rng.random()) for kind in [0, 1, 2] * 3]
    rng.shuffle(steps)

    def program(x):
        values = [x]
        for kind, function, *picks in steps:
            a, b = (values[int(pick * len(values))] for pick in picks)
            found = (function(a, b) if kind == 1 else function(a)).double().flatten()
            tame = found.nan_to_num(0.5, 1, -1).clamp(-8, 8)
            values.append(tame.repeat(9)[:9].view(3, 3))
        return sum(values[2:], values[1])[0]

    return program


@pytest.mark.parametrize("first", range(0, 30, 5))
def test_random_programs(first):
    functions = map(random_program, range(first, first + 5))
    assert sum(compared(function, matrices(2), 1e-8) for function in functions) > 200


def test_a_float32_comparison_is_with_the_rounded_number():
    rows = torch.tensor([[0.1], [0.7], [0.2]])
    compared(lambda x: torch.where((x <= 0.1) | (x >= 0.7), x, 3 * x), rows, 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 2 ** x.long(),
        lambda x: x.long().masked_fill(x > 0, 2.7),
        lambda x: x.long().select_scatter(x[0], 0, 1),
        lambda x: x.sum(dtype=torch.bool),
    ],
)
def test_integers_and_truths_keep_no_fraction(function):
    rows = torch.tensor([[1.5, -1.5], [-2.5, 3.0]], dtype=F64)
    assert compared(lambda x: x * function(x.detach()), rows)


def test_a_constant_that_is_written_later_counts_as_it_was():
    def function(x):
        weights = torch.ones(5, dtype=F64)
        first = TABLE[0] * weights
        weights += 1
        return x * first + TABLE[1] * weights

    assert compared(function, torch.randn(2, 5, dtype=F64))


def test_a_constant_has_the_default_dtype_of_the_moment():
    function, before = (lambda x: x * torch.tensor([0.1])), torch.get_default_dtype()
    try:
        for dtype in (torch.float32, F64):
            torch.set_default_dtype(dtype)
            assert compared(function, torch.ones(1, 1, dtype=F64))
    finally:
        torch.set_default_dtype(before)


def test_traces_that_differ_in_a_requirement_alone_are_two_programs():
    traced = tracing.trace(lambda x: [x > 0], [torch.ones(1, dtype=F64)])
    unchecked = programs._outline(traced)
    traced.table.require(traced.outputs[0].item())
    assert programs._outline(traced) != unchecked


def test_the_unused_side_of_a_where_has_no_part_in_the_derivative():
    rows = torch.tensor([[-1.0], [0.0], [4.0]], dtype=F64)
    slopes = compiled(lambda x: torch.where(x > 0, x.sqrt() + x.sqrt().log(), 2 * x), rows)[1]
    assert slopes.flatten().tolist() == [2, 2, 0.375]


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x: TABLE[0][x.long()], 5),
        (lambda x: TABLE[0][x.long()], math.nan),
        (lambda x: (x.long() * x.long() + 1).double(), 2**30),
        (lambda x: (x.int() + 2**30).double(), 2**30),
        (lambda x: torch.linalg.inv(x[None]), 0),
    ],
)
def test_what_torch_would_refuse_or_compute_otherwise_is_reported(function, bad):
    assert compiled(function, torch.tensor([[1], [2]], dtype=F64))[2]
    assert not compiled(function, torch.tensor([[1], [bad]], dtype=F64))[2]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def swallowing(x):
    try:
        return x * x[0].item()
    except Exception:
        return x


def detached_and_written(x):
    y = x + 1
    constant = y.detach()
    y += 1
    return constant


def read_and_written(x):
    gains = 2 * TABLE[0, :2]
    first = x * gains
    gains += 1
    return first * gains


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a number"),
        (swallowing, "reads a number"),
        (lambda x: torch.tensor(x.tolist()), "tolist"),
        (lambda x: torch.tensor([x[0], x[1]]), "uses tensor"),
        (lambda x: torch.from_numpy(np.asarray(x)), "__array__"),
        (lambda x: x * x.data, "uses data"),
        (lambda x: x * (x + 1).detach_(), "uses detach_"),
        (lambda x: x + torch.rand(2), "random"),
        (Reversed.apply, "autograd.Function"),
        (torch.no_grad()(torch.sin), "gradients off"),
        (lambda x: x[x > 0], "mask"),
        (lambda x: TABLE.add_(1)[0, :2] * x, "writes to a tensor from outside"),
        (detached_and_written, "detached"),
        (read_and_written, "as a table"),
        (lambda x: x.index_put((torch.tensor([0, 0]),), x, accumulate=True), "accumulate"),
        (lambda x: x.half(), "float16"),
        (torch.lgamma, "aten.lgamma"),
        (lambda x: x @ torch.ones(2, 5000, dtype=F64), "over 6,000"),
        (lambda x: x[2], "IndexError"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(function, reason):
    table, generator = TABLE.clone(), torch.get_rng_state()
    with pytest.raises(NotCompilable, match=reason):
        compiled(function, torch.ones(1, 2, dtype=F64))
    assert torch.equal(table, TABLE) and torch.equal(generator, torch.get_rng_state())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A folder of its own, a function that compiles as a new process would, and what LLVM built."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    built, emit = [], machine.llvm.TargetMachine.emit_object
    monkeypatch.setattr(
        machine.llvm.TargetMachine, "emit_object", lambda *a: built.append(1) or emit(*a)
    )

    def run(function=torch.sin):
        machine.compiled.cache_clear()
        # A new constant makes a new program, of the same code.
        scale, rows = 2 + random.random(), torch.ones(1, 1, dtype=F64)
        found = compiled(lambda x: function(x) * scale, rows)[0]
        assert found.item() == pytest.approx(function(rows).item() * scale)
        return len(built)

    return machine.folder(), run


def test_code_is_cached_on_disk_and_a_damaged_entry_is_compiled_again(cache):
    folder, run = cache
    assert (run(), run(), run(torch.exp)) == (1, 1, 2)
    first, second = folder.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[1][:-40])
    assert (run(), run(torch.exp), run(), run(torch.exp)) == (3, 4, 4, 4)


def test_a_cache_that_cannot_be_written_is_no_error(cache, monkeypatch):
    folder, run = cache
    folder.parent.write_text("a file where the folder should be")
    assert (run(), run()) == (1, 2)
    folder.parent.unlink()

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(machine.Path, "write_bytes", full)
    assert (run(), run()) == (3, 4) and not list(folder.iterdir())


def test_the_cache_does_not_grow_without_bound(cache, monkeypatch):
    folder, run = cache
    monkeypatch.setattr(machine, "_MOST_ENTRIES", 2)
    for function in (torch.sin, torch.exp, torch.tanh, torch.atan):
        run(function)
    assert len(list(folder.iterdir())) == 2
