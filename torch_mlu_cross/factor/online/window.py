"""Which variables are older than the lag, and their marginalisation."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..errors import GraphError
from ..factors.marginal import marginal_prior
from ..marginalization import replace_by_priors
from ..model.factors import Measurement
from ..model.table import Selection
from ..pose import Poses
from . import absorption, kinds, linearization, state
from .engine import factor_at
from .mirror import Added, Key, Mirror
from .records import structure, words_at

_VARIABLE, _ROLE = (getattr(structure(state.Link), x).offset // 8 for x in ("variable", "role"))


class Ages:
    """When each variable was new: a time, or a count of poses.

    Attributes:
        clock: has "now", and "timed" once it is known which of the two that is.
        given: times for variables that have not been taken in yet.
    """

    def __init__(self, lag: float | None) -> None:
        self.lag = lag
        self.clock: dict[str, Any] = {}
        self.stamps: dict[Key, float] = {}
        self.kept: dict[Key, bool] = {}
        self.given: dict[Key, float] = {}

    def advance(self, mirror: Mirror, time: float | None) -> list[Key]:
        """Date what `mirror` has taken in, and return the variables that are now too old."""
        assert self.lag is not None
        put, stamps = mirror.changes.put, self.stamps
        for key in mirror.gone:
            for own in (stamps, self.kept, self.given):
                put(own, key, None)
        new = [key for key in mirror.arrived if key not in stamps]
        for table, _ in mirror.arrived:
            mirror.shelves[table].type.allow_priors()
        timed = self.clock.get("timed", time is not None or bool(self.given))
        if not timed and (time is not None or self.given):
            raise GraphError(
                "this window counts poses; to use times, give one from the first update"
            )
        if timed:
            times = [*self.given.values(), *([] if time is None else [time])]
            now = max([self.clock.get("now", -math.inf), *times])
            dates = dict.fromkeys(new, now if time is None else time)
        else:
            now, dates = self._counted(mirror, new)
        if new or timed:
            put(self.clock, "timed", timed)
            put(self.clock, "now", now)

        seen: dict[Key, float] = {}
        for point, frame in mirror.sightings:
            key, observer = mirror.keys[point], mirror.keys[frame]
            date = self.given.get(observer, dates.get(observer, stamps.get(observer, now)))
            seen[key] = max(date, seen.get(key, stamps.get(key, date)))
        for key, date in (dates | seen | self.given).items():
            put(stamps, key, date if key[0].labels.has(key[1]) else None)
        for key in list(self.given):
            put(self.given, key, None)
        oldest = now - self.lag + (not timed)
        old = [key for key, date in stamps.items() if date < oldest and key not in self.kept]
        for key in old:
            put(stamps, key, None)
        return old

    def _counted(self, mirror: Mirror, new: list[Key]) -> tuple[float, dict[Key, float]]:
        """The last of each name is new now, and those before it a step older each, as far as that goes."""
        assert self.lag is not None
        if new and (self.lag < 1 or self.lag % 1):
            raise GraphError(f"a lag of {self.lag} is no count of poses; give each update its time")
        groups: dict[Any, list[Key]] = {}
        for key in new:
            groups.setdefault((key[0], key[0].labels.of(key[1])[0]), []).append(key)
        has_poses = any(isinstance(table.space, Poses) for table in mirror.shelves)
        counts = [
            sum([key not in self.kept for key in keys])
            for (table, _), keys in groups.items()
            if not has_poses or isinstance(table.space, Poses)
        ]
        steps = max(counts, default=0)
        now = self.clock.get("now", 0) + steps
        return now, {
            key: now - min(back, max(steps - 1, 0))
            for keys in groups.values()
            for back, key in enumerate(reversed(keys))
        }


class Departure(NamedTuple):
    """What the engine has marginalised, and the graph still has to.

    Attributes:
        absorbed: for the number of each entry, the positions of its factors that go.
        priors: by their addresses.
        discarded: how many of the factors were still waiting for a variable, and are lost.
    """

    leaving: list[Key]
    absorbed: dict[int, list[int]]
    priors: dict[int, Measurement]
    discarded: int

    def apply(self, mirror: Mirror) -> None:
        """To the graph. `mirror` has then no need of its journal."""
        serials: dict[Any, list[int]] = {}
        for table, serial in self.leaving:
            serials.setdefault(table, []).append(serial)
        selections = [Selection(table, np.array(own)) for table, own in serials.items()]
        numbers = replace_by_priors(
            mirror.contents, selections, self.absorbed, self.priors.values()
        )
        entries = mirror.contents.store.entries
        for number, positions in self.absorbed.items():
            if number in entries:
                added = mirror.added[number] = mirror.added[number]._replace(entry=entries[number])
                for position in positions:
                    added.addresses[position] = 0
            else:
                del mirror.added[number]
        for address, number in zip(self.priors, numbers, strict=True):
            factor_at(address).entry = number
            mirror.added[number] = Added(entries[number], None, [address])


def marginalize(mirror: Mirror, leaving: list[Key]) -> Departure:
    """In the engine, whose tree is then out of date."""
    engine, at = mirror.engine, mirror.engine.address
    addresses = np.array([mirror.address_of(key) for key in leaving])
    absorption.prepare(at, addresses)
    linearization.linearize(at)
    discarded = absorption.marginalize(at, addresses)
    pairs, absorbed = engine.listed("absorbed"), dict[int, list[int]]()
    for number, position in [*zip(pairs[::2], pairs[1::2], strict=True), *mirror.muted_on(leaving)]:
        absorbed.setdefault(number, []).append(position)
    priors = {address: _prior_at(mirror, address) for address in engine.listed("priors")}
    for key in leaving:
        mirror.remove_variable(key)
    return Departure(leaving, absorbed, priors, discarded)


def _prior_at(mirror: Mirror, address: int) -> Measurement:
    """As the graph holds it."""
    factor = factor_at(address)
    links = words_at(address + 8 * state.FACTOR, state.LINK * factor.arguments)
    keys = [mirror.keys[one] for one in links[_VARIABLE :: state.LINK]]
    moving = tuple([k for k, role in enumerate(links[_ROLE :: state.LINK]) if role])
    size = sum([table.space.size for table, _ in keys])
    origins, terms = np.empty(size), np.empty((factor.rows, factor.columns + 1))
    absorption.read_prior(address, origins, terms)
    variables = [Selection(table, np.array(serial)) for table, serial in keys]
    return marginal_prior(variables, kinds.symmetry_of(factor.breaks, moving), origins, terms)
