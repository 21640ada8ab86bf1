"""`Graph`: variables and the factors that join them."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import GraphError
from .factors.control import constraint_of
from .manifolds.custom import as_space
from .manifolds.groups import is_list_of_transforms
from .manifolds.laws import steps_can_keep
from .manifolds.protocol import Manifold, Space
from .manifolds.similarities import Sim3
from .manifolds.vectors import Vectors
from .model.factors import Factors, measurement_of
from .model.table import Selection
from .model.values import Snapshot, Values, snapshot_of
from .model.variables import Variables, VariablesLike, as_index, selection_of
from .pose import POSES, Pose, Poses
from .problem.contents import Contents
from .problem.linear_system import LinearSystem
from .problem.precision import Precision
from .result import Result, multipliers_of
from .solver.options import Options, deadline_after
from .tensors import as_float_tensor


class Graph:
    """A factor graph. It keeps references to the tensors that it is given, and copies none.

    Args:
        batch: makes this that many graphs of one structure, solved in one call. Any guess, data or
            noise may then have that axis first.
        dtype: float32 or float64, in which it linearises. Left out, the solver chooses, and a
            result is float32 if every tensor given as a guess or as data is, unless that would lose
            digits that matter against the noise.

    Attributes:
        notes: what `read` has to say about the file.
    """

    def __init__(self, *, batch: int | None = None, dtype: torch.dtype | None = None) -> None:
        self.notes: list[str] = []
        self._contents = Contents(Precision(batch, dtype))

    @property
    def poses(self) -> Variables:
        """All poses. Those of a file are in the order of their ids.

        A Sim(3) file's are similarities, and a COLMAP model's leave out its rigs' sensors.
        """

        def is_pose(space: Space, name: str) -> bool:
            if isinstance(space, Poses):
                return name != "rig sensor"
            return space == Sim3 and name == "pose"

        return self._all("poses", is_pose)

    @property
    def landmarks(self) -> Variables:
        """All vectors that are named "landmark", as a file's are."""
        return self._all("landmarks", lambda space, name: name == "landmark")

    @property
    def factors(self) -> tuple[Factors, ...]:
        """What each `add` returned, but for those that have been removed."""
        return tuple(self._contents.store.handles.values())

    def variables(self, name: str, ids: int | Sequence[int] | None = None) -> Variables:
        """The variables of a name, such as a file's "intrinsics", or those with the given id or ids."""
        if ids is None:
            return self._all(f"variables named {name!r}", lambda space, own: own == name)
        wanted: Any = ids.tolist() if hasattr(ids, "tolist") else ids

        def of_space(space: Space) -> Variables:
            return self._all(name, lambda *found: found == (space, name))

        # Variables of one name may be of several sizes, and the ids tell which is meant.
        for space in self._contents.tables:
            with contextlib.suppress(GraphError):
                return of_space(space).with_ids(wanted)
        raise GraphError(
            f"this graph has no variables of one size named {name!r} with ids {wanted}"
        )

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
        first: Any = guess[0] if is_list_of_transforms(guess) else guess  # type: ignore[index]
        if not isinstance(first, Pose | int):
            raise GraphError(f"add_poses takes a Pose or a count, not a {type(guess).__name__}")
        found = first.dim if isinstance(first, Pose) else dim
        if found not in (2, 3) or dim not in (None, found):
            raise GraphError("add_poses needs a Pose, or a count and dim=2 or dim=3")
        return self.add_variables(POSES[found], guess, ids=ids, name=name)

    def add_vectors(
        self,
        guess: Any,
        *,
        dim: int | None = None,
        ids: int | Iterable[int] | None = None,
        name: str = "vector",
    ) -> Variables:
        """Add a vector for a (dim,) or (n, dim) `guess`, or a number of them, of `dim` zeros."""
        found = dim if isinstance(guess, int) else sum(as_float_tensor(guess, "guess").shape[-1:])
        if not isinstance(found, int) or found < 1 or dim not in (None, found):
            raise GraphError("add_vectors needs a (dim,) or (n, dim) guess, or a count and dim")
        return self.add_variables(Vectors(found), guess, ids=ids, name=name)

    def add_variables(
        self,
        manifold: Manifold,
        guess: Any,
        *,
        ids: int | Iterable[int] | None = None,
        name: str | None = None,
    ) -> Variables:
        """Add variables on `SO2`, `SO3`, `S2`, `Sim3` or a `Manifold` of your own.

        Args:
            guess: one value or a row of them, or else a count of variables at the identity. Values
                are a `Rotation`, a `Similarity`, or for any other manifold a (..., size) tensor.
            ids, name: as in `add_poses`. The name defaults to the manifold's.
        """
        space = as_space(manifold)
        name = space.noun if name is None else name
        return Variables(self._contents.add_variables(space, guess, ids, name))

    def add(
        self,
        factors: Factors,
        *,
        sigmas: Any = None,
        covariance: Any = None,
        information: Any = None,
        loss: Any = None,
        trusted: Any = False,
    ) -> Factors:
        """Add factors, and return the handle by which they can be updated or removed.

        Args:
            sigmas: a number, or (..., m) for residuals of m entries, or (..., 1) for one number
                for each factor. With no noise in any form, every sigma is 1.
            covariance, information: (..., m, m). Information may be singular.
            loss: in place of the square s of a whitened residual: one such as `Huber(scale)`, or
                your own torch function of s, which acts on each entry of a tensor.
            trusted: a bool, or one for each factor. The robust mode never rejects these.
        """
        forms = {"sigmas": sigmas, "covariance": covariance, "information": information}
        return self._contents.add_factors(measurement_of(factors), forms, loss, trusted)

    def constrain(
        self, factors: Factors | VariablesLike, *, lower: Any = None, upper: Any = None
    ) -> Factors:
        """Add factors as hard constraints, which cost nothing, and return their handle.

        With no bounds their residuals must be zero. An obstacle or a limit must not be passed.

        Args:
            factors: or vectors, whose own entries are then what is bounded.
            lower, upper: bounds on the residuals, shaped as `sigmas` are. Either may be left out,
                and any entry may be infinite.
        """
        measurement, bounds = constraint_of(factors, lower, upper)
        return self._contents.add_factors(measurement, {}, hard=True, bounds=bounds)

    def remove(self, what: Factors | VariablesLike, at: Any = None) -> None:
        """Remove factors, by the handle that `add` returned, or variables with all their factors.

        Everything else keeps its handle, and earlier results stay as they were.

        Args:
            at: an index of the factors to remove, as a position in `result.rejected`. Left out, it
                is all of them. The others keep their positions, and `update` takes data for all.
        """
        contents = self._contents
        if isinstance(what, Factors):
            number = contents.store.number_of(what)
            positions = _picked(measurement_of(what).count, at, "at", f"{what}")
            contents.store.remove(number, positions)
        elif at is not None:
            raise GraphError("at picks among factors; to remove some variables, index them")
        else:
            contents.remove_variables(self._own(what, "what is removed, unless it is factors,"))

    def marginalize(self, *variables: VariablesLike, at: Values) -> None:
        """Take variables out, and leave what their factors say of the others as dense priors.

        A prior keeps its linearisation point, and passes no gradient on to what it stands for.

        Args:
            at: the values at which to linearise, such as a result. Factors that a robust solve
                has rejected are dropped.
        """
        # It loads SciPy and Numba, which importing the package must not.
        from .marginalization import marginalize

        selections = [self._own(some, "what is marginalised") for some in variables]
        snapshot, dropped = snapshot_of(at), set()
        for one in at.rejected if isinstance(at, Result) else ():
            number = self._contents.store.number_given(one.factors)
            if number is None:
                raise GraphError(
                    "this result rejects the factors of another graph, or of a copy of this one; "
                    "solve this graph from it, with optimize(result, robust=True), and pass that"
                )
            dropped.add((number, one.position, one.graph))
        with torch.inference_mode(False), torch.no_grad():
            marginalize(self._contents, selections, snapshot, dropped)

    def fix(self, variables: VariablesLike, values: Any = None, *, entries: Any = None) -> None:
        """Keep these variables at their guess, as g2o's `FIX` does.

        Args:
            values: a result, or a value for each, which takes the place of their guess.
            entries: an index of the entries to keep, and the others stay free. A pose's are those of
                `Pose.vector`: `slice(3)` is a 3-D position, and `slice(3, 6)` its rotation.
        """
        selection = self._own(variables, "what is fixed")
        space, chosen = selection.table.space, None
        if entries is not None:
            chosen = np.unique(_picked(space.size, entries, "entries", f"{space}")).tolist()
            if len(chosen) == space.size:
                chosen = None
            elif not steps_can_keep(space, chosen):
                raise GraphError(
                    f"the steps of {space} mix the entries {chosen} with others, so those cannot be "
                    "fixed alone; fix a whole translation or rotation, or use graph.constrain"
                )
        if values is not None:
            given = values[variables] if isinstance(values, Values) else values
            self._contents.set_guess(selection, self._around_fixed(selection, given, chosen))
        selection.table.fix(selection.serials.ravel(), chosen)
        self._contents.store.journals.variables(selection)

    def free(self, variables: VariablesLike) -> None:
        """Undo `fix`, for all entries of these variables."""
        selection = self._own(variables, "what is freed")
        selection.table.free(selection.serials.ravel())
        self._contents.store.journals.variables(selection)

    def guess(self) -> Values:
        """The values with which the variables were added, or at which they were fixed."""
        return Values(self._contents.guess())

    def cost(self, values: Values | None = None) -> Tensor:
        """The cost at `values`, or else at the guess. It is differentiable, and () or (batch,)."""
        contents, given = self._contents, _snapshot(values)
        form = contents.working_format(given)
        state = contents.state(given, form)
        total = torch.zeros(form.graphs, dtype=form.dtype, device=form.device)
        for batch in contents.store.read(form, contents.rosters):
            if not batch.hard:
                total = total + batch.costs(batch.residuals(batch.gather(state))).sum(1)
        return (total if form.batched else total[0]).to(contents.result_format(given).dtype)

    def linearize(self, values: Values | None = None) -> LinearSystem:
        """The Jacobian and residual at `values`, or else at the guess."""
        contents, given = self._contents, _snapshot(values)
        form = contents.working_format(given)
        with torch.no_grad():
            problem, state = contents.problem(form), contents.state(given, form)
            return LinearSystem(problem, problem.evaluate(state, jacobian=True))

    def uncompiled(self) -> dict[Factors, str]:
        """The factors that a solve would now evaluate in torch, each with the reason.

        All others run as machine code. The keys are the handles that `add` returned.
        """
        contents = self._contents
        with torch.no_grad():
            problem = contents.problem(contents.working_format(None))
            reasons = zip(problem.batches, problem.why_not_compiled(), strict=True)
        found = {n: why for batch, why in reasons if why for n in batch.origin[0].tolist()}
        return {contents.store.handles[number]: found[number] for number in sorted(found)}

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
        time_limit: float | None = None,
        unroll: int | None = None,
        retries: int = 16,
    ) -> Result:
        """Minimise the cost. The graph stays as it was.

        The values are differentiable with respect to the data, the noise, the guess of a fixed
        variable, and whatever tensors a custom factor uses.

        Args:
            start: values to begin from in place of the guess, such as an earlier result, whose
                multipliers and active constraints are then the first guess too.
            initialize: whether to work out a start from the measurements. By default it does so
                unless `start` or `unroll` is given.
            method: "gauss-newton", which shortens or damps a step only if it fails, or
                "levenberg-marquardt".
            tolerance: converged when an undamped step would lower the cost by less than
                `tolerance * cost`, or by no more than rounding. The default is 1e-9, or 1e-14 if
                a gradient is wanted.
            step_tolerance: converged, too, when no entry of such a step is larger than this.
            constraint_tolerance: and only if no constraint is off by more than this, or than
                rounding.
            elimination: "cholesky"; "qr", which is slower and never forms the normal equations; or
                for a scene "schur" or "iterative-schur". By default it is Cholesky, or for a large
                scene what should be fastest, and QR takes over if that loses too many digits.
            robust: find the factors that disagree with the rest, among those not `trusted`, and
                solve without them.
            progress: is called with a line of text after each step.
            time_limit: in seconds. Once they have passed, the solve takes no further step, and
                returns its best point with the reason "time_limit". Finding the first start and
                the search of `robust` are not cut short.
            unroll: take exactly this many steps, in place of `max_iterations`. The gradient is then
                the derivative of those very steps, converged or not, and reaches the guess too.
            retries: a plan among obstacles that is not feasible is solved again from so many other
                starts, as one batch. This is part of `initialize`.

        Raises:
            UnderconstrainedError: the factors leave some variables undetermined.
        """
        # It loads SciPy and Numba, which importing the package must not.
        from .solve import solve

        options = Options(
            method,
            max_iterations,
            tolerance,
            step_tolerance,
            progress,
            elimination,
            constraint_tolerance,
            initialize=start is None and not unroll if initialize is None else initialize,
            robust=robust,
            deadline=deadline_after(time_limit),
            multipliers=multipliers_of(start),
            unroll=unroll,
            retries=retries,
        )
        contents = self._contents
        return Result(solve(contents, _snapshot(start), options), contents.store)

    def step(self, start: Values | None = None, **options: Any) -> Result:
        """Take one step from `start`, or else from the guess. Options are those of `optimize`."""
        return self.optimize(start, initialize=False, max_iterations=1, **options)

    def __repr__(self) -> str:
        contents = self._contents
        counts = [f"{len(roster)} {space}" for space, roster in contents.rosters.items()]
        factors = sum(int(entry.kept.sum()) for entry in contents.store.entries.values())
        return f"<Graph: {', '.join([*counts, f'{factors} factors'])}>"

    def _all(self, what: str, wanted: Callable[[Space, str], bool]) -> Variables:
        found = []
        for space, table in self._contents.tables.items():
            present = table.roster.serials.tolist()
            names = [table.labels.of(one)[0] for one in present]
            fits = {name: wanted(space, name) for name in set(names)}
            serials = [one for one, name in zip(present, names, strict=True) if fits[name]]
            if serials:
                found.append(Variables(Selection(table, np.array(serials))))
        if len(found) > 1:
            raise GraphError(f"this graph has {what} of {len(found)} sizes")
        if not found:
            raise GraphError(f"this graph has no {what}")
        return found[0]

    def _around_fixed(self, selection: Selection, given: Any, chosen: list[int] | None) -> Any:
        """`given`, but for the entries that are fixed already and are not among the `chosen`."""
        table, variables = selection.table, Variables(selection)
        if chosen is None:
            return given
        kept = table.fixed_entries()
        kept[chosen] = False
        if not kept[:, table.roster.slots_of(selection.serials)].any():
            return given
        old, new = (snapshot_of(x) for x in (self.guess(), self.guess().replace(variables, given)))
        before, after = old.state[table.space], new.state[table.space]
        merged = torch.where(torch.from_numpy(kept[:, None]).to(after.device), before, after)
        return Values(new._replace(state={table.space: merged}))[variables]

    def _own(self, variables: VariablesLike, what: str) -> Selection:
        return self._contents.own(selection_of(variables, what))


def contents_of(graph: Graph) -> Contents:
    return graph._contents


def _snapshot(values: Values | None) -> Snapshot | None:
    return None if values is None else snapshot_of(values)


def _picked(count: int, index: Any, name: str, owner: str) -> np.ndarray:
    """The positions below `count` that a user's index picks. None picks all."""
    index = list(index) if isinstance(index, tuple) else as_index(index)
    try:
        return np.arange(count) if index is None else np.arange(count)[index].ravel()
    except IndexError:
        raise GraphError(
            f"{name} must be an index into the {count} of {owner}, not {index!r}"
        ) from None
