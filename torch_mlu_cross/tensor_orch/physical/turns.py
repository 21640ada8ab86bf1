"""Keeps cells on threads from drawing each other's random numbers.

The global generators of torch, NumPy and `random` belong to the process. If one moves while two
chunks run, either may have had the other's numbers, so both are run again alone. A function that
then draws goes on running alone.
"""

import contextlib
import pickle
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .attempts import Timed
from .cells import Failed

# Between starts and ends too, or a cell that seeds and then restores a generator would go unseen.
_LOOK_SECONDS = 0.005
_NOTICEABLE_SECONDS = 0.02
_REMEDY = 'use executor="processes", or draw from a torch.Generator of the cell\'s own'
_seeding = threading.RLock()
_here = threading.local()


@dataclass(eq=False)
class RandomUse:
    """How a function has used the global generators in a run. `notes` are warnings for the user."""

    name: str
    draws: bool = False
    waited: float = 0
    notes: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Runner:
    random_use: RandomUse
    alone: bool
    wants_block: bool = False
    in_block: bool = False
    drew: bool = False
    disturbed: bool = False


class Turns:
    """For the threads of one pool. `with_random` is whether only cells use the module `random`."""

    def __init__(self, with_random: bool = True) -> None:
        self._with_random, self._changed = with_random, threading.Condition()
        self._runners: list[_Runner] = []
        self._waiting_alone, self._watched = 0, False
        self._state: Any = None

    def run(self, random_use: RandomUse, cells: Callable[[], list[Timed]]) -> list[Timed]:
        """`cells()`, as if no other thread drew from the global generators."""
        with self._turn(runner := _Runner(random_use, random_use.draws)):
            outcomes = cells()
        if not runner.disturbed:
            return outcomes
        fatal = [x if x and isinstance(x[0], Failed) and x[0].fatal else None for x in outcomes]
        if any(fatal):
            return fatal
        with self._turn(runner := _Runner(random_use, alone=True)):
            outcomes = cells()
        if runner.drew and not random_use.draws:
            random_use.draws = True
            random_use.notes.append(
                f"{random_use.name} draws from a global random generator, which threads share. Its "
                "cells now take turns, and those that overlapped were run again. To run them at "
                f"once, {_REMEDY}"
            )
        return outcomes

    @contextlib.contextmanager
    def block(self, me: _Runner) -> Iterator[None]:
        """A seeded block. It excludes other blocks, and all the cells of other functions.

        Their draws would be lost when the block restores the generators, and so go unseen. Cells of
        its own function may go on, as they would draw in the same way between blocks.
        """
        with self._changed:
            me.wants_block, start = True, time.monotonic()
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: all(
                    not other.in_block and (other.wants_block or other.random_use is me.random_use)
                    for other in self._runners
                )
            )
            self._note_wait(me.random_use, time.monotonic() - start)
            self._look()
            me.in_block = True
        try:
            yield
        finally:
            with self._changed:
                me.wants_block = me.in_block = False
                self._changed.notify_all()

    @contextlib.contextmanager
    def _turn(self, me: _Runner) -> Iterator[None]:
        with self._changed:
            self._waiting_alone += me.alone
            self._changed.wait_for(lambda: self._may_start(me))
            self._waiting_alone -= me.alone
            self._look()
            self._runners.append(me)
            if len(self._runners) > 1 and not self._watched:
                self._watched = True
                threading.Thread(target=self._keep_looking, daemon=True).start()
        _here.block = lambda: self.block(me)
        try:
            yield
        finally:
            _here.block = None
            with self._changed:
                self._look()
                self._runners.remove(me)
                self._changed.notify_all()

    def _may_start(self, me: _Runner) -> bool:
        if me.alone:
            return not self._runners
        return not self._waiting_alone and not any(
            other.alone or (other.wants_block and other.random_use is not me.random_use)
            for other in self._runners
        )

    def _keep_looking(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._changed:
                if len(self._runners) < 2:
                    self._watched = False
                    return
                self._look()

    def _look(self) -> None:
        if any(runner.in_block for runner in self._runners):
            return
        generators = [torch.default_generator, *torch.cuda.default_generators]
        state = (
            [generator.get_state().numpy().tobytes() for generator in generators],
            pickle.dumps(np.random.get_state(legacy=False)),  # noqa: NPY002
            self._with_random and random.getstate(),
        )
        if state != self._state:
            self._state = state
            for runner in self._runners:
                runner.drew = True
                runner.disturbed |= len(self._runners) > 1

    @staticmethod
    def _note_wait(random_use: RandomUse, seconds: float) -> None:
        # A turn that was free is not counted, however many there are.
        before = random_use.waited
        random_use.waited += seconds * (seconds > 1e-3)
        if before < _NOTICEABLE_SECONDS <= random_use.waited:
            random_use.notes.append(
                f"cells of {random_use.name} wait for each other, as threads take turns in an "
                f"orch.seeded block. To run them at once, {_REMEDY}"
            )


@contextlib.contextmanager
def seeding() -> Iterator[None]:
    """This thread's turn with the global generators."""
    block, _here.block = getattr(_here, "block", None), None
    try:
        with block() if block else contextlib.nullcontext(), _seeding:
            yield
    finally:
        _here.block = block
