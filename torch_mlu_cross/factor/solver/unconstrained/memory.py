"""The arrays of one descent, and how they lie, which a structure keeps between solves."""

import numpy as np

from ....backends.cpu import system
from ...compiler.kernel import address
from ...problem.problem import Evaluation, Problem
from ...sparse import native
from ...sparse.block_rows import starts_of
from . import secant
from .work import PART

_WORD = 8


def new_parts(problem: Problem, dtype: np.dtype) -> tuple[np.ndarray, list[np.ndarray]]:
    """(graphs, parts) of `Part`, and what they point into. The rows of constraints come first."""
    graphs, count = problem.form.graphs, problem.parts.number
    parts, places = np.zeros((graphs, count), dtype), []
    parts["graph"] = np.arange(graphs)[:, None]
    names = ("columns", "width"), ("rows", "height"), ("factors", "factor_count")
    for (labels, _), (pointer, length) in zip(problem.parts, names, strict=True):
        firsts, lengths = len(labels) * np.arange(graphs)[:, None], np.bincount(labels, None, count)
        keys = 2 * labels - problem.hard_rows if pointer == "rows" else labels
        places.append(np.argsort(keys, kind="stable") + firsts)
        offsets = _WORD * (firsts + starts_of(lengths)[:-1])
        parts[pointer], parts[length] = address(places[-1]) + offsets, lengths
    return parts, places


class _Layout:
    """
    Attributes:
        sizes: the fields of a `Work` that follow from the structure.
        parts: each `Part` as it starts.
        point, scratch: where each array of a point, and each other one, starts in its block of
            memory, in bytes. `words` has the two blocks' lengths.
    """

    def __init__(self, problem: Problem) -> None:
        evaluator, graphs, count = problem.evaluator, problem.form.graphs, problem.parts.number
        (factors, rows, entries), columns = evaluator.totals, problem.held.shape[1]
        state = -(-evaluator.size * problem.form.dtype.itemsize // _WORD)
        self.multiplier = native.multiplier(problem.structure.pattern, graphs)
        self.sizes = {"graphs": graphs, "columns": columns, "rows": rows, "factors": factors}
        self.sizes |= {"entries": entries, "state_words": state, "part_count": graphs * count}
        self.sizes["multiplier"] = self.multiplier.address

        self.parts, self._places = new_parts(problem, PART.dtype)
        self.parts_as_bytes = self.parts.tobytes()

        point = {"state": state, "costs": graphs * factors, "residuals": graphs * rows}
        vectors = "curvature", "added", "gradient", "change", "magnitudes", "spare", "other_spare"
        scratch = dict.fromkeys(vectors, graphs * columns)
        scratch |= dict.fromkeys(
            ("image", "scales", "residual_rounding", "spare_rows"), graphs * rows
        )
        scratch |= {"spare_state": state, "secant_weights": 2 * secant.PLACES * graphs * count}
        scratch["secants"] = 2 * secant.PLACES * graphs * columns
        self.point, self.scratch = (
            dict(zip(own, (_WORD * starts_of(np.array([*own.values()]))).tolist(), strict=False))
            for own in (point, scratch)
        )
        self.words = sum(point.values()), sum(scratch.values())


class Memory:
    """
    Attributes:
        fields: those of a `Work` that say how large it is, and where its arrays are.
        parts: (graphs, parts) of `Part`.
    """

    def __init__(self, problem: Problem) -> None:
        self.evaluator, form = problem.evaluator, problem.form
        layout = self._layout = problem.structure.shared(
            ("descent",), (form, system.thread_count()), lambda: _Layout(problem)
        )
        # As bytes, which is several times as quick.
        self.parts = np.ndarray(layout.parts.shape, PART.dtype, bytearray(layout.parts_as_bytes))
        # Apart, so that an outcome keeps no more than it needs.
        self._points = np.empty(layout.words[0]), np.empty(layout.words[0])
        shape = form.graphs, layout.sizes["entries"]
        self._jacobians = np.empty(shape), np.empty(shape)
        self._scratch = np.empty(layout.words[1])

        first, (here, trial) = address(self._scratch), map(address, self._points)
        self.fields = layout.sizes | {name: first + at for name, at in layout.scratch.items()}
        for name, at in layout.point.items():
            self.fields[name], self.fields["trial_" + name] = here + at, trial + at
        self.fields["jacobian"], self.fields["trial_jacobian"] = map(address, self._jacobians)
        self.fields["parts"] = address(self.parts)

    def packed_state(self, side: int) -> np.ndarray:
        return np.ndarray(self.evaluator.size, self.evaluator.dtype, self._points[side])

    def evaluation(self, side: int, jacobian: bool) -> Evaluation:
        """One of the two points, as views."""
        point, offsets, graphs = self._points[side], self._layout.point, len(self.parts)
        factors, rows, _ = self.evaluator.totals
        return Evaluation(
            self.evaluator.unpack(self.packed_state(side)),
            np.ndarray((graphs, factors), float, point, offsets["costs"]),
            np.ndarray((graphs, rows), float, point, offsets["residuals"]),
            self._jacobians[side] if jacobian else None,
        )

    def vector(self, name: str) -> np.ndarray:
        """A view of one that is (graphs, columns)."""
        shape = len(self.parts), self._layout.sizes["columns"]
        return np.ndarray(shape, float, self._scratch, self._layout.scratch[name])
