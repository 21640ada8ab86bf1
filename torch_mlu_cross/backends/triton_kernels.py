"""The Triton kernels. They have run in the interpreter and been compiled, and never run on a GPU.

In both, neighbouring lanes touch neighbouring addresses. 16-bit types are computed in float32.
If CAPPED, there are fewer programs than blocks, and they take the blocks in turn. Otherwise the
loop's length is constant: under NumPy 2.4 the interpreter of Triton 3.5 can run no other loop.

The integer parameters must have no annotation. Triton reads `int` as 32 bits, where it would
otherwise widen a large value, and make a stride of 1 a constant, which allows vector loads.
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
def _turns(count, BLOCK: tl.constexpr) -> tl.tensor:
    """How many blocks this program has. `count + BLOCK - 1` could overflow 32 bits."""
    return ((count - 1) // BLOCK - tl.program_id(0)) // tl.num_programs(0) + 1


@triton.jit
def _cross_at(a, b, out, a_across, b_across, out_across, inside) -> None:
    """The vectors whose first components these point to."""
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


@triton.jit
def packed(a, b, out, count, STEP: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Dense (group, 3, STEP) with a small step. A lane makes one of the `count` output elements.

    A lane for each vector would store to every third run of STEP elements.
    """
    lane = tl.arange(0, BLOCK)
    for turn in range(_turns(count, BLOCK) if CAPPED else 1):
        start = (tl.program_id(0) + turn * tl.num_programs(0)).to(tl.int64) * BLOCK
        inside = lane < count - start
        component = ((start % (3 * STEP)).to(tl.int32) + lane) // STEP % 3
        after = lane + tl.where(component == 2, -2 * STEP, STEP)
        before = lane + tl.where(component == 0, 2 * STEP, -STEP)
        first = _load(a + start + after, inside) * _load(b + start + before, inside)
        second = _load(a + start + before, inside) * _load(b + start + after, inside)
        tl.store(out + start + lane, (first - second).to(out.dtype.element_ty), mask=inside)


@triton.jit
def strided(
    a, b, out, count,
    a_across, b_across, out_across,
    size0, a0, b0, out0,
    size1, a1, b1, out1,
    size2, a2, b2, out2,
    size3, a3, b3, out3,
    RANK: tl.constexpr, WIDE: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Any strides, on RANK batch axes from the innermost. A lane makes one of the `count` vectors.

    Offsets are 32-bit, for the sake of the divisions, unless WIDE.
    """
    for turn in range(_turns(count, BLOCK) if CAPPED else 1):
        block = tl.program_id(0) + turn * tl.num_programs(0)
        if WIDE:
            block = block.to(tl.int64)
        rest = block * BLOCK + tl.arange(0, BLOCK)
        inside = rest < count
        index = rest % size0 if RANK > 1 else rest
        at_a, at_b, at_out = a + index * a0, b + index * b0, out + index * out0
        if RANK > 1:
            rest = rest // size0
            index = rest % size1 if RANK > 2 else rest
            at_a, at_b, at_out = at_a + index * a1, at_b + index * b1, at_out + index * out1
        if RANK > 2:
            rest = rest // size1
            index = rest % size2 if RANK > 3 else rest
            at_a, at_b, at_out = at_a + index * a2, at_b + index * b2, at_out + index * out2
        if RANK > 3:
            index = rest // size2
            at_a, at_b, at_out = at_a + index * a3, at_b + index * b3, at_out + index * out3
        _cross_at(at_a, at_b, at_out, a_across, b_across, out_across, inside)


VERSION = triton.__version__
# TRITON_INTERPRET is read as a kernel is defined.
INTERPRETED = not isinstance(packed, triton.runtime.JITFunction)
