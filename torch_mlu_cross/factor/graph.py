"""`Graph`: variables and the factors that join them."""

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from . import group, noise
from .errors import GraphError
from .losses import Loss
from .model import Factors, kind_of
from .pose import Pose
from .result import LinearSystem, Result
from .tensors import as_float_tensor
from .variables import Kind, State, Table, Values, Variables, new_ids

if TYPE_CHECKING:
    from .problem import Problem
    from .structure import Structure

_DTYPES = (torch.float32, torch.float64)


class Graph:
    """A factor graph. It keeps references to the tensors that it is given, and copies none.

    Args:
        batch: makes this that many graphs of one structure, solved in one call. Any guess, data or
            noise may then have that axis first.
        dtype: float32 or float64, in which it linearises. Left out, it is float32 only if every
            tensor given as a guess or as data is.

    Attributes:
        notes: what `read` has to say about the file.
    """

    def __init__(self, *, batch: int | None = None, dtype: torch.dtype | None = None) -> None:
        if batch is not None and (not isinstance(batch, int) or batch < 1):
            raise GraphError(f"batch must be a positive integer, not {batch!r}")
        if dtype is not None and dtype not in _DTYPES:
            raise GraphError(f"a graph is float32 or float64, not {dtype}")
        self.notes: list[str] = []
        self._batch, self._dtype = batch, dtype
        self._dtypes_seen: set[torch.dtype] = set()
        self._device = torch.device("cpu")
        self._tables: dict[Kind, Table] = {}
        self._ids: dict[str, set[int]] = {}
        self._added: list[Factors] = []
        self._structure: tuple[Any, Structure] | None = None
        # What a reader wants its writer to know.
        self._source: Any = None

    @property
    def poses(self) -> Variables:
        """All poses. Those of a file are in the order of their ids."""
        return self._all("poses", lambda table, name: table.kind.is_pose)

    @property
    def landmarks(self) -> Variables:
        """All vectors that are named "landmark", as a file's are."""
        return self._all("landmarks", lambda table, name: name == "landmark")

    @property
    def factors(self) -> tuple[Factors, ...]:
        """What each `add` returned."""
        return tuple(self._added)

    def add_poses(
        self,
        guess: Pose | int,
        *,
        dim: int | None = None,
        ids: int | Iterable[int] | None = None,
        name: str = "pose",
    ) -> Variables:
        """Add a pose for each in `guess`, or a number of them in `dim` dimensions at the identity.

        `ids` count on from the last by default. They and `name` appear in files and messages.
        """
        if not isinstance(guess, Pose | int):
            raise GraphError(f"add_poses takes a Pose or a count, not a {type(guess).__name__}")
        found = guess.dim if isinstance(guess, Pose) else dim
        if found not in (2, 3) or dim not in (None, found):
            raise GraphError("add_poses needs a Pose, or a count and dim=2 or dim=3")
        return self._add_variables(Kind(True, found), guess, ids, name)

    def add_vectors(
        self,
        guess: Any,
        *,
        dim: int | None = None,
        ids: int | Iterable[int] | None = None,
        name: str = "vector",
    ) -> Variables:
        """Add a vector for a (dim,) or (n, dim) `guess`, or a number of them, of `dim` zeros."""
        if not isinstance(guess, int):
            self._observe(guess)
            guess = as_float_tensor(guess, "guess")
        found = dim if isinstance(guess, int) else guess.shape[-1] if guess.dim() else None
        if not isinstance(found, int) or found < 1 or dim not in (None, found):
            raise GraphError("add_vectors needs a (dim,) or (n, dim) guess, or a count and dim")
        return self._add_variables(Kind(False, found), guess, ids, name)

    def add(
        self,
        factors: Factors,
        *,
        sigmas: Any = None,
        covariance: Any = None,
        information: Any = None,
        loss: Loss | None = None,
        trusted: Any = False,
    ) -> Factors:
        """Add factors, and return the handle by which they can be updated.

        Args:
            sigmas: a number, or (..., m) for residuals of m entries, or (..., 1) for one number
                for each factor. With no noise in any form, every sigma is 1.
            covariance, information: (..., m, m). Information may be singular.
            loss: `Huber` or `Cauchy`, in place of the square.
            trusted: a bool, or one for each factor. The robust mode never rejects these.
        """
        if not isinstance(factors, Factors):
            raise GraphError(f"add takes factors, such as between(...), not {factors!r}")
        if loss is not None and not isinstance(loss, Loss):
            raise GraphError(f"loss must be Huber(scale) or Cauchy(scale), not {loss!r}")
        for variables in factors._variables:
            self._require_own(variables)
        own = copy.copy(factors)
        for name in own._typed:
            self._observe(own._data[name])
        if own._size is None:
            own._size = self._probe_size(own)
        forms = {"sigmas": sigmas, "covariance": covariance, "information": information}
        own._noise = noise.choose(own._size, **forms) or own._noise
        own._loss = loss
        trusted = np.array(trusted.tolist() if isinstance(trusted, Tensor) else trusted)
        if trusted.dtype != bool or trusted.shape not in ((), own.shape):
            raise GraphError(f"trusted must be a bool or {own.shape} of them")
        own._trusted = np.broadcast_to(trusted, own.shape)
        group.tensors_of(own, self._format())
        self._added.append(own)
        self._structure = None
        return own

    def constrain(self, factors: Factors) -> Factors:
        """Add factors as hard constraints: their residuals must be zero, and cost nothing."""
        own = self.add(factors)
        own._hard, own._noise = True, None
        return own

    def fix(self, variables: Variables) -> None:
        """Keep these variables at their guess, as g2o's `FIX` does."""
        self._require_own(variables)
        variables._table.fixed.update(variables._index.ravel().tolist())
        self._structure = None

    def guess(self) -> Values:
        """The values with which the variables were added."""
        return Values(self._tables, self._state(None), self._batch is not None)

    def cost(self, values: Values | None = None) -> Tensor:
        """The cost at `values`, or else at the guess. It is differentiable, and () or (batch,)."""
        form, state = self._format(), self._state(values)
        total = torch.zeros(form.graphs, dtype=form.dtype, device=form.device)
        for like in group.collect(self._added, form):
            if not like.hard:
                total = total + like.costs(like.residuals(like.gather(state))).sum(1)
        return total[0] if self._batch is None else total

    def linearize(self, values: Values | None = None) -> LinearSystem:
        """The Jacobian and residual at `values`, or else at the guess."""
        with torch.no_grad():
            problem = self._problem()
            return LinearSystem(problem, problem.evaluate(self._state(values), jacobian=True))

    def optimize(
        self,
        start: Values | None = None,
        *,
        initialize: bool | None = None,
        method: str = "gauss-newton",
        max_iterations: int = 200,
        tolerance: float | None = None,
        step_tolerance: float = 0.0,
        constraint_tolerance: float = 1e-10,
        elimination: str | None = None,
        robust: bool = False,
        progress: Callable[[str], None] | None = None,
    ) -> Result:
        """Minimise the cost. The graph stays as it was.

        The values are differentiable with respect to the data, the noise, the guess of a fixed
        variable, and whatever tensors a custom factor uses.

        Args:
            start: values to begin from in place of the guess, such as an earlier result.
            initialize: whether to work out a start from the measurements. By default it does so
                unless `start` is given.
            method: "gauss-newton", which shortens or damps a step only if it fails, or
                "levenberg-marquardt".
            tolerance: converged when an undamped step would lower the cost by less than
                `tolerance * cost`, or by no more than rounding. The default is 1e-9, or 1e-14 if
                a gradient is wanted.
            step_tolerance: converged, too, when no entry of such a step is larger than this.
            constraint_tolerance: and only if no constraint's residual is larger than this, or than
                rounding.
            elimination: "cholesky", or "qr", which is slower and never forms the normal equations.
                By default it is Cholesky, and QR takes over if that loses too many digits.
            robust: find the factors that disagree with the rest, among those not `trusted`, and
                solve without them.
            progress: is called with a line of text after each step.

        Raises:
            UnderconstrainedError: the factors leave some variables undetermined.
        """
        from . import solver

        options = solver.Options(
            method,
            max_iterations,
            tolerance,
            step_tolerance,
            progress,
            elimination,
            constraint_tolerance,
        )
        initialize = start is None if initialize is None else initialize
        solution = solver.solve(self._problem, self._start(start), options, initialize, robust)
        return Result(solution, self._added)

    def step(self, start: Values | None = None, **options: Any) -> Result:
        """Take one step from `start`, or else from the guess. Options are those of `optimize`."""
        return self.optimize(start, initialize=False, max_iterations=1, **options)

    def __repr__(self) -> str:
        counts = [f"{len(table.ids)} {kind}" for kind, table in self._tables.items()]
        factors = sum(factors._trusted.size for factors in self._added)
        return f"<Graph: {', '.join([*counts, f'{factors} factors'])}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_structure": None}

    def _add_variables(
        self, kind: Kind, guess: Pose | Tensor | int, ids: Any, name: str
    ) -> Variables:
        if isinstance(guess, int):
            if guess < 0:
                raise GraphError(f"cannot add {guess} variables")
            shape: tuple[int, ...] = (guess,)
        else:
            leading = guess.shape if isinstance(guess, Pose) else guess.shape[:-1]
            shape = tuple(leading[-1:])
            self._format().rows(guess, shape, 1, f"the guess for {name}")
        count = shape[0] if shape else 1
        taken = self._ids.setdefault(name, set())
        ids = new_ids(ids, count, taken, name)
        if isinstance(guess, Pose):
            self._observe(guess)
        taken.update(ids)
        table = self._tables.setdefault(kind, Table(kind))
        index = np.arange(len(table.ids), len(table.ids) + count).reshape(shape)
        table.ids += ids
        table.names += [name] * count
        table.guesses.append((shape, None if isinstance(guess, int) else guess))
        self._structure = None
        return Variables(table, index)

    def _all(self, what: str, wanted: Callable[[Table, str], bool]) -> Variables:
        found = [
            Variables(table, np.array(index))
            for table in self._tables.values()
            if (index := [i for i, name in enumerate(table.names) if wanted(table, name)])
        ]
        if len(found) > 1:
            raise GraphError(f"this graph has {what} of {len(found)} sizes")
        if not found:
            raise GraphError(f"this graph has no {what}")
        return found[0]

    def _require_own(self, variables: Variables) -> None:
        if self._tables.get(kind_of(variables, "the argument")) is not variables._table:
            raise GraphError("these variables belong to another graph")

    def _observe(self, value: Any) -> None:
        tensor = value.t if isinstance(value, Pose) else value
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            self._dtypes_seen.add(tensor.dtype)
            if not tensor.is_cpu:
                self._device = tensor.device

    def _format(self) -> group.Format:
        single = bool(self._dtypes_seen) and torch.float64 not in self._dtypes_seen
        dtype = self._dtype or (torch.float32 if single else torch.float64)
        return group.Format(self._batch, dtype, self._device)

    def _probe_size(self, factors: Factors) -> int:
        """The length of a custom residual, from one call."""
        form = self._format()
        if factors.shape == (0,):
            raise GraphError(f"{factors._model.name}: there are no variables to apply it to")
        data = [group.components_first([x[:1, :1]]) for x in group.tensors_of(factors, form)]
        ones = torch.ones((), dtype=form.dtype, device=form.device)
        with torch.no_grad():
            arguments = [ones.expand(v._table.kind.size, 1, 1) for v in factors._variables]
            size = len(factors._model.residual(*arguments, *data))
        if size == 0:
            raise GraphError(f"{factors._model.name} returned an empty residual")
        return size

    def _state(self, values: Values | None) -> State:
        """The guess, with `values` in its place for all but the variables that were added later."""
        form = self._format()
        state = {kind: group.guess_of(table, form) for kind, table in self._tables.items()}
        if values is None:
            return state
        if not isinstance(values, Values):
            raise GraphError(f"expected a result or graph.guess(), not a {type(values).__name__}")
        for kind, given in values._state.items():
            if self._tables.get(kind) is not values._tables[kind]:
                raise GraphError("these values belong to another graph")
            later = state[kind][..., given.shape[-1] :]
            state[kind] = torch.cat([given.to(later), later], -1)
        return state

    def _start(self, values: Values | None) -> State:
        """Where a solve starts. A fixed variable is at its guess, and `values` pass on no gradient."""
        state = self._state(None)
        if values is None:
            return state
        for kind, given in self._state(values).items():
            fixed = torch.zeros(given.shape[-1], dtype=torch.bool)
            fixed[list(self._tables[kind].fixed)] = True
            given = given.detach()
            state[kind] = (
                torch.where(fixed.to(given.device), state[kind], given) if fixed.any() else given
            )
        return state

    def _problem(self) -> "Problem":
        from .problem import Problem, Stopwatch
        from .structure import Columns, Structure

        if not any(table.ids for table in self._tables.values()):
            raise GraphError("this graph has no variables")
        form, stopwatch = self._format(), Stopwatch()
        with stopwatch("set-up"):
            groups = group.collect(self._added, form)
            # An update can change the form of a noise, and with it which factors are alike.
            grouping = [like.origin[0].tobytes() for like in groups]
            if self._structure is None or self._structure[0] != grouping:
                columns = Columns(self._tables, groups)
                fixed = np.zeros(len(columns), bool)
                for kind, table in self._tables.items():
                    fixed[columns.of_kind[kind][list(table.fixed)]] = True
                self._structure = grouping, Structure(columns, groups, fixed)
        structure = self._structure[1]
        held = np.zeros((form.graphs, structure.columns.starts[-1]), bool)
        return Problem(form, groups, structure, held, stopwatch)
