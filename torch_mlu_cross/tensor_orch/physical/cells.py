"""Runs a chunk of cells of one function, wherever an executor has put it."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _torch_internals
from . import stacking
from .calls import Call
from .loans import Lender, Loans, Verdict
from .recording import Recorder, UnsoundError
from .uses import Use
from .values import Settler
from .watching import SCALARS, ChangedError

# A chunk hands back what it has after this long, so that it is stored and its dependents start.
_RETURN_SECONDS = 0.25
# Or after this many times as long as it takes to check what its cells share, if that is longer.
CHECKS_PER_CHUNK = 20


class Done(NamedTuple):
    """A cell's value.

    Attributes:
        attached: whether it holds a gradient that storing it would lose.
        uses: what the cell used that its key does not cover.
        doubt: why it must not be stored, if there is a reason.
        verdict: of a check after it. Until there is one, it may have met what another cell changed.
    """

    value: Any
    attached: bool
    uses: frozenset[Use] = frozenset()
    doubt: str = ""
    verdict: Verdict | None = None


class Failed(NamedTuple):
    """`fatal` is whether other cells can no longer be trusted, so that the run must stop."""

    traceback: str
    error: BaseException | None = None
    fatal: bool = False
    verdict: Verdict | None = None


class Chunk(NamedTuple):
    """`rows` has each cell's arguments, and `live` whether a gradient may be wanted through it.

    `Loans` explains `outside`, `sole` and `keyed`.
    """

    call: Call
    rows: list[tuple[Any, ...]]
    live: list[bool]
    lender: Lender
    outside: list[tuple[str, Tensor]]
    sole: frozenset[int]
    keyed: bool

    def run(self) -> Iterator[Done | Failed]:
        """An outcome for each of the first cells, and for one at least. The last has a verdict."""
        runner = _Runner(self)
        with runner.recorder.tracer if runner.recorder else contextlib.nullcontext():
            if self.call.mapped:
                yield from self._run_vectorized(runner)
                return
            function, loans, clock = self.call.task.function, runner.loans, time.monotonic
            started, last = clock(), len(self.rows) - 1
            for number, (row, live) in enumerate(zip(self.rows, self.live, strict=True)):
                outcome = runner.run(function, self.call.keywords, row, live)
                seconds = (now := clock()) - started
                ends = seconds > _RETURN_SECONDS and seconds > CHECKS_PER_CHUNK * loans.seconds
                if ends or number == last or type(outcome) is Failed or loans.is_due(now):
                    outcome = runner.checked(outcome)
                yield outcome
                if ends or type(outcome) is Failed:
                    return

    def _run_vectorized(self, runner: "_Runner") -> list[Done | Failed]:
        """One `vmap` call for each set of cells whose mapped arguments stack."""
        mapped, pytree = self.call.mapped, _torch_internals.pytree
        alike: dict[tuple[Any, ...], list[int]] = {}
        for number, given in enumerate(self.rows):
            alike.setdefault(tuple(_sort(given[at]) for at in mapped), []).append(number)
        outcomes: list[Any] = [None] * len(self.rows)
        for sorts, numbers in alike.items():
            row = list(self.rows[numbers[0]])
            batched = [at for at, sort in zip(mapped, sorts, strict=True) if type(sort) is not int]
            try:
                for at in batched:
                    row[at] = stacking.stack([self.rows[n][at] for n in numbers], (len(numbers),))
                in_dims = tuple(0 if at in batched else None for at in range(len(row)))
                function: Any = torch.vmap(self.call.__call__, in_dims) if batched else self.call
                live = any(self.live[number] for number in numbers)
                whole = runner.checked(runner.run(function, (), row, live))
                each = [whole] * len(numbers)
                if batched and type(whole) is Done:
                    leaves, tree = pytree.tree_flatten(whole.value)
                    cells = zip(*(leaf.unbind() for leaf in leaves), strict=True)
                    each = [whole._replace(value=pytree.tree_unflatten(x, tree)) for x in cells]
            except Exception as error:
                each = [_failed(error)] * len(numbers)
            for number, outcome in zip(numbers, each, strict=True):
                outcomes[number] = outcome
        return outcomes


class _Runner:
    """Runs the cells of one chunk."""

    def __init__(self, chunk: Chunk) -> None:
        call, self._settler = chunk.call, Settler(chunk.call.task)
        self.loans = Loans(chunk.lender, call, chunk.outside, chunk.sole, chunk.keyed)
        self.recorder = Recorder(chunk.lender, call, self.loans) if chunk.keyed else None

    def run(
        self, function: Callable[..., Any], names: Sequence[str], row: Sequence[Any], live: bool
    ) -> Done | Failed:
        """The last of the arguments in `row` go by these `names`."""
        loans, recorder, split = self.loans, self.recorder, len(row) - len(names)
        try:
            own = loans.lend(row, live)
            args, kwargs = own[:split], dict(zip(names, own[split:]))  # noqa: B905
            try:
                if recorder:
                    value = recorder.tracer.call(function, args, kwargs)
                else:
                    value = function(*args, **kwargs)
            except BaseException:
                # A later cell finds the modules that this one imported.
                if recorder and recorder.tracer.imported:
                    with contextlib.suppress(UnsoundError):
                        recorder.uses((), ())
                raise
            finally:
                loans.take_back()
            settled: Any = value, False, (), ()
            value, attached, definitions, paths = (
                settled if type(value) in SCALARS else self._settler.settle(value, row, live)
            )
            if not recorder:
                return Done(value, attached)
            try:
                return Done(value, attached, recorder.uses(definitions, paths), loans.doubt)
            except UnsoundError as error:
                return Done(value, attached, doubt=str(error))
        except (Exception, SystemExit) as error:
            return _failed(error)

    def checked(self, outcome: Done | Failed) -> Done | Failed:
        if type(outcome) is Failed and outcome.fatal:
            return outcome
        try:
            return outcome._replace(verdict=self.loans.check())
        except ChangedError as error:
            return _failed(error)


def is_batchable(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.number | float | int | complex)


def _sort(value: Any) -> Any:
    """Equal for values that stack without a change of dtype. For one that cannot stack, its id."""
    if not is_batchable(value):
        return id(value)
    return (type(value), *(getattr(value, name, None) for name in ("shape", "dtype", "device")))


def _failed(error: BaseException) -> Failed:
    if type(error) is ChangedError:
        return Failed(str(error), error, fatal=True)
    return Failed("".join(traceback.format_exception(error)), error)
