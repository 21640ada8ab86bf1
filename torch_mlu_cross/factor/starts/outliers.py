"""Finds false factors, by growing the set of true ones from the trusted.

A stage screens the suspects by what the kept factors predict, and admits those that a false factor
could hardly have imitated, or at the end all that fit. Graduated non-convexity on a truncated square
sorts the admitted, and a review then judges each by the others and learns the thresholds anew. Most
false loops are never admitted, so they never fill the triangle in.

Masks and weights are (graphs, factors) on the host, with the batches end to end.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse

from ..model.losses import Cauchy
from ..model.table import State
from ..problem.problem import Problem
from ..solver.descent import descend
from ..solver.options import Options
from ..sparse import components
from . import geometric, landmarks
from .surprises import Prediction, Surprises, decoys, only, squares, weighted
from .thresholds import Thresholds

# The screen's surprises are rough, so it passes this multiple of the threshold.
_SCREEN = 4
# Factors that no screen has passed are false more often, and take more rounds to sort.
_STEEPENING, _STEEPENING_UNSCREENED = 4.0, 2.0
# The rounds in which false factors are muted, and the weight that then counts as none.
_MUTING_ROUNDS, _MUTED = 8, 0.02
# A search is repeated if it began with a threshold so many times the one that it learnt.
_TOO_LAX = 10
_MOST_SEARCHES, _MOST_STAGES, _MOST_ROUNDS, _MOST_REVIEWS = 5, 30, 80, 30
_ROUND = Options.rough(max_iterations=1, tolerance=1e-3)
_SETTLE = Options.rough(max_iterations=20, tolerance=1e-4)
# The weight that lets a suspect join what the trusted factors leave apart, and no more.
_TRACE = 1e-9


class Search:
    """After `run`, `state` is near the solution of the factors that are `kept`.

    Attributes:
        suspects: (factors,), those that may be rejected.
        needed: (factors,), those that are in from the start: the trusted, and the suspects that
            those cannot predict, such as sightings.
        admitted: (factors,), those in the pattern that is factorised.
        judged: exact for the admitted suspects, and by the last screen for the others.
        at_first: the same, before any suspect that the trusted factors can spare was kept.
        excess: above 1 for a factor that is judged false.
    """

    state: State
    kept: np.ndarray
    admitted: np.ndarray
    judged: Surprises

    def __init__(self, problem: Problem, suspects: np.ndarray, options: Options) -> None:
        self.problem = replace(problem, batches=[replace(b, loss=None) for b in problem.batches])
        self.suspects, self._options = suspects, options
        self.thresholds = Thresholds(self.problem, suspects)
        self.trusted_links = _links(problem, ~suspects)
        self.needed = ~(suspects & _within_pieces(problem, self.trusted_links))

    def run(self, given: State, initialize: bool) -> None:
        thresholds, start = self.thresholds, given
        self._core = only(self.problem, self.needed)
        if initialize:
            weights = np.where(self.suspects, _TRACE, np.ones(thresholds.values.shape))
            start = geometric.from_frames_alone(
                weighted(self._core, weights[:, self.needed]), given
            )
        self._begin(start)
        self._guess_thresholds()
        for attempt in range(_MOST_SEARCHES):
            if initialize and geometric.can_grow(self.problem):
                self._begin(self._with_landmarks(start))
            elif attempt:
                self._begin(start)
            before = thresholds.values.copy()
            if not attempt:
                thresholds.start_low(self.needed)
            self._grow()
            too_lax = (before > _TOO_LAX * thresholds.values).any()
            if not too_lax and not thresholds.give_up_where_unsound(self.judged, self.kept):
                break

    def admit(self, new: np.ndarray) -> None:
        """Put the factors that any graph wants into the pattern."""
        if (new & ~self.admitted).any():
            self.admitted = self.admitted | new.any(0)
            self._active = only(self.problem, self.admitted)

    def review(self) -> None:
        """Throw out the worst kept factors or, if none is bad, take back those that fit."""
        parts, tried = self.problem.parts.factors, set()
        for _ in range(_MOST_REVIEWS):
            kept = self.kept
            self.state = self.descend(kept, _SETTLE)
            self._judge()
            self.thresholds.learn(self.judged, kept)
            excess = self.excess
            # A false factor makes its true neighbours look bad too, but less so.
            worst = parts.spread(parts.max(excess * kept, 0.0))
            purged = kept & (excess <= np.maximum(0.5 * worst, 1.0))
            verdict = np.where(worst > 1, purged, self.admitted & (excess <= 1))
            # Factors that contradict each other could go out and come back for ever.
            if np.array_equal(verdict, kept) or (kept.tobytes() in tried and (worst <= 1).all()):
                break
            tried.add(kept.tobytes())
            self.kept = verdict

    @property
    def excess(self) -> np.ndarray:
        ratios = self.judged.values / self.thresholds.values
        return np.maximum(ratios, self.thresholds.coincidence(self.judged))

    def descend(self, weights: np.ndarray, options: Options) -> State:
        self._options.report(f"{int((weights == 0).sum())} factors rejected so far")
        return descend(weighted(self._active, weights[:, self.admitted]), self.state, options).state

    def strain(self, pulling: np.ndarray) -> np.ndarray:
        """How much each kept factor would give way, if these admitted ones pulled."""
        strain = np.zeros(pulling.shape)
        strain[:, self.admitted] = self._predict().strain(pulling[:, self.admitted])
        return strain

    def _begin(self, start: State) -> None:
        self.state, self.admitted, self._active = start, self.needed, self._core
        self.kept = np.broadcast_to(self.needed, self.thresholds.values.shape)
        self.judged = Surprises.of_nothing(self.kept.shape)
        self._prediction = self._predict()
        self._screen()
        if (self.suspects & self.needed).any():
            self._judge()
        self.at_first = self.judged

    def _guess_thresholds(self) -> None:
        """False factors that are in from the start spread their error, so those are muted first."""
        thresholds, judged = self.thresholds, self.judged
        if any(self.needed[population.members].any() for population in thresholds.populations):
            state, weights = self._muted(self._core, self.state)
            judged = self._exact(state, self.needed & (weights > _MUTED))[1]
        thresholds.guess(judged, self.admitted | thresholds.convincing(judged, self.admitted))

    def _muted(self, core: Problem, state: State) -> tuple[State, np.ndarray]:
        """A state and weights by a Cauchy loss as wide as the median residual, from equal weights."""
        weights = np.ones(self.kept.shape)
        for _ in range(_MUTING_ROUNDS):
            state = descend(weighted(core, weights[:, self.needed]), state, _ROUND).state
            own = squares(self.problem, state)
            weights = 1 / (1 + own / self.thresholds.medians(own, self.needed & self.suspects))
        return state, weights

    def _with_landmarks(self, start: State) -> State:
        """Without their loops closed one by one, most true sightings would look false."""
        scales = self.problem.by_batch(np.sqrt(self.thresholds.values / self.thresholds.stated))
        suspects = self.problem.by_batch(self.suspects)
        wary = [
            replace(batch, loss=Cauchy(3 * float(np.median(scale[:, own]))) if own.any() else None)
            for batch, scale, own in zip(self.problem.batches, scales, suspects, strict=True)
        ]
        whole = replace(self.problem, batches=wary)
        grown = landmarks.grow(only(whole, self.needed), start, self._options)
        # That leaves a landmark with its first sighting, even if all the others disagree.
        followed = np.repeat(self.trusted_links.diagonal() > 0, whole.structure.columns.widths)
        return self._muted(replace(self._core, held=whole.held | followed), grown)[0]

    def _grow(self) -> None:
        undecided, choosy = self.kept & self.suspects, True
        for stage in range(_MOST_STAGES):
            before = self.kept & ~undecided
            new = fitting = ~self.admitted & (
                self.judged.values <= _SCREEN * self.thresholds.values
            )
            if choosy:
                new = fitting & self.thresholds.convincing(self.judged, self.admitted)
            undecided = undecided | new
            self.admit(new)
            if stage and new.any():
                self._judge()
                undecided &= self.excess <= 1
            if undecided.any():
                self._graduate(undecided)
                self.review()
            if not np.array_equal(self.kept, before):
                self._screen()
            elif np.array_equal(new, fitting):
                break
            else:
                choosy = False
            undecided = np.zeros(new.shape, bool)

    def _graduate(self, undecided: np.ndarray) -> None:
        """Each weight falls from 1 to 0 around its threshold: gently at first, at last in a step."""

        def ratios() -> np.ndarray:
            own = np.zeros(undecided.shape)
            own[:, self.admitted] = np.nan_to_num(squares(self._active, self.state))
            return np.where(undecided, own / self.thresholds.values, 0.0)

        parts, excess = self.problem.parts.factors, ratios()
        steepness = parts.spread(1 / (2 * parts.max(excess, 1.0) - 1))
        unscreened = parts.spread(parts.any(undecided & self.needed))
        steepening = np.where(unscreened, _STEEPENING_UNSCREENED, _STEEPENING)
        for _ in range(_MOST_ROUNDS):
            falling = (np.sqrt(steepness * (steepness + 1) / excess) - steepness).clip(0, 1)
            weights = np.where(undecided, falling, self.kept)
            if ((weights == 0) | (weights == 1)).all():
                break
            self.state = self.descend(weights, _ROUND)
            excess, steepness = ratios(), steepening * steepness
        self.kept = np.where(undecided, excess <= 1, self.kept)

    def _predict(self) -> Prediction:
        return Prediction(self._active, self.state, self.kept[:, self.admitted])

    def _screen(self) -> None:
        self._decoys, waiting = decoys(self.problem, self.state), ~self.admitted
        self.thresholds.limit(self._decoys)
        if waiting.any():
            screened = self._prediction.sampled(self.problem, waiting, self._decoys)
            self.judged = self.judged.updated(waiting, screened)

    def _judge(self) -> None:
        self._prediction, self.judged = self._exact(self.state, self.kept)

    def _exact(self, state: State, kept: np.ndarray) -> tuple[Prediction, Surprises]:
        rows = np.repeat(self.admitted, self.problem.structure.pattern.heights)
        prediction = Prediction(self._active, state, kept[:, self.admitted])
        exact = prediction.exact(self.suspects[self.admitted], self._decoys[:, rows])
        return prediction, self.judged.updated(self.admitted & self.suspects, exact)


def _links(problem: Problem, factors: np.ndarray) -> scipy.sparse.csr_array:
    """Which block columns share one of the factors in a mask."""
    rows, columns = problem.structure.pattern.blocks
    own, shape = factors[rows], (len(factors), len(problem.structure.columns))
    incidence = scipy.sparse.csr_array((np.ones(own.sum()), (rows[own], columns[own])), shape)
    return incidence.T.tocsr() @ incidence


def _within_pieces(problem: Problem, links: scipy.sparse.csr_array) -> np.ndarray:
    """The factors between variables that the `links` already join."""
    pieces = components.of_matrix(links)[1]
    return np.concatenate(
        [
            (own.shape[1] > 1) & (pieces[own] == pieces[own[:, :1]]).all(1)
            for own in problem.structure.batch_columns
        ]
    )
