"""Random coordinates that depend on nothing but a seed, a name and a label."""

import hashlib
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import SweepError


def draws(
    name: str, labels: Sequence[Any], seed: int, choices: Any, low: Any, high: Any, log: bool
) -> list[Any]:
    """A value for each label. `Dim.random` explains the arguments."""
    if not isinstance(seed, numbers.Integral):
        raise SweepError(f"dimension {name!r}: the seed must be an integer, not {seed!r}")
    if (choices is None) == (low is None and high is None):
        raise SweepError(f"dimension {name!r} is drawn from choices, or between low and high")
    shares = [_share(int(seed), name, label) for label in labels]
    if choices is None:
        _check_bounds(name, low, high, log)
        return [_between(float(low), float(high), share, log) for share in shares]
    ordered = hasattr(choices, "__getitem__") and not isinstance(choices, str | bytes | Mapping)
    if not ordered or not len(choices):
        raise SweepError(f"dimension {name!r} needs a sequence of choices, or low= and high=")
    if not log:
        return [choices[int(share * len(choices))] for share in shares]
    if not isinstance(choices, range) or choices.start <= 0 or choices.step <= 0:
        raise SweepError(f"dimension {name!r}: log needs a rising range of positive integers")
    # An integer is drawn when a real number falls between it and the next.
    reals = (_between(choices[0], choices[-1] + choices.step, share, True) for share in shares)
    return [choices[min(int((x - choices[0]) / choices.step), len(choices) - 1)] for x in reals]


def _share(seed: int, name: str, label: Any) -> float:
    """Uniform in [0, 1). Cached cells depend on these very numbers, so they must never change."""
    digest = hashlib.blake2b(ascii((seed, name, label)).encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "big") >> 11) / (1 << 53)


def _between(low: float, high: float, share: float, log: bool) -> float:
    value = low * (high / low) ** share if log else low + share * (high - low)
    return min(value, high)


def _check_bounds(name: str, low: Any, high: Any, log: bool) -> None:
    if (
        not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in (low, high))
        or low >= high
    ):
        raise SweepError(f"dimension {name!r} needs finite low < high, not {low!r} and {high!r}")
    if log and low <= 0:
        raise SweepError(f"dimension {name!r}: log needs a positive low, not {low!r}")
