"""Turns shapes and strides into the loops of the CPU kernel.

The batch axes are merged where strides allow. One of them is the *run*, which the kernel walks
in vector-sized blocks of rows; the others are outer loops. A long run is cut into tiles, which
become one more outer loop, so threads can share any shape. Every triple here is (a, b, out).
"""

import functools
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ..axes import Axis, Ints, merged_batch_axes

# How an operand's rows lie along the run.
PACKED = "packed"  # whole (3, step) groups, back to back, as in (N, 3) and (N, 3, 2)
PLANAR = "planar"  # each component is contiguous, as in (3, N)
REPEATED = "repeated"  # one vector serves every row
STRIDED = "strided"  # anything else

# The header of `Plan.table`. An outer loop, innermost first, follows as its size and its strides.
RUN_LENGTH, RUN_STRIDES, COMPONENT_STRIDES, TILE_LOOP, LOOP_COUNT, LOOPS = 0, 1, 4, 7, 8, 9

# Rows in a tile: few enough that neighbouring runs over the same lines find them in cache.
TILE = 1024

VECTOR_BYTES = 64
# Less work than this is not worth waking a second thread for.
_VECTORS_PER_THREAD = 16384


class Block(NamedTuple):
    """What the kernel does in one go: `rows` rows of `step` vectors each."""

    rows: int
    step: int
    access: tuple[str, ...]


class Plan(NamedTuple):
    """`runs` pieces of work, of which a thread takes at least `grain`. Strides are in bytes."""

    block: Block
    runs: int
    grain: int
    table: "array[int]"


@functools.lru_cache(maxsize=256)
def plan(shape: Ints, dim: int, strides: tuple[Ints, ...], itemsize: int) -> Plan:
    """Plan a product of non-empty `shape`, given each operand's strides in elements."""
    components = tuple(operand[dim] for operand in strides)
    axes = merged_batch_axes(shape, dim, strides)
    lanes = VECTOR_BYTES // itemsize
    step = _packed_step(axes, components, lanes)
    if step > 1:
        axes.pop()
    position = len(axes) - 1 if step > 1 else _best_run(axes)
    run = axes[position]

    access = tuple(_access(*pair, step) for pair in zip(run.strides, components, strict=True))
    if step > 1:
        # With a step of 3 or 6, a block three times as long holds whole rows with no lane to spare.
        # Only interleaved arithmetic can use one, and for other steps it is too long to be faster.
        longer = step in (3, 6) and stays_interleaved(access, itemsize)
        rows = (3 if longer else 1) * lanes // step
    elif run.size >= lanes and STRIDED not in access:
        rows = lanes
    else:
        rows = 8

    axes[position] = Axis(-(-run.size // TILE), tuple(TILE * s for s in run.strides))
    loops = [(index, axis) for index, axis in enumerate(axes) if axis.size > 1][::-1]
    tile_loop = next((n for n, (index, _) in enumerate(loops) if index == position), -1)
    table = [run.size, *(itemsize * s for s in run.strides + components), tile_loop, len(loops)]
    for _, axis in loops:
        table += [axis.size, *(itemsize * s for s in axis.strides)]
    return Plan(
        Block(rows, step, access),
        runs=math.prod(axis.size for axis in axes),
        grain=-(-_VECTORS_PER_THREAD // (min(run.size, TILE) * step)),
        table=array("q", table),
    )


def stays_interleaved(access: Sequence[str], itemsize: int) -> bool:
    """Whether the kernel computes without separating the components.

    That takes 12 shuffles and not 18, but would convert each 16-bit float twice.
    """
    return itemsize > 2 and set(access) == {PACKED}


def is_free_of_overlap(shape: Ints, strides: Ints) -> bool:
    """Whether the strides prove that no two elements share an address."""
    extent = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < extent:
            return False
        extent += stride * (size - 1)
    return True


def _packed_step(axes: list[Axis], components: Ints, lanes: int) -> int:
    """The step if all operands end in dense (rows, 3, step) with a small step, otherwise 1."""
    step = axes[-1].size
    if len(axes) < 2 or step > lanes:
        return 1
    found = (axes[-2].strides, components, axes[-1].strides)
    return step if found == ((3 * step,) * 3, (step,) * 3, (1,) * 3) else 1


def _best_run(axes: list[Axis]) -> int:
    """The innermost axis that fills a block, or else the longest."""
    return max(range(len(axes)), key=lambda index: (min(axes[index].size, 8), index))


def _access(row_stride: int, component_stride: int, step: int) -> str:
    if (row_stride, component_stride) == (3 * step, step):
        return PACKED
    return {0: REPEATED, 1: PLANAR}.get(row_stride, STRIDED)
