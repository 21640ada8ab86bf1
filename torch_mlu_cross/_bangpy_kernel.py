"""The cross product in BANGPy 2 TCP Script. It has run on `bangpy_sim`, and never on a card.

BANGPy parses this class instead of running it, and accepts only a subset of Python: no module
constants, `while`, `break`, early `return` or built-ins but `range`. A slice that is reshaped has
its length written as the product of the new extents, for the compiler's shape check. The kernel
checks nothing, so call it through `backends.bangpy_host`.
"""

import bangpy
from bangpy.script import tcp, ty


class Cross:
    """`out = a x b` on flat, dense (group, 3, step) data of `length` elements.

    Each core streams tiles through nine double-buffered NRAM buffers, one for each component of
    a, b and the result c. They are allocated in threes, so that a tile can be filled in two ways:

    - A long step is loaded by strided copies, one buffer for each component.
    - A short step would make those copies tiny. Whole groups are loaded as they lie, across three
      buffers, and two transposes sort them into components.
    """

    def __init__(self, dtype: ty.string) -> None:
        self.dtype = dtype
        self.itemsize = bangpy.common.dtypes.DType(dtype).bytes
        # Elements in 64 bytes: a line of the bus, and the alignment of a transpose's extents.
        self.line = 64 // self.itemsize
        # Arithmetic takes multiples of 128 bytes.
        self.vector = 128 // self.itemsize
        self.reserved_bytes = 30 * 1024
        # With this many groups for each task, one group more unbalances them by under 7%.
        self.groups_to_share_whole = 16

    def main(
        self,
        a_handle: ty.handle,
        b_handle: ty.handle,
        out_handle: ty.handle,
        length: ty.int32,
        group: ty.int32,
        step: ty.int32,
    ) -> None:
        self.a = tcp.match_buffer(a_handle, [length], dtype=self.dtype)
        self.b = tcp.match_buffer(b_handle, [length], dtype=self.dtype)
        self.out = tcp.match_buffer(out_handle, [length], dtype=self.dtype)
        target = tcp.target()
        self.group = group
        self.step = step
        # Elements in one buffer: 27,392 bytes at 512 KiB of NRAM, and 41,984 at 768 KiB.
        self.size = (target.nram_size - self.reserved_bytes) // (18 * 128) * self.vector
        # The transposes sort this many groups at a time, which must fit in three buffers.
        self.batch = self.line * self.line
        self.short_step = self.size // self.batch

        for cluster in tcp.thread_binding(0, target.cluster_num, thread="blockIdx.x"):
            for core in tcp.thread_binding(0, target.core_num, thread="threadIdx.x"):
                tasks = target.cluster_num * target.core_num
                task = cluster * target.core_num + core
                # Tasks share whole groups. Where those are few and long, they share lines.
                unit = step
                if step > self.short_step and group < self.groups_to_share_whole * tasks:
                    unit = self.line
                begin = self.first_vector(task, tasks, unit)
                end = self.first_vector(task + 1, tasks, unit)
                self.cross_vectors(begin, end)

    def first_vector(self, task: ty.int32, tasks: ty.int32, unit: ty.int32) -> ty.int32:
        # Where a task's share starts. Units that do not divide evenly go to the first tasks.
        vectors = self.group * self.step
        units = (vectors + unit - 1) // unit
        return tcp.min(vectors, (units // tasks * task + tcp.min(task, units % tasks)) * unit)

    def cross_vectors(self, begin: ty.int32, end: ty.int32) -> None:
        # A share is the end of one group, then whole groups, then the start of another.
        whole_begin = tcp.min(end, tcp.round_up(begin, self.step))
        whole_end = tcp.max(whole_begin, tcp.round_down(end, self.step))
        for part in range(3):
            first = begin
            count = whole_begin - begin
            if part == 1:
                first = whole_begin
                count = whole_end - whole_begin
            elif part == 2:
                first = whole_end
                count = end - whole_end
            if count > 0:
                columns = tcp.min(count, self.step)
                self.cross_rectangle(
                    first // self.step, count // columns, first % self.step, columns
                )

    def cross_rectangle(
        self, top: ty.int32, groups: ty.int32, left: ty.int32, columns: ty.int32
    ) -> None:
        # The pipeline, over tiles of `groups` groups from `top` and `columns` columns from `left`.
        tile_columns = tcp.min(columns, self.size)
        tile_groups = self.size // tile_columns
        if self.step <= self.short_step:
            tile_groups = tcp.round_down(tile_groups, self.batch)
        across = (columns + tile_columns - 1) // tile_columns
        down = (groups + tile_groups - 1) // tile_groups

        for i in range(down * across, pipeline=True):
            a = tcp.alloc_buffer([3 * self.size], dtype=self.dtype, scope="nram")
            b = tcp.alloc_buffer([3 * self.size], dtype=self.dtype, scope="nram")
            c = tcp.alloc_buffer([3 * self.size], dtype=self.dtype, scope="nram")
            # The stages overlap, so all that they share is a function of `i`.
            row = top + i // across * tile_groups
            column = left + i % across * tile_columns
            height = tcp.min(tile_groups, top + groups - row)
            width = tcp.min(tile_columns, left + columns - column)
            with tcp.block("data_copy"):
                self.load(a, self.a, row, height, column, width)
                self.load(b, self.b, row, height, column, width)
            with tcp.block("compute"):
                if self.step <= self.short_step:
                    self.cross_interleaved(a, b, c, tcp.round_up(height, self.batch))
                else:
                    self.cross_planar(a, b, c, self.size, tcp.round_up(height * width, self.vector))
            with tcp.block("data_copy"):
                self.store(c, row, height, column, width)

    def load(
        self,
        tile: ty.Buffer("nram"),
        source: ty.Buffer,
        row: ty.int32,
        height: ty.int32,
        column: ty.int32,
        width: ty.int32,
    ) -> None:
        if self.step <= self.short_step:
            start = row * 3 * width
            tcp.memcpy(tile[0 : height * 3 * width], source[start : start + height * 3 * width])
        else:
            rows = source[0 : 3 * self.group * self.step].reshape((3 * self.group, self.step))
            for k in range(3):
                component = tile[k * self.size : (k + 1) * self.size]
                tcp.memcpy(
                    component[0 : height * width].reshape((height, width)),
                    rows[3 * row + k : 3 * (row + height) : 3, column : column + width],
                )

    def store(
        self,
        tile: ty.Buffer("nram"),
        row: ty.int32,
        height: ty.int32,
        column: ty.int32,
        width: ty.int32,
    ) -> None:
        if self.step <= self.short_step:
            start = row * 3 * width
            tcp.memcpy(self.out[start : start + height * 3 * width], tile[0 : height * 3 * width])
        else:
            rows = self.out[0 : 3 * self.group * self.step].reshape((3 * self.group, self.step))
            for k in range(3):
                component = tile[k * self.size : (k + 1) * self.size]
                tcp.memcpy(
                    rows[3 * row + k : 3 * (row + height) : 3, column : column + width],
                    component[0 : height * width].reshape((height, width)),
                )

    def cross_interleaved(
        self, a: ty.Buffer("nram"), b: ty.Buffer("nram"), c: ty.Buffer("nram"), groups: ty.int32
    ) -> None:
        # With a group's number written (l, m), l below `line`, a tile is indexed (l, m, 3, step).
        # One transpose makes that (m, 3, step, l), and the next (3, step, l, m): three planes.
        # `c` is free as scratch until the product, and `a` after it.
        m = groups // self.line
        self.transpose(c, a, self.line, m * 3 * self.step)
        self.transpose(a, c, m, 3 * self.step * self.line)
        self.transpose(c, b, self.line, m * 3 * self.step)
        self.transpose(b, c, m, 3 * self.step * self.line)
        self.cross_planar(a, b, c, groups * self.step, groups * self.step)
        self.transpose(a, c, 3 * self.step * self.line, m)
        self.transpose(c, a, m * 3 * self.step, self.line)

    def transpose(
        self, result: ty.Buffer("nram"), source: ty.Buffer("nram"), m: ty.int32, n: ty.int32
    ) -> None:
        tcp.transpose(result[0 : n * m].reshape((n, m)), source[0 : m * n].reshape((m, n)))

    def cross_planar(
        self,
        a: ty.Buffer("nram"),
        b: ty.Buffer("nram"),
        c: ty.Buffer("nram"),
        pitch: ty.int32,
        count: ty.int32,
    ) -> None:
        # Component k is `count` elements from k * pitch. Lanes past the tile's end hold rubbish,
        # which is never stored. The second products overwrite `a`, so no tenth buffer is needed.
        for k in range(3):
            own = k * pitch
            after = (k + 1) % 3 * pitch
            before = (k + 2) % 3 * pitch
            tcp.multiply(c[own : own + count], a[after : after + count], b[before : before + count])
        for k in range(3):
            own = k * pitch
            after = (k + 1) % 3 * pitch
            before = (k + 2) % 3 * pitch
            second = a[before : before + count]
            tcp.multiply(second, second, b[after : after + count])
            tcp.subtract(c[own : own + count], c[own : own + count], second)
