"""A guess for the poses that a file gives no vertex line."""

import numpy as np
import torch
from torch import Tensor

from ..manifolds.groups import LieGroup


def chain(
    group: LieGroup, guess: Tensor, known: np.ndarray, ends: np.ndarray, measured: Tensor
) -> Tensor:
    """Compose edges outward from the `known` poses, by consecutive ids wherever those connect.

    `guess` and `measured` are laid out as `group` stores them, and `ends` is (2, edges). A part with no
    known pose has its first at the origin.
    """
    from scipy.sparse import coo_array, csgraph

    root = count = len(known)
    low, high = np.sort(ends, 0)
    pairs, edge_of_pair = np.unique(low * count + high, return_index=True)
    low, high = low[edge_of_pair], high[edge_of_pair]
    parts = csgraph.connected_components(
        coo_array((np.ones(len(low)), (low, high)), (count, count))
    )[1]
    firsts = np.unique(parts, return_index=True)[1]
    anchors = np.union1d(np.flatnonzero(known), firsts[~np.isin(parts[firsts], parts[known])])

    # One tree over everything: an extra root holds the anchors, by the cheapest links of all.
    lengths = np.concatenate([np.where(high - low == 1, 2.0, 3.0), np.ones(len(anchors))])
    links = np.concatenate([low, anchors]), np.concatenate([high, np.full(len(anchors), root)])
    tree = csgraph.minimum_spanning_tree(
        coo_array((lengths, tuple(x.astype(np.int32) for x in links)), (count + 1, count + 1))
    )
    parent = csgraph.breadth_first_order(tree, root, directed=False)[1].astype(np.int64)
    parent[root] = root

    child = np.flatnonzero(parent != root)
    pair = np.minimum(child, parent[child]) * count + np.maximum(child, parent[child])
    edge = edge_of_pair[np.searchsorted(pairs, pair)]
    onward = measured[:, edge]
    backward = group.local(onward, torch.zeros_like(onward))
    relative = torch.nn.functional.pad(guess, (0, 1))
    relative[:, child] = torch.where(torch.from_numpy(ends[1, edge] == child), onward, backward)
    # Each round doubles how far up the tree a pose is known from.
    while (parent != root).any():
        child = np.flatnonzero(parent != root)
        relative[:, child] = group.retract(relative[:, parent[child]], relative[:, child])
        parent = parent[parent]
    return relative[:, :count]
