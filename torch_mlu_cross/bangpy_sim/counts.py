"""What a launch moved and computed. The bus figures are a model, not a measurement."""

from dataclasses import dataclass

import numpy as np

LINE_BYTES = 64


@dataclass
class CoreCounts:
    """One core's work. A segment is a run of a copy that is contiguous on both sides."""

    gdram_bytes: int = 0
    gdram_segments: int = 0
    bus_bytes: int = 0
    on_chip_segments: int = 0
    intrinsic_calls: int = 0

    def _add_gdram_copy(self, starts: np.ndarray, length: int, writing: bool) -> None:
        """Count segments of `length` bytes at the byte offsets `starts` of an aligned array."""
        ends = starts + length
        touched = -(-ends // LINE_BYTES) - starts // LINE_BYTES
        if writing:
            # A line that is only partly written has to be read first.
            filled = np.maximum(0, ends // LINE_BYTES + (-starts // LINE_BYTES))
            touched = 2 * touched - filled
        self.gdram_bytes += len(starts) * length
        self.gdram_segments += len(starts)
        self.bus_bytes += int(touched.sum()) * LINE_BYTES


@dataclass(frozen=True)
class Launch:
    """One run of the kernel named `kernel`, with counts for every core, idle ones included."""

    kernel: str
    target: str
    cores: tuple[CoreCounts, ...]

    @property
    def total(self) -> CoreCounts:
        """The counts summed over the cores."""
        return CoreCounts(*map(sum, zip(*(vars(c).values() for c in self.cores), strict=True)))

    @property
    def bus_efficiency(self) -> float:
        """Useful bytes over the bytes that the modelled bus moves.

        A segment costs every aligned 64-byte line that it touches, and a partly written line
        costs double.
        """
        total = self.total
        return total.gdram_bytes / total.bus_bytes if total.bus_bytes else 1.0

    @property
    def imbalance(self) -> float:
        """The busiest core's GDRAM bytes over the mean."""
        moved = [core.gdram_bytes for core in self.cores]
        return max(moved) * len(moved) / sum(moved) if any(moved) else 1.0
