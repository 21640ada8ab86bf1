"""Says which motions of the world account for what a graph leaves undetermined."""

import numpy as np
import torch

from ..manifolds.protocol import Space
from ..problem.problem import Evaluation, Problem
from ..sparse import products

# The central differences below are exact to about the square of this.
_NUDGE = 1e-5


def free_motions(problem: Problem, here: Evaluation, graph: int, loose: np.ndarray) -> str:
    """A last sentence for a message, such as ". What is free: scale", or nothing.

    The `loose` scalar columns are moved together by each generator of translation, rotation and
    scale. A kind is free if adding its generators adds a combination that changes no residual.
    """
    assert here.jacobian is not None
    columns, pattern = problem.structure.columns, problem.structure.pattern
    involved = columns.any_of(loose)
    spaces = [s for s, own in columns.of_space.items() if s.world_dim and involved[own].any()]
    frames = [space for space in spaces if space.anchors]
    if not frames:
        return ""
    dim = frames[0].world_dim
    assert dim
    generators = np.zeros((3 * dim - 2, columns.starts[-1]))
    for space in spaces:
        if space.world_dim == dim:
            own = involved[columns.of_space[space]]
            x = here.state[space][:, graph].cpu().double()[:, torch.from_numpy(own)]
            generators[:, columns.scalars(space)[:, own]] = _velocities(space, x, dim)
    jacobian = here.jacobian[graph : graph + 1]
    lengths = np.sqrt(
        products.transposed_times(pattern, jacobian**2, np.ones_like(here.residuals[:1]))
    )
    # In the columns' own scale, where a change of the residuals can be held against the step.
    steps = generators * np.where(lengths > 0, lengths, 1.0)
    held = steps * problem.still[graph]
    images = np.concatenate([products.times(pattern, jacobian, one[None]) for one in generators])
    tolerance = torch.finfo(problem.form.dtype).eps ** 0.5

    free, found = [], 0
    for name, count in (("position", dim), ("orientation", 3 * dim - 3), ("scale", 3 * dim - 2)):
        resisted = np.concatenate([images[:count], held[:count]], 1)
        if (nullity := _nullity(steps[:count], resisted, tolerance)) > found:
            free.append(name)
        found = nullity
    return f". What is free: {', '.join(free)}" if free else ""


def _velocities(space: Space, x: torch.Tensor, dim: int) -> np.ndarray:
    """(generators, tangent size, variables): the steps of (size, variables) points."""
    found = []
    for generator in torch.eye(3 * dim - 2, dtype=x.dtype):
        ahead, behind = (
            space.local(x, space.moved(x, h * generator[:-1, None], 1 + h * float(generator[-1])))
            for h in (_NUDGE, -_NUDGE)
        )
        found.append(((ahead - behind) / (2 * _NUDGE)).numpy())
    return np.stack(found)


def _nullity(steps: np.ndarray, resisted: np.ndarray, tolerance: float) -> int:
    """How many independent combinations of the rows move something, and meet no resistance."""
    norms = np.linalg.norm(steps, axis=1, keepdims=True).clip(min=1e-300)
    left, values, _ = np.linalg.svd(steps / norms, full_matrices=False)
    unit_steps = (left / values.clip(min=1e-300)).T[values > 1e-8]
    gram = unit_steps @ (resisted / norms)
    return len(gram) - int((np.linalg.svd(gram, compute_uv=False) > tolerance).sum())
