"""The cross product in BANGPy 2 TCP Script. It has run on `bangpy_sim`, and never on a card.

BANGPy parses this class instead of running it, so it keeps to what public kernels are seen to do:
no module constants, `while`, `break`, `return` or built-ins but `range`; helpers above their
callers; and every copy written out in its block. A slice that is reshaped has its length written
as the product of the new extents, for the compiler's shape check. The kernel checks nothing, so
call it through `backends.bangpy_host`.
"""

from bangpy.common.dtypes import DType
from bangpy.script import tcp, ty


class Cross:
    """`out = a x b` on flat, dense (group, 3, step) data of `length` elements.

    Each core streams tiles through nine double-buffered NRAM buffers, one for each component of
    a, b and the result c. They are allocated in threes, so that a tile can be filled in three ways:

    - A long step is loaded by strided copies, one buffer for each component.
    - A middling step would make those copies short. Whole groups are loaded in long rows, and one
      transpose lines up the components of groups from different rows.
    - A short step would then make the arithmetic short. A second transpose joins each component
      of the whole tile.
    """

    def __init__(self, dtype: ty.string) -> None:
        self.dtype = dtype
        self.itemsize = DType(dtype).bytes
        # Elements in 64 bytes: a line of the bus, and the alignment of a transpose's extents.
        self.line = 64 // self.itemsize
        # Arithmetic takes multiples of 128 bytes.
        self.vector = 128 // self.itemsize
        self.reserved_bytes = 30 * 1024
        # With this many groups for each task, one group more unbalances them by under 7%.
        self.groups_to_share_whole = 16

    def transpose(
        self, result: ty.Buffer("nram"), source: ty.Buffer("nram"), m: ty.int32, n: ty.int32
    ) -> None:
        tcp.transpose(result[0 : n * m].reshape((n, m)), source[0 : m * n].reshape((m, n)))

    def cross_planes(
        self,
        c: ty.Buffer("nram"),
        a: ty.Buffer("nram"),
        b: ty.Buffer("nram"),
        x: ty.int32,
        pitch: ty.int32,
        count: ty.int32,
    ) -> None:
        # The components are `count` elements each, `pitch` apart from `x` on. Rounded up to `n`,
        # one may run a line into the next, so those of `c` are written in ascending order. Lanes
        # that hold rubbish are never stored. The second products go behind `cy` and over `ay`,
        # so no tenth buffer is needed.
        n = tcp.round_up(count, self.vector)
        y = x + pitch
        z = y + pitch
        spare = c[y + n : y + n + n]
        cx = c[x : x + n]
        tcp.multiply(cx, a[y : y + n], b[z : z + n])
        tcp.multiply(spare, a[z : z + n], b[y : y + n])
        tcp.subtract(cx, cx, spare)
        cy = c[y : y + n]
        tcp.multiply(cy, a[z : z + n], b[x : x + n])
        tcp.multiply(spare, a[x : x + n], b[z : z + n])
        tcp.subtract(cy, cy, spare)
        cz = c[z : z + n]
        ay = a[y : y + n]
        tcp.multiply(cz, a[x : x + n], b[y : y + n])
        tcp.multiply(ay, ay, b[x : x + n])
        tcp.subtract(cz, cz, ay)

    def cross_rows(
        self,
        c: ty.Buffer("nram"),
        a: ty.Buffer("nram"),
        b: ty.Buffer("nram"),
        m: ty.int32,
        pitch: ty.int32,
    ) -> None:
        # A tile is `line` rows, `pitch` apart, of `m` groups: (line, m, 3, step). Transposed it is
        # (m, 3, step, line), where a component is a whole number of lines. Each transpose frees
        # the buffer that the next one fills.
        plane = self.step * self.line
        self.transpose(c, b, self.line, pitch)
        self.transpose(b, a, self.line, pitch)
        if self.step <= self.short_step:
            # Here `m` is a multiple of `line`, so the tile can go on to (3, step, line, m).
            self.transpose(a, b, m, 3 * plane)
            self.transpose(b, c, m, 3 * plane)
            self.cross_planes(c, a, b, 0, m * plane, m * plane)
            self.transpose(a, c, 3 * plane, m)
        else:
            for j in range(m):
                self.cross_planes(a, b, c, j * 3 * plane, plane, plane)
        self.transpose(c, a, pitch, self.line)

    def cross_rectangle(
        self, top: ty.int32, groups: ty.int32, left: ty.int32, columns: ty.int32
    ) -> None:
        # The pipeline, over tiles of `groups` groups from `top` and `columns` columns from `left`.
        step = self.step
        tile_columns = tcp.min(columns, self.size)
        tile_groups = self.size // tile_columns
        # A tile is either three planes, or rows that each have a multiple of `unit` groups.
        planar = 0
        unit = 1
        if step <= self.short_step:
            unit = self.line
            tile_groups = tcp.round_down(tile_groups, self.line * self.line)
        elif columns == step and 3 * step <= self.longest_row:
            tile_groups = self.longest_row // (3 * step) * self.line
        else:
            planar = 1
        across = (columns + tile_columns - 1) // tile_columns
        down = (groups + tile_groups - 1) // tile_groups
        a_groups = self.a[0 : self.group * 3 * step].reshape((self.group, 3 * step))
        b_groups = self.b[0 : self.group * 3 * step].reshape((self.group, 3 * step))
        out_groups = self.out[0 : self.group * 3 * step].reshape((self.group, 3 * step))

        for i in range(down * across, pipeline=True):
            a = tcp.alloc_buffer([3 * self.size], dtype=self.dtype, scope="nram")
            b = tcp.alloc_buffer([3 * self.size], dtype=self.dtype, scope="nram")
            c = tcp.alloc_buffer([3 * self.size], dtype=self.dtype, scope="nram")
            # The stages overlap, so all that they share is a function of `i`.
            first = top + i // across * tile_groups
            height = tcp.min(tile_groups, top + groups - first)
            # Planes: the components start at columns x, y and z, and fill a buffer each.
            x = left + i % across * tile_columns
            y = x + step
            z = y + step
            width = tcp.min(tile_columns, left + columns - x)
            # Rows: `padded` of them go by a strided copy, and the `rest` of the tile by a plain
            # one. That is part of a row or, where rows need no padding, everything.
            m = (height + self.line * unit - 1) // (self.line * unit) * unit
            row = m * 3 * step
            pitch = tcp.round_up(row, self.line)
            padded = height // m if row < pitch else 0
            start = first * 3 * step
            middle = start + padded * row
            rest = height * 3 * step - padded * row

            with tcp.block("data_copy"):
                if planar == 1:
                    tcp.memcpy(
                        a[0 : height * width].reshape((height, width)),
                        a_groups[first : first + height, x : x + width],
                    )
                    tcp.memcpy(
                        a[self.size : self.size + height * width].reshape((height, width)),
                        a_groups[first : first + height, y : y + width],
                    )
                    tcp.memcpy(
                        a[2 * self.size : 2 * self.size + height * width].reshape((height, width)),
                        a_groups[first : first + height, z : z + width],
                    )
                    tcp.memcpy(
                        b[0 : height * width].reshape((height, width)),
                        b_groups[first : first + height, x : x + width],
                    )
                    tcp.memcpy(
                        b[self.size : self.size + height * width].reshape((height, width)),
                        b_groups[first : first + height, y : y + width],
                    )
                    tcp.memcpy(
                        b[2 * self.size : 2 * self.size + height * width].reshape((height, width)),
                        b_groups[first : first + height, z : z + width],
                    )
                else:
                    if padded > 0:
                        tcp.memcpy(
                            a[0 : padded * pitch].reshape((padded, pitch))[0:padded, 0:row],
                            self.a[start : start + padded * row].reshape((padded, row)),
                        )
                        tcp.memcpy(
                            b[0 : padded * pitch].reshape((padded, pitch))[0:padded, 0:row],
                            self.b[start : start + padded * row].reshape((padded, row)),
                        )
                    if rest > 0:
                        tcp.memcpy(
                            a[padded * pitch : padded * pitch + rest],
                            self.a[middle : middle + rest],
                        )
                        tcp.memcpy(
                            b[padded * pitch : padded * pitch + rest],
                            self.b[middle : middle + rest],
                        )
            with tcp.block("compute"):
                if planar == 1:
                    self.cross_planes(c, a, b, 0, self.size, height * width)
                else:
                    self.cross_rows(c, a, b, m, pitch)
            with tcp.block("data_copy"):
                if planar == 1:
                    tcp.memcpy(
                        out_groups[first : first + height, x : x + width],
                        c[0 : height * width].reshape((height, width)),
                    )
                    tcp.memcpy(
                        out_groups[first : first + height, y : y + width],
                        c[self.size : self.size + height * width].reshape((height, width)),
                    )
                    tcp.memcpy(
                        out_groups[first : first + height, z : z + width],
                        c[2 * self.size : 2 * self.size + height * width].reshape((height, width)),
                    )
                else:
                    if padded > 0:
                        tcp.memcpy(
                            self.out[start : start + padded * row].reshape((padded, row)),
                            c[0 : padded * pitch].reshape((padded, pitch))[0:padded, 0:row],
                        )
                    if rest > 0:
                        tcp.memcpy(
                            self.out[middle : middle + rest],
                            c[padded * pitch : padded * pitch + rest],
                        )

    def cross_vectors(self, begin: ty.int32, end: ty.int32) -> None:
        # A share is the end of one group, then whole groups, then the start of another.
        whole_begin = tcp.min(end, (begin + self.step - 1) // self.step * self.step)
        whole_end = tcp.max(whole_begin, end // self.step * self.step)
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
        # Two transposes sort line * line groups at a time, which must fit in three buffers.
        self.short_step = self.size // (self.line * self.line)
        # One takes `line` rows, and `cross_planes` may need two lines behind the last group.
        self.longest_row = tcp.round_down(3 * self.size // self.line - 2, self.line)

        for cluster in tcp.thread_binding(0, target.cluster_num, thread="blockIdx.x"):
            for core in tcp.thread_binding(0, target.core_num, thread="threadIdx.x"):
                tasks = target.cluster_num * target.core_num
                task = cluster * target.core_num + core
                # Tasks share whole groups. Where those are few and long, they share lines.
                unit = step
                if step > self.short_step and group < self.groups_to_share_whole * tasks:
                    unit = self.line
                # Units that do not divide evenly go to the first tasks.
                units = (group * step + unit - 1) // unit
                begin = units // tasks * task + tcp.min(task, units % tasks)
                end = units // tasks * (task + 1) + tcp.min(task + 1, units % tasks)
                self.cross_vectors(
                    tcp.min(begin * unit, group * step), tcp.min(end * unit, group * step)
                )
