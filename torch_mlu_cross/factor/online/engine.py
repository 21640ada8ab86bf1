"""Owns the records of a smoother, and takes the compiled steps of an update in their order."""

import weakref
from typing import Any

import numpy as np

from ..compiler.kernel import address
from ..sparse import minimum_fill, tree
from ..sparse.signals import LISTENER_SIZE, new_listener
from . import edits, fronts, linearization, memory, state, substitution
from . import tree as cliques
from .records import new, numbers_at, structure, view, words_at

_ITERATIONS, _HALVINGS = 50, 12
# For each turn of a `review`. Where new points meet old ones new errors arise, and a border that moved
# a little in each turn would take many.
_SHARES = 0.05, 1e-4


class Engine:
    """
    Attributes:
        record, address: of its `state.Engine`.
        listener: has what Python raised while compiled code ran.
        eliminated: how many variables the tops have had since `begin`.
    """

    def __init__(self, tolerance: float) -> None:
        stacks: list[Any] = []

        def stacks_of(kind: type) -> dict[str, int]:
            found = {
                name: new(memory.Stack)
                for name, hint in kind.__annotations__.items()
                if hint in ("Stack", memory.Stack)
            }
            stacks.extend(stack for stack, _ in found.values())
            return {name: at for name, (_, at) in found.items()}

        self.listener = np.zeros(LISTENER_SIZE, np.int64)
        self._unused = np.zeros(memory.SIZE_CLASSES, np.int64)
        self._memory, self._memory_address = new(
            memory.Memory, transaction=1, unused=address(self._unused), **stacks_of(memory.Memory)
        )
        self.record, self.address = new(
            state.Engine,
            tolerance=tolerance,
            memory=self._memory_address,
            listener=address(self.listener),
            **stacks_of(state.Engine),
        )
        self.eliminated = 0
        weakref.finalize(self, _free, view(memory.Stack, self._memory.slabs), stacks).atexit = False

    def begin(self) -> None:
        self.listener[:] = new_listener()
        self.eliminated = 0
        edits.begin(self.address)

    def finish(self, keep: bool) -> None:
        """Keep all that has changed since `begin`, or put it back."""
        memory.finish(self._memory_address, keep)

    def solve(self) -> None:
        """Step until the linear terms are close enough to the factors at the estimate."""
        at, record = self.address, self.record
        for turn in range(_ITERATIONS):
            self.eliminate()
            before = record.cost
            substitution.substitute(at)
            verdict = linearization.check(at, linearization.AS_IT_IS, before)
            if verdict == linearization.WORSE:
                # That may be only because factors that were left alone have been seen again.
                linearization.check(at, linearization.REVERSED, before)
                before = record.cost
                verdict = linearization.check(at, linearization.REVERSED, before)
            for _ in range(_HALVINGS):
                if verdict not in (linearization.WORSE, linearization.NOT_FINITE):
                    break
                verdict = linearization.check(at, linearization.HALVED, before)
            if verdict == linearization.NOT_FINITE:
                raise linearization.NotFiniteError
            if verdict == linearization.SETTLED:
                return
            is_local, share = verdict == linearization.STALE, _SHARES[min(turn, len(_SHARES) - 1)]
            if turn + 1 < _ITERATIONS and not linearization.review(at, is_local, share):
                return
        record.unsettled = 1

    def eliminate(self) -> None:
        """Bring the tree up to date with the edits."""
        at, is_final = self.address, False
        while not is_final:
            count = cliques.take_top(at)
            linearization.linearize(at)
            order = np.empty(count, np.int64)
            cliques.list_elements(at, order)
            order = order if count <= cliques.FEW else self._by_least_fill(count)
            is_final = cliques.build(at, order)
            self.eliminated += count
        fronts.eliminate(at)

    def _by_least_fill(self, count: int) -> np.ndarray:
        starts, widths = np.empty(count + 1, np.int64), np.empty(count, np.int64)
        links = cliques.adjacency(self.address, starts, widths)
        neighbours = numbers_at(view(memory.Stack, self.record.c).items, links, np.int64)
        order = minimum_fill.of_lists(starts, neighbours, widths, tree.MAX_ENTRIES)
        if order is None:
            raise tree.too_much_fill()
        return order

    def listed(self, name: str = "a") -> list[int]:
        """What the last kernel left in a stack."""
        stack = view(memory.Stack, getattr(self.record, name))
        return words_at(stack.items, stack.count) if stack.count else []


variable_at, factor_at, clique_at = (
    structure(kind).from_address for kind in (state.Variable, state.Factor, state.Clique)
)


def _free(slabs: Any, stacks: list[Any]) -> None:
    for slab in words_at(slabs.items, slabs.count) if slabs.count else ():
        memory.free(slab)
    for stack in stacks:
        memory.free(stack.items)
