"""What the search for false factors tells the user: the noise that it saw, and what it cannot decide."""

import numpy as np

from ..errors import listed
from .outliers import Search

# The noise is worth a note when it is so many times the stated, or the stated so many times it.
_MISSTATED = 3
# A rejection is close within this factor of the threshold.
_CLOSE = 2
# The range of `coincidence` that is close. It is wider above, where true factors with long tails lie.
_KEPT_CLOSE, _REJECTED_CLOSE = 0.7, 4
# A factor is unchecked if this share of its own decoys would have been kept.
_UNCHECKED = 0.75
_MOST_NAMES = 24


def notes(search: Search, contested: np.ndarray) -> list[str]:
    problem, found = search.problem, _scale_notes(search)
    doubtful = contested | _is_close(search) | _is_unchecked(search)
    for verdict, which in (("kept", search.kept), ("rejected", ~search.kept)):
        names = [
            problem.describe(factor) + (f" in graph {graph}" if problem.form.batched else "")
            for graph, factor in np.argwhere(doubtful & which).tolist()
        ]
        if names:
            found.append(
                f"the evidence cannot tell true from false for these doubtful factors, which were "
                f"{verdict}: {listed(names, _MOST_NAMES)}"
            )
    return found


def _scale_notes(search: Search) -> list[str]:
    thresholds = search.thresholds
    names = np.array([population.name for population in thresholds.populations])
    found = []
    for name in dict.fromkeys(names.tolist()):
        scales = thresholds.scales[:, names == name]
        scales = scales[(scales > _MISSTATED) | (scales < 1 / _MISSTATED)]
        if len(scales):
            span = " to ".join(dict.fromkeys(f"{x:.2g}" for x in (scales.min(), scales.max())))
            found.append(
                f"judged the {name} factors by the noise seen in them, {span} times the stated"
            )
    given_up = [
        population.name
        for population, learning in zip(thresholds.populations, thresholds.learning.T, strict=True)
        if not search.kept[~learning][:, population.members].all()
    ]
    return found + [
        f"too few of the {name} factors agree to show their noise, so they were judged by the "
        "stated noise, and the verdicts are doubtful"
        for name in dict.fromkeys(given_up)
    ]


def _is_close(search: Search) -> np.ndarray:
    """The largest of many true errors is near the threshold too, so of the kept only chance counts."""
    coincidence = search.thresholds.coincidence(search.judged)
    near = search.judged.values < _CLOSE * search.thresholds.values
    return np.where(search.kept, coincidence > _KEPT_CLOSE, near & (coincidence < _REJECTED_CLOSE))


def _is_unchecked(search: Search) -> np.ndarray:
    """A variable's only factor is unchecked too, but it can mislead no other."""
    structure = search.problem.structure
    degrees = np.bincount(structure.pattern.blocks[1])
    alone = [
        ((degrees[own] == 1) & ~structure.fixed[own]).any(1) for own in structure.batch_columns
    ]
    passing = (search.judged.decoy_values <= search.thresholds.values[..., None]).mean(-1)
    return search.kept & search.suspects & ~np.concatenate(alone) & (passing >= _UNCHECKED)
