"""The cards that can be simulated, and which one is plugged in."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from .counts import Launch
from .errors import SimulationError


class Target(NamedTuple):
    """What `tcp.target()` returns. `core_num` is for one cluster, and `nram_size` is in bytes."""

    cluster_num: int
    core_num: int
    nram_size: int


# The cluster counts are inferred from how public kernels launch.
TARGETS = {
    "mlu220-m2": Target(1, 4, 512 * 1024),
    "mlu270": Target(4, 4, 512 * 1024),
    "mlu290": Target(16, 4, 512 * 1024),
    "mlu370-s4": Target(6, 4, 768 * 1024),
}

_DEFAULT = "mlu370-s4"
_plugged_in: list[tuple[str, list[Launch]]] = []


@contextlib.contextmanager
def card(target: str = _DEFAULT) -> Iterator[list[Launch]]:
    """Simulate `target`, for all threads, and collect the counts of each launch in the block.

    Outside any block the card is an mlu370-s4, and no counts are kept.
    """
    find_target(target)
    launches: list[Launch] = []
    _plugged_in.append((target, launches))
    try:
        yield launches
    finally:
        _plugged_in[:] = [entry for entry in _plugged_in if entry[1] is not launches]


def find_target(tag: str) -> Target:
    if tag not in TARGETS:
        raise SimulationError(f"unknown target {tag!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[tag]


def current_tag() -> str:
    return _plugged_in[-1][0] if _plugged_in else _DEFAULT


def record(launch: Launch) -> None:
    for _, launches in _plugged_in:
        launches.append(launch)
