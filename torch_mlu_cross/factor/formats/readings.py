"""Settles what the noise of iSAM's records is.

iSAM writes the square root R of the information R'R. GTSAM's copies of its files have covariances
under the same tags, and TORO has information under `EDGE2` and `EDGE3`.
"""

import math

import numpy as np

from .record_noise import is_invalid
from .records import SQUARE_ROOT, Rows

FORMS = {
    SQUARE_ROOT: "square roots of the information, as iSAM writes them",
    "covariance": "covariances",
    "information": "information",
}
_TAGS = ("ODOMETRY", "LANDMARK", "POINT3", "EDGE2", "EDGE3")
# That of a heading which is spread evenly around the circle. No measurement says less.
_MOST_VARIANCE = math.pi**2 / 3


def settle(all_rows: list[Rows], chosen: str | None, repair: bool) -> list[str]:
    """Give each of these records the form that the user has `chosen`, or else the plausible one.

    Returns:
        Notes on what was taken, and on the choices that there were.
    """
    by_tag = {rows.tag: rows for rows in all_rows if rows.tag in _TAGS}
    if not chosen and "POINT3" not in by_tag and "EDGE3" in by_tag:
        _require_one_length(by_tag["EDGE3"])
    noisy = {tag: rows for tag, rows in by_tag.items() if len(rows.bare) < len(rows.lines)}
    if chosen:
        if not noisy:
            return [f"noise={chosen!r} changed nothing, as it is for {', '.join(_TAGS)} records"]
        return [_take(list(noisy.values()), chosen, "as asked")]
    if "POINT3" in by_tag:
        return [_take(list(noisy.values()), SQUARE_ROOT, "since POINT3 is iSAM's")] if noisy else []
    has_vertices = any(rows.tag.startswith("VERTEX") for rows in all_rows)
    if "EDGE3" in noisy:
        return [] if has_vertices else _settle_3d(noisy["EDGE3"], repair)
    notes = _settle_toro(noisy, has_vertices) if "EDGE2" in noisy else []
    return notes + (_settle_2d(noisy) if noisy else [])


def form_by_headings(entries: np.ndarray, default: str = "covariance") -> str:
    """The form under which fewer 2-D edges say nothing of the heading, by their last numbers."""
    counts = _count_implausible(entries)
    return min([default, *counts], key=counts.__getitem__)


def _count_implausible(entries: np.ndarray) -> dict[str, int]:
    # R is triangular, so the heading's variance is 1 / entry^2 whatever the correlations.
    return {
        "covariance": int(((entries <= 0) | (entries > _MOST_VARIANCE)).sum()),
        SQUARE_ROOT: int((entries < _MOST_VARIANCE**-0.5).sum()),
    }


def _settle_toro(noisy: dict[str, Rows], has_vertices: bool) -> list[str]:
    """Takes `EDGE2` out of `noisy`, unless it is iSAM's. TORO orders the triangle another way."""
    rows = noisy["EDGE2"]
    upper = rows.numbers[:, 3:]
    counts = _count_implausible(upper[:, -1])
    is_root = not counts[SQUARE_ROOT] and (upper[:, [0, 3]] > 0).all()
    is_covariance = not counts["covariance"] and not is_invalid(rows, "covariance").any()
    as_toro = is_invalid(rows, "information", rows.record.order)
    if as_toro.mean() > 0.5 and (is_root or is_covariance) and not has_vertices:
        return []
    del noisy["EDGE2"]
    if (upper == [1, 0, 0, 1, 0, 1]).all():
        rows.record = rows.record._replace(order=None)
        return ["the noise of EDGE2 is the identity, in g2o's order and not TORO's"]
    if as_toro.all() and not upper[:, 2].any():
        rows.refuse(
            0,
            "has its noise in the order xx xy xt yy yt tt, where TORO's is xx xy yy tt xt yt. Say "
            f"what it is with noise=, or --noise on the command line: {', '.join(FORMS)}",
        )
    if has_vertices:
        return []
    other = f"; {_option(SQUARE_ROOT)}" if is_root else ""
    return [f"read the noise of EDGE2 as information, in TORO's order{other}"]


def _settle_2d(noisy: dict[str, Rows]) -> list[str]:
    edges = [rows.numbers[:, -1] for tag, rows in noisy.items() if tag != "LANDMARK"]
    entries = np.concatenate([np.zeros(0), *edges])
    form = form_by_headings(entries, SQUARE_ROOT if "EDGE2" in noisy else "covariance")
    other = "covariance" if form == SQUARE_ROOT else SQUARE_ROOT
    if _count_implausible(entries)[other] > len(entries) / 2:
        reason = f"since as {FORMS[other].partition(',')[0]} they would say nothing of the headings"
        return [_take(list(noisy.values()), form, reason)]
    return [f"{_take(list(noisy.values()), form)}; {_option(other)}"]


def _settle_3d(rows: Rows, repair: bool) -> list[str]:
    down, across = np.triu_indices(6)
    is_root = (rows.numbers[:, 6:][:, down == across] > 0).all()
    if is_root and not repair and is_invalid(rows, "information").mean() > 0.5:
        return [_take([rows], SQUARE_ROOT, "since as information they are indefinite")]
    return [_take([rows], "information") + (f"; {_option(SQUARE_ROOT)}" if is_root else "")]


def _require_one_length(rows: Rows) -> None:
    """A TORO file gives noise on all edges or on none, so a short one among long ones is cut."""
    if 0 < len(rows.bare) < len(rows.lines):
        is_bare = np.isin(np.arange(len(rows.lines)), rows.bare)
        first, other = (8, 29) if is_bare[0] else (29, 8)
        rows.require(
            is_bare == is_bare[0],
            f"has {other} fields, but the one on line {rows.lines[0]} has {first}; is either cut "
            f"short? If not, {_option(SQUARE_ROOT)}",
        )


def _take(some: list[Rows], form: str, reason: str = "") -> str:
    for rows in some:
        rows.record = rows.record._replace(form=form, order=None)
    tags = " and ".join(rows.tag for rows in some)
    return f"read the noise of {tags} as {FORMS[form]}{reason and ', '}{reason}"


def _option(form: str) -> str:
    return f"noise={form!r}, or --noise {form}, reads it as {FORMS[form]}"
