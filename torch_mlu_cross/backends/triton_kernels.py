"""The Triton kernels. They have run in the interpreter and been compiled, and never run on a GPU.

In both, neighbouring lanes touch neighbouring addresses. 16-bit types are computed in float32.
"""

import triton
import triton.language as tl


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask=inside, other=0.0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def packed(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, count: int, STEP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Dense (group, 3, STEP) with a small step. A lane makes one of the `count` output elements.

    A lane for each vector would store to every third run of STEP elements.
    """
    start = tl.program_id(0).to(tl.int64) * BLOCK
    lane = tl.arange(0, BLOCK)
    inside = lane < count - start
    component = ((start % (3 * STEP)).to(tl.int32) + lane) // STEP % 3
    after = lane + tl.where(component == 2, -2 * STEP, STEP)
    before = lane + tl.where(component == 0, 2 * STEP, -STEP)
    first = _load(a + start + after, inside) * _load(b + start + before, inside)
    second = _load(a + start + before, inside) * _load(b + start + after, inside)
    tl.store(out + start + lane, (first - second).to(out.dtype.element_ty), mask=inside)


@triton.jit
def strided(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, count: int,
    a_across: int, b_across: int, out_across: int,
    size0: int, a0: int, b0: int, out0: int,
    size1: int, a1: int, b1: int, out1: int,
    size2: int, a2: int, b2: int, out2: int,
    size3: int, a3: int, b3: int, out3: int,
    RANK: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Any strides, on RANK batch axes from the innermost. A lane makes one of the `count` vectors.

    Offsets are 32-bit, for the sake of the divisions, unless WIDE.
    """
    block = tl.program_id(0)
    if WIDE:
        block = block.to(tl.int64)
    rest = block * BLOCK + tl.arange(0, BLOCK)
    inside = rest < count
    index = rest % size0 if RANK > 1 else rest
    a, b, out = a + index * a0, b + index * b0, out + index * out0
    if RANK > 1:
        rest = rest // size0
        index = rest % size1 if RANK > 2 else rest
        a, b, out = a + index * a1, b + index * b1, out + index * out1
    if RANK > 2:
        rest = rest // size1
        index = rest % size2 if RANK > 3 else rest
        a, b, out = a + index * a2, b + index * b2, out + index * out2
    if RANK > 3:
        index = rest // size2
        a, b, out = a + index * a3, b + index * b3, out + index * out3

    # A stride is added twice and never doubled, which could overflow 32 bits.
    ax, ay, az = (
        _load(a, inside),
        _load(a + a_across, inside),
        _load(a + a_across + a_across, inside),
    )
    bx, by, bz = (
        _load(b, inside),
        _load(b + b_across, inside),
        _load(b + b_across + b_across, inside),
    )
    stored: tl.constexpr = out.dtype.element_ty
    tl.store(out, (ay * bz - az * by).to(stored), mask=inside)
    tl.store(out + out_across, (az * bx - ax * bz).to(stored), mask=inside)
    tl.store(out + out_across + out_across, (ax * by - ay * bx).to(stored), mask=inside)


VERSION = triton.__version__
# TRITON_INTERPRET is read as a kernel is defined.
INTERPRETED = not isinstance(packed, triton.runtime.JITFunction)
