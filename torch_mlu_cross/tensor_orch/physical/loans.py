"""Keeps cells from disturbing each other: each gets copies, and what cannot be copied is watched.

A watch reads all of its value, so after quick cells it is checked only now and then. A cell is not
stored until a check after it has passed.
"""

import collections
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from . import copying, watching
from .calls import Call
from .copying import Copier
from .watching import SCALARS, ChangedError, Watch

# A check waits until the cells since the last one have taken this many times as long as it will.
_CHECK_RATIO = 20
_KEPT_LOANS = 16
_REMEDY = "work on a clone() or a copy.deepcopy()"
_lenders: weakref.WeakValueDictionary[bytes, "Lender"] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Verdict(NamedTuple):
    """Of a check that took `seconds`. `change` names an outside value that cells have changed."""

    change: str
    seconds: float


class _Loan(NamedTuple):
    """How to give some arguments to a cell. `shared` and `tensors` come with their positions."""

    values: list[Any]
    copier: Copier
    shared: list[tuple[int, Watch]]
    definitions: list[Watch]
    tensors: list[tuple[int, Tensor]]


class Lender:
    """What one run has lent in one process. A watch lasts for as long as any cell has its value."""

    def __init__(self, token: bytes = b"") -> None:
        self._token = token or os.urandom(16)
        self._watches: weakref.WeakValueDictionary[Any, Watch] = weakref.WeakValueDictionary()
        self._loans: dict[Call, dict[Any, Any]] = {}
        self._functions: dict[Call, Watch] = {}
        self._iterators: dict[int, Any] = {}
        self.recent: collections.deque[Watch] = collections.deque(maxlen=_KEPT_LOANS)
        # By thread, those of the chunk that it is running.
        self.latest: weakref.WeakValueDictionary[int, Loans] = weakref.WeakValueDictionary()
        # For the recorders of the run's chunks, which would otherwise each find out the same.
        self.memory: dict[Any, Any] = {}
        _lenders[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _lender, (self._token,)

    def watch(self, value: Any, ignore: frozenset[str], with_code: bool) -> Watch:
        with _lock:
            key = id(value), ignore, with_code
            return self._watches.get(key) or self._watches.setdefault(
                key, Watch(value, ignore, with_code)
            )

    def function(self, call: Call) -> Watch:
        """On all that a call's function reaches. Ask for it before any cell runs."""
        if call not in self._functions:
            task = call.task
            with _lock:
                watch = Watch((task.function, task._depends), task._ignore, with_code=True)
                self._functions.setdefault(call, watch)
        return self._functions[call]

    def forget(self, call: Call) -> None:
        """Let go of the arguments of a call that has no more cells."""
        self._loans.pop(call, None)

    def loan(self, call: Call, values: list[Any], whole: list[bool], live: bool) -> _Loan:
        key = (live, *map(id, values))
        with _lock:
            loans = self._loans.setdefault(call, {})
            loan = loans.pop(key, None) or self._new_loan(call, values, whole, live, set())
            if len(loans) >= _KEPT_LOANS:
                del loans[next(iter(loans))]
            # What one cell alone takes is not asked for again, but the watches beside it may be.
            if any(whole):
                loans[None] = loan.shared, loan.definitions
            else:
                loans[key] = loan
        return loan

    def uncopied(self, call: Call, values: list[Any]) -> _Loan:
        """For values of which no copy can be made after all."""
        with _lock:
            kept = set(map(id, values))
            return self._new_loan(call, values, [False] * len(values), False, kept)

    def is_used_up(self, iterator: Iterator[Any]) -> bool:
        """Whether a cell has had it before."""
        with _lock:
            used = id(iterator) in self._iterators
            self._iterators[id(iterator)] = iterator
        return used

    def _new_loan(
        self, call: Call, values: list[Any], whole: list[bool], live: bool, kept: set[int]
    ) -> _Loan:
        """What an uncopied thing refers to is not copied either, or the cell would see two of it."""
        ignore = call.task._ignore
        while True:
            copier = Copier(values, whole, live, kept)
            shared = [(at, self.watch(part, ignore, False)) for at, part in copier.shared]
            met = [*copier.definitions, *(x for _, watch in shared for x in watch.definitions)]
            definitions = [self.watch(x, ignore, True) for x in {id(x): x for x in met}.values()]
            uncopied = [self.function(call), *definitions, *(watch for _, watch in shared)]
            both = {
                key
                for watch in uncopied
                for key in copier.copied.keys() & watch.objects.keys()
                if key not in kept
            }
            if not both:
                tensors = [(at, tensor) for at, watch in shared for tensor in watch.tensors]
                return _Loan(values, copier, shared, definitions, watching.watchable(tensors))
            kept = kept | both


class Loans:
    """Those to the cells of one chunk, each of which is given its arguments by `lend`.

    Args:
        outside: the tensors that the function reaches, each with a name.
        sole: the positions of the arguments that no other cell takes.
        keyed: whether the cells are to be cached, so that all that the function reaches is watched.

    Attributes:
        covered: watches on the user's code that came with the last arguments.
        doubt: why the last cell may not be cached, if there is a reason.
        seconds: how long a check would take now.
    """

    def __init__(
        self,
        lender: Lender,
        call: Call,
        outside: list[tuple[str, Tensor]],
        sole: frozenset[int],
        keyed: bool,
    ) -> None:
        self._lender, self._call, self._sole = lender, call, sole
        self._outside = [(_outside(name), tensor) for name, tensor in outside]
        self._own = [lender.function(call)] if keyed else []
        self.covered: list[Watch] = []
        self.doubt = ""
        self._tensors, self._stamps = self._outside, list[Any]()
        self._restart()
        lender.latest[threading.get_ident()] = self

    def lend(self, row: Sequence[Any], live: bool) -> Sequence[Any]:
        """The arguments as the cell is to get them."""
        self._unchecked += 1
        if self.covered or self.doubt or self._tensors is not self._outside:
            self.covered, self.doubt, self._tensors = [], "", self._outside
        if not SCALARS.issuperset(map(type, row)):
            row = self._copies(list(row), live)
        if self._tensors:
            self._stamps = [watching.stamp(tensor) for _, tensor in self._tensors]
        return row

    def take_back(self) -> None:
        """Raise `ChangedError` if torch has changed a shared tensor since `lend`."""
        for (name, tensor), before in zip(self._tensors, self._stamps, strict=False):
            if watching.stamp(tensor) != before:
                raise ChangedError(
                    f"{self._call.task._name} changed {name} in place, and other cells share it: "
                    f"{_REMEDY}. backward() changes .grad, and torch.autograd.grad does not"
                )

    def add(self, watch: Watch) -> None:
        """Check one on some code too."""
        if self._own and watch not in self._code:
            self._code[watch] = None
            self.seconds += watch.seconds

    def accept_imports(self, modules: Iterable[ModuleType]) -> bool:
        """Accept the changes that importing these may have made. Whether there are any."""
        writer = Watch(tuple(modules), self._call.task._ignore, with_code=True)
        return any([watch.accept_changes(writer) for watch in self._code])  # noqa: C419

    def is_due(self, now: float) -> bool:
        return now - self._checked_at > _CHECK_RATIO * self.seconds

    def check(self) -> Verdict:
        """Raise `ChangedError` if a shared part of an argument has changed."""
        for watch, name in self._data.items():
            if watch.change():
                cells = f" (this cell, or one of the {self._unchecked - 1} before it)"
                raise ChangedError(
                    f"{self._call.task._name}{cells * (self._unchecked > 1)} changed {name} in "
                    f"place. Cells share its {type(watch.value).__name__}, which is large or "
                    f"cannot be copied: {_REMEDY}, or name the argument in define(ignore=...)"
                )
        verdict = Verdict(next(filter(None, map(Watch.change, self._code)), ""), self.seconds)
        if not verdict.change:
            self._restart()
        self._checked_at = time.monotonic()
        return verdict

    def is_unchanged(self) -> bool:
        """Whether a check would pass. It may be asked on any thread, while a cell runs."""
        return not any(map(Watch.change, [*self._data.copy(), *self._code.copy()]))

    def _restart(self) -> None:
        self._data: dict[Watch, str] = {}
        self._code = dict.fromkeys(self._own)
        self.seconds = sum(watch.seconds for watch in self._own)
        self._unchecked, self._checked_at = 0, time.monotonic()

    def _copies(self, row: list[Any], live: bool) -> list[Any]:
        call, lender = self._call, self._lender
        first_named = len(row) - len(call.keywords)
        names = [*range(1, first_named + 1), *call.keywords]
        places = [
            at
            for at, value in enumerate(row)
            if not copying.is_immutable(type(value)) and names[at] not in call.task._ignore
        ]
        if not places:
            return row
        values = [row[at] for at in places]
        alone = len(values) == 1 and id(values[0]) not in lender.function(call).objects
        if alone and copying.is_small_tensor(values[0], live):
            row[places[0]] = copying.own_tensor(values[0])
            return row
        loan = lender.loan(call, values, [at in self._sole for at in places], live)
        try:
            copies = loan.copier.copies()
        except Exception:  # Unpickling can raise anything.
            copies, loan = values, lender.uncopied(call, values)
        for at, value in zip(places, copies, strict=True):
            row[at] = value
        self._note(loan, [f"its argument {names[at]!r}" for at in places], places)
        return row

    def _note(self, loan: _Loan, names: list[str], places: list[int]) -> None:
        self.covered = loan.definitions
        if loan.tensors:
            self._tensors = [*self._outside, *((names[at], x) for at, x in loan.tensors)]
        for watch in loan.definitions:
            self.add(watch)
        opaque = {}
        for at, watch in loan.shared:
            opaque.update({id(thing): (at, thing) for thing in watch.opaque})
            if places[at] in self._sole and not watch.is_lent:
                # It may change what it alone takes. If another cell has it after all, that one's
                # check fails.
                self._lender.recent.append(watch)
            elif watch not in self._data:
                self._data[watch] = names[at]
                self.seconds += watch.seconds
            watch.is_lent = True
        for at, thing in opaque.values():
            holds = f"{names[at]} is or holds a {type(thing).__name__}, which cannot be copied"
            if isinstance(thing, Iterator) and self._lender.is_used_up(thing):
                raise ChangedError(
                    f"{self._call.task._name}: {holds}, and another cell has had it: pass a list, "
                    "or make it inside the cell"
                )
            if not isinstance(thing, Iterator) and places[at] not in self._sole:
                self.doubt = f"{holds} or watched"


def _lender(token: bytes) -> Lender:
    with _lock:
        return _lenders.get(token) or Lender(token)


def _outside(name: str) -> str:
    return f"the outside value {name!r}" if name else "a tensor of its own"
