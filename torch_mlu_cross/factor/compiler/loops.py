"""Kernels that loop within each item, over the values of some inputs that act as counters.

A scalar that depends on a counter has a value for each pass of the loops. Those values are written
as a `Run`, or added up by `summed`. Every scalar is computed in the outermost loop that can have it.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from . import emit
from .emit import Array
from .expressions import Scalar, ancestry, settled
from .kernel import Kernel


class Run(NamedTuple):
    """Values that each pass writes end to end, from the entry `start`."""

    start: Scalar
    values: Sequence[Scalar]


def summed(term: Scalar) -> Scalar:
    """Over all the passes. It has no derivative, so differentiate the term."""
    return term if term is term.table.nil else term.table.node("sum", term)


class LoopKernel(Kernel):
    """A `Kernel` each of whose outputs is scalars that depend on no counter, or else runs.

    Args:
        counts: the inputs that are counters, outermost first, with how many values each takes.
        live: a pass in which this is false is cut short. It adds nothing and writes zeros.
    """

    def __init__(
        self,
        arrays: Sequence[Array],
        outputs: Sequence[Sequence[Scalar | Run]],
        known: Mapping[Scalar, Scalar],
        counts: Mapping[Scalar, int],
        live: Scalar,
    ) -> None:
        table, first = live.table, len(arrays) - len(outputs)
        requirement = functools.reduce(operator.and_, table.requirements, table.of(1))
        failures, live = settled([summed(~requirement), live], known)
        stores: dict[tuple[int, int], Scalar] = {}
        runs: list[tuple[int, Run]] = []
        for array, output in enumerate(outputs, first):
            for entry, one in enumerate(output):
                if isinstance(one, Run):
                    runs.append((array, Run(one.start, settled(list(one.values), known))))
                else:
                    stores[array, entry] = one
        stores = dict(zip(stores, settled(list(stores.values()), known), strict=True))

        body = _Loops(arrays, counts, live, failures)
        met = failures.equals(0)
        body.loop_for([*stores.values(), met], runs)
        for target, scalar in stores.items():
            body.store(*target, scalar)
        self.load(emit.finished(body, met, body.operations))


class _Loops(emit.Body):
    """`failures` is the one sum that takes in the passes that are not `live`, too."""

    def __init__(
        self, arrays: Sequence[Array], counts: Mapping[Scalar, int], live: Scalar, failures: Scalar
    ) -> None:
        super().__init__(arrays)
        self.operations = 1
        self._counts, self._live, self._failures = counts, live, failures
        # For each scalar, how many loops it lies in, and how many must have ended before it.
        self._depth = {counter: depth for depth, counter in enumerate(counts, 1)}
        self._stage: dict[Scalar, int] = {}

    def loop_for(self, scalars: list[Scalar], runs: list[tuple[int, Run]]) -> None:
        """Compute the scalars and write the runs. What needs a sum takes another round of the loops."""
        written = [x for _, run in runs for x in (run.start, *run.values)]
        nodes = ancestry([*scalars, *written, self._live])
        for node in nodes:
            inner = max((self._depth[x] for x in node.args), default=0)
            self._depth.setdefault(node, 0 if node.op == "sum" else inner)
            self._stage[node] = max((self._stage[x] for x in node.args), default=0)
            self._stage[node] += node.op == "sum"
        for stage in range(max(self._stage.values()) + 1):
            sums = [x for x in nodes if x.op == "sum" and self._stage[x] == stage + 1]
            due = [x for x in runs if max(map(self._stage.__getitem__, x[1].values)) == stage]
            if sums or due:
                self._round(sums, due)
        self._compute(scalars, 0)

    def _round(self, sums: list[Scalar], runs: list[tuple[int, Run]]) -> None:
        totals = {node: self._variable() for node in sums}
        failures = [node for node in sums if node is self._failures]
        always = [self._live, *(run.start for _, run in runs), *(x.args[0] for x in failures)]
        if_live = [*(x.args[0] for x in sums), *(x for _, run in runs for x in run.values)]
        nodes = ancestry(always + if_live)
        for array in sorted({x.detail for x in nodes if x.op == "lookup"} | {a for a, _ in runs}):
            self.item(array)
        self.operations += len(ancestry(always)) * math.prod(self._counts.values())

        def add_up(some: list[Scalar]) -> None:
            for node in some:
                total = self.line(f"load double, double* {totals[node]}")
                total = self.line(f"fadd double {total}, {self.number(node.args[0])}")
                self.lines.append(f"store double {total}, double* {totals[node]}")

        def write(is_live: bool) -> None:
            for array, run in runs:
                start = self.line(f"fptosi double {self.number(run.start)} to i64")
                for k, value in enumerate(run.values):
                    entry = self.line(f"add i64 {start}, {k}")
                    self.store(array, entry, value if is_live else value.table.nil)

        with contextlib.ExitStack() as loops:
            for depth, (counter, count) in enumerate(self._counts.items()):
                self._compute(always + if_live, depth)
                loops.enter_context(self._loop(counter, count))
            self._compute(always, len(self._counts))
            add_up(failures)
            live, idle, joined = (f"{name}{len(self.lines)}" for name in ("live", "idle", "joined"))
            self.lines.append(f"br i1 {self.truth(self._live)}, label %{live}, label %{idle}")
            with self._block_of_code(live):
                self._compute(if_live, len(self._counts))
                add_up([node for node in sums if node is not self._failures])
                write(True)
                self.lines.append(f"br label %{joined}")
            with self._block_of_code(idle):
                write(False)
                self.lines.append(f"br label %{joined}")
            self.lines.append(f"{joined}:")
        for node, total in totals.items():
            self._values[node] = self.line(f"load double, double* {total}")

    def _compute(self, roots: list[Scalar], depth: int) -> None:
        """What the roots need at this depth of the loops. Sums that they need are known by now."""
        found, waiting = set(), list(roots)
        while waiting:
            node = waiting.pop()
            if node not in found and node not in self._values:
                found.add(node)
                waiting += node.args
        for node in sorted(found, key=operator.attrgetter("number")):
            if node.args and self._depth[node] <= depth:
                self.value(node)

    def _variable(self) -> str:
        """A double that starts at zero."""
        name = self.line("alloca double")
        # LLVM gives it a fixed place only in the first block.
        self.lines.insert(0, self.lines.pop())
        self.lines.append(f"store double 0.0, double* {name}")
        return name

    @contextlib.contextmanager
    def _block_of_code(self, label: str) -> Iterator[None]:
        """What is computed in it is not known after it."""
        before = dict(self._values), dict(self._items)
        self.lines.append(f"{label}:")
        yield
        self._values, self._items = before

    @contextlib.contextmanager
    def _loop(self, counter: Scalar, count: int) -> Iterator[None]:
        place, again = self._variable(), f"again{len(self.lines)}"
        self.lines.append(f"br label %{again}")
        with self._block_of_code(again):
            self._values[counter] = self.line(f"load double, double* {place}")
            yield
            following = self.line(f"fadd double {self._values[counter]}, 1.0")
            self.lines.append(f"store double {following}, double* {place}")
            limit = self.number(counter.table.of(count))
            more = self.line(f"fcmp olt double {following}, {limit}")
            self.lines.append(f"br i1 {more}, label %{again}, label %past_{again}")
        self.lines.append(f"past_{again}:")
