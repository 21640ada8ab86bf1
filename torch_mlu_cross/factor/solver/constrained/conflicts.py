"""Names the constraints that cannot be met together."""

import numpy as np

from ...errors import listed
from ...problem.problem import Problem


def message(
    problem: Problem, sides: np.ndarray, is_equality: np.ndarray, weights: np.ndarray
) -> str:
    """From one graph's rows: those with a side are in the conflict, and the heaviest matter most.

    Each `constrain` has its turn, so that a long chain of dynamics does not crowd a bound out.
    """
    by_call: dict[int, list[str]] = {}
    for batch, (factors, first, _) in zip(
        problem.batches, problem.structure.batch_starts, strict=False
    ):
        own = np.flatnonzero(sides[first : first + len(batch) * batch.size] * batch.hard)
        for row in own[np.argsort(-weights[first + own], kind="stable")].tolist():
            factor, entry = divmod(row, batch.size)
            names = by_call.setdefault(int(batch.origin[0, factor]), [])
            name = ""
            if not names:
                name = problem.describe(factors + factor) + f" (entry {entry})" * (batch.size > 1)
                if not is_equality[first + row]:
                    side = "upper" if sides[first + row] > 0 else "lower"
                    name = f"the {side} {'bound of ' * (batch.model.name != 'bound')}{name}"
            names.append(name)
    calls = [
        names[0] + f" with {len(names) - 1} more of its kind" * (len(names) > 1)
        for _, names in sorted(by_call.items())
    ]
    return f"no step brings these constraints closer to being met together: {listed(calls)}"
