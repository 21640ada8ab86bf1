"""Memory for records, with transactions.

Whoever changes something that outlives an update first calls `remember` on it. `finish` then either
puts all of that back and frees what was allocated, or frees what was released. Freed blocks are used
again and never returned, so a steady run touches no new page.
"""

import ctypes
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..sparse.compiled import helper, inlined, kernel
from ..sparse.emitter import Code
from .records import Record, Words, at, copy, words

# Blocks come in sizes that grow by a quarter, and are cut from slabs of at least this many words.
SIZE_CLASSES, _SLAB = 128, 2**15
# A block has two words before it: its size class, and the transaction that allocated it.
_CLASS, _BORN = -2, -1
_REALLOCATE = "torch_mlu_cross_reallocate"
llvmlite.binding.add_symbol(
    _REALLOCATE, ctypes.cast(ctypes.pythonapi.PyMem_RawRealloc, ctypes.c_void_p).value
)
free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("PyMem_RawFree", ctypes.pythonapi))


class Stack(Record):
    items: Words
    count: int
    capacity: int


class Memory(Record):
    """
    Attributes:
        transaction: its number. It is never repeated, so a record can use it as a mark.
        unused: for each size class the first of a list of free blocks.
        log: the old words, each run followed by its address and its length.
    """

    transaction: int
    unused: Words
    slab: int
    slab_words: int
    slabs: Stack
    log: Stack
    born: Stack
    released: Stack


@intrinsic
def _reallocate(context: Any, old: Any, size: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        first = builder.inttoptr(values[0], ir.IntType(8).as_pointer())
        new = Code(builder).call(_REALLOCATE, first.type, first, values[1])
        return builder.ptrtoint(new.ir, ir.IntType(64))

    return types.int64(types.int64, types.int64), emit


@inlined
def reserve(stack: Stack, count: int) -> Words:
    """Room for `count` items in all. Pointers into the stack are stale afterwards."""
    if count > stack.capacity:
        items = _reallocate(words(stack.address)[0], 16 * count)
        if not items:
            raise MemoryError
        stack.items, stack.capacity = words(items), 2 * count
    return stack.items


@inlined
def push(stack: Stack, item: int) -> None:
    reserve(stack, stack.count + 1)[stack.count] = item
    stack.count += 1


@inlined
def remember(memory: Memory, address: int, count: int) -> None:
    log = memory.log
    end = log.count + count
    items = reserve(log, end + 2)
    copy(words(log.address)[0] + 8 * log.count, address, count)
    items[end], items[end + 1], log.count = address, count, end + 2


@helper
def allocate(memory: Memory, count: int) -> int:
    """The address of so many words, which hold anything."""
    size_class, size = 0, 8
    while size < count:
        size_class, size = size_class + 1, size + (size >> 2)
    reserve(memory.born, memory.born.count + 1)
    block = memory.unused[size_class]
    if block:
        memory.unused[size_class] = words(block)[0]
    else:
        if memory.slab_words < size + 2:
            slabs, length = reserve(memory.slabs, memory.slabs.count + 1), max(_SLAB, 2 * size + 4)
            slabs[memory.slabs.count] = slab = _reallocate(0, 8 * length)
            if not slab:
                raise MemoryError
            memory.slabs.count += 1
            memory.slab, memory.slab_words = slab, length
        block = memory.slab + 16
        memory.slab += 8 * (size + 2)
        memory.slab_words -= size + 2
        words(block)[_CLASS], words(block)[_BORN] = size_class, 0
    if words(block)[_BORN] != -memory.transaction:
        memory.born.items[memory.born.count] = block
        memory.born.count += 1
    words(block)[_BORN] = memory.transaction
    return block


@inlined
def discard(memory: Memory, block: int) -> None:
    """Release a block of which nothing was remembered. A new one can be used again at once."""
    if words(block)[_BORN] == memory.transaction:
        _free(memory, block)
        words(block)[_BORN] = -memory.transaction
    else:
        push(memory.released, block)


@inlined
def _free(memory: Memory, block: int) -> None:
    size_class = words(block)[_CLASS]
    words(block)[0], memory.unused[size_class] = memory.unused[size_class], block


@kernel
def finish(address: int, keep: bool) -> None:
    """End a transaction, and begin the next. To call it twice does no harm."""
    memory = at(Memory, address)
    log, end = memory.log.items, 0 if keep else memory.log.count
    while end:
        target, count = log[end - 2], log[end - 1]
        end -= count + 2
        copy(target, words(memory.log.address)[0] + 8 * end, count)
    blocks = memory.released if keep else memory.born
    for k in range(blocks.count):
        if words(blocks.items[k])[_BORN] != -memory.transaction:
            _free(memory, blocks.items[k])
    memory.log.count = memory.born.count = memory.released.count = 0
    memory.transaction += 1
