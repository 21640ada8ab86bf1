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


# By BANGPy's tag. The cluster counts are inferred, and docs/mlu.md says from what.
TARGETS = {
    "mlu220-m2": Target(1, 4, 512 * 1024),
    "mlu270": Target(4, 4, 512 * 1024),
    "mlu290": Target(16, 4, 512 * 1024),
    "mlu370-s4": Target(6, 4, 768 * 1024),
    "mlu370-m8": Target(8, 4, 768 * 1024),
}
# These cards have no known tag of their own, and the same cores as the one that they borrow.
BORROWED_TAGS = {"mlu370-x4": "mlu370-m8", "mlu370-x8": "mlu370-m8"}

_DEFAULT = "mlu370-s4"
_plugged_in: list[tuple[str, list[Launch]]] = []


@contextlib.contextmanager
def card(target: str = _DEFAULT) -> Iterator[list[Launch]]:
    """Simulate `target`, for all threads, and collect the counts of each launch in the block.

    An mlu370-x4 or mlu370-x8 runs as an mlu370-m8. Outside any block the card is an mlu370-s4,
    and no counts are kept.
    """
    tag = BORROWED_TAGS.get(target, target)
    find_target(tag)
    launches: list[Launch] = []
    _plugged_in.append((tag, launches))
    try:
        yield launches
    finally:
        _plugged_in[:] = [entry for entry in _plugged_in if entry[1] is not launches]


def find_target(tag: str) -> Target:
    if tag not in TARGETS:
        known = ", ".join([*TARGETS, *BORROWED_TAGS])
        raise SimulationError(f"unknown target {tag!r}; choose from {known}")
    return TARGETS[tag]


def current_tag() -> str:
    return _plugged_in[-1][0] if _plugged_in else _DEFAULT


def record(launch: Launch) -> None:
    for _, launches in _plugged_in:
        launches.append(launch)
