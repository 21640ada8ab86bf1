"""The GDRAM traffic of the kernel's original design, as a baseline for `bangpy_traffic.py`.

It shares out whole groups only, and moves every component by a strided copy. It copies `a` to the
output instead of multiplying, since only its copies are counted.
"""

from bangpy.script import tcp, ty


class GroupSharing:
    def __init__(self, dtype: ty.string, size: ty.int32) -> None:
        self.dtype = dtype
        self.size = size

    def main(
        self, x: ty.handle, y: ty.handle, z: ty.handle, group: ty.int32, step: ty.int32
    ) -> None:
        a = tcp.match_buffer(x, [group, 3, step], dtype=self.dtype)
        b = tcp.match_buffer(y, [group, 3, step], dtype=self.dtype)
        out = tcp.match_buffer(z, [group, 3, step], dtype=self.dtype)
        tile = tcp.alloc_buffer([self.size], dtype=self.dtype, scope="nram")
        target = tcp.target()
        tasks = target.cluster_num * target.core_num
        # The design refuses a step longer than a buffer. Its merged version cuts it into columns.
        width = tcp.min(step, self.size)
        height = self.size // width
        for cluster in tcp.thread_binding(0, target.cluster_num, thread="blockIdx.x"):
            for core in tcp.thread_binding(0, target.core_num, thread="threadIdx.x"):
                task = cluster * target.core_num + core
                first = group // tasks * task + tcp.min(task, group % tasks)
                end = group // tasks * (task + 1) + tcp.min(task + 1, group % tasks)
                for i in range((end - first + height - 1) // height):
                    top = first + i * height
                    h = tcp.min(height, end - top)
                    for j in range((step + width - 1) // width):
                        left = j * width
                        w = tcp.min(width, step - left)
                        dense = tile[0 : h * w].reshape((h, w))
                        for k in range(3):
                            tcp.memcpy(dense, b[top : top + h, k, left : left + w])
                            tcp.memcpy(dense, a[top : top + h, k, left : left + w])
                            tcp.memcpy(out[top : top + h, k, left : left + w], dense)
