"""A greedy ordering: always eliminate the column that seems to add the least fill.

It works on the quotient graph, as approximate minimum degree does (Amestoy, Davis and Duff). An
eliminated column becomes an *element*, which stands for the clique of its neighbours. A column
lists its elements and then the columns to which it still has an edge of its own. Columns with equal
lists are merged. The score follows Rothberg and Eisenstat's approximate mean fill.
"""

import numpy as np
import scipy.sparse

from .compiled import kernel, pointer
from .signals import STEP, interrupted, listening

_NONE = -1


def order(graph: scipy.sparse.csr_array, widths: np.ndarray, limit: int) -> np.ndarray | None:
    """For a symmetric graph. None as soon as the factor is seen to pass `limit` entries."""
    return of_lists(graph.indptr, graph.indices, widths, limit)


def of_lists(
    starts: np.ndarray, neighbours: np.ndarray, widths: np.ndarray, limit: int
) -> np.ndarray | None:
    """`order`, for each column's neighbours end to end. Columns of width 0 go last, in their order."""
    count, links = len(widths), starts[1:] - starts[:-1]
    # A hub would be visited at nearly every step, and ends up last in any case.
    weight = np.where(links > 16 + 10 * count**0.5, 0, widths).astype(np.int64)
    # The live elements are together never longer than the graph. The rest is room to grow.
    lists = np.empty(3 * len(neighbours) + count, np.int32)
    lists[: len(neighbours)] = neighbours
    leader, turn = np.arange(count), np.full(count, count)
    columns, buckets = np.zeros((11, count), np.int64), np.full(weight.sum() + count + 1, _NONE)
    starts = starts.astype(np.int64)
    if not listening(_eliminate, starts, lists, weight, leader, turn, columns, buckets, limit):
        return None
    while not np.array_equal(leader, further := leader[leader]):
        leader = further
    return np.argsort(turn[leader], kind="stable")


@kernel
def _eliminate(
    starts: np.ndarray,
    room: np.ndarray,
    weights: np.ndarray,
    leaders: np.ndarray,
    turns: np.ndarray,
    columns: np.ndarray,
    buckets: np.ndarray,
    limit: int,
    listener: np.ndarray,
) -> bool:
    """Give each pivot its turn, and each other column the leader that it goes with."""
    count, lists, leader = len(weights), pointer(room, 0), pointer(leaders, 0)
    # The scalars that a column stands for: 0 once it is gone, negated while it is in the clique.
    weight = pointer(weights, 0)
    start, length = pointer(columns, 0), pointer(columns, count)
    elements = pointer(columns, 2 * count)
    # Of a column, a bound on the weight of its neighbours. Of an element, that of its clique.
    degree = pointer(columns, 3 * count)
    # For an element, `stamp` plus its weight outside the pivot's clique, or 0 once it is absorbed.
    outside = pointer(columns, 4 * count)
    # Doubly linked lists by score. A column in the clique is listed by its hash instead.
    bucket, after = pointer(columns, 5 * count), pointer(columns, 6 * count)
    before, pivots = pointer(columns, 7 * count), pointer(columns, 8 * count)
    seen, touched = pointer(columns, 9 * count), pointer(columns, 10 * count)
    by_hash, by_score = pointer(buckets, 0), pointer(buckets, count)

    total = len(buckets) - count - 1
    for column in range(count):
        start[column] = end = starts[column]
        for at in range(starts[column], starts[column + 1]):
            if lists[at] != column:
                lists[end] = lists[at]
                degree[column] += weight[lists[at]]
                end += 1
        length[column], outside[column], touched[column] = end - start[column], 1, column

    left, free, size = total, starts[count], count
    turn = lowest = entries = clique = comparison = 0
    stamp = 2
    while True:
        for k in range(size):
            column = touched[k]
            if weight[column] != 0:
                own = weight[column] = abs(weight[column])
                joined = max(clique - own, 0)
                reach = degree[column] = min(degree[column] + joined, left - own)
                # The neighbours in the newest clique have their edges already. Counting 3/4 of that
                # saving, and dividing by the root of the weight, gave the fewest flops on public
                # pose graphs. The outer root keeps the score below `total`.
                fill = reach * reach - 0.75 * joined * joined
                score = bucket[column] = int(np.sqrt(fill / np.sqrt(own)))
                after[column], before[column] = by_score[score], _NONE
                if by_score[score] != _NONE:
                    before[by_score[score]] = column
                by_score[score], lowest = column, min(lowest, score)
        if left == 0:
            return True

        while by_score[lowest] == _NONE:
            lowest += 1
        pivot = by_score[lowest]
        if free + count > len(room):
            free = starts[count]
            for k in range(turn):
                element = pivots[k]
                if outside[element] != 0:
                    for at in range(length[element]):
                        lists[free + at] = lists[start[element] + at]
                    start[element] = free
                    free += length[element]
        pivots[turn], turns[pivot] = pivot, turn
        turn += 1

        # The clique: the pivot, the columns of its elements, which it absorbs, and its own edges.
        size = clique = steps = 0
        lists[free] = pivot
        for k in range(-1, elements[pivot] + 1):
            if k < 0:
                first, end = free, free + 1
            elif k < elements[pivot]:
                element = lists[start[pivot] + k]
                first, end = start[element], start[element] + length[element]
                outside[element] = 0
            else:
                first, end = start[pivot] + k, start[pivot] + length[pivot]
            steps += end - first
            for at in range(first, end):
                column = lists[at]
                if weight[column] > 0:
                    clique += weight[column]
                    weight[column] = -weight[column]
                    touched[size] = column
                    size += column != pivot
                    if after[column] != _NONE:
                        before[after[column]] = before[column]
                    if before[column] != _NONE:
                        after[before[column]] = after[column]
                    else:
                        by_score[bucket[column]] = after[column]
        eliminated, weight[pivot] = -weight[pivot], 0

        for k in range(size):
            column = touched[k]
            steps += length[column]
            for at in range(start[column], start[column] + elements[column]):
                element = lists[at]
                if outside[element] >= stamp:
                    outside[element] += weight[column]
                elif outside[element] != 0:
                    outside[element] = stamp + degree[element] + weight[column]

        # Drop from each list what the clique now covers, and add the pivot as an element.
        for k in range(size):
            column = touched[k]
            first = end = start[column]
            beyond = checksum = 0
            for at in range(first, first + elements[column]):
                element = lists[at]
                if outside[element] > stamp:
                    beyond += outside[element] - stamp
                    checksum += element
                    lists[end] = element
                    end += 1
                else:
                    outside[element] = 0
            edges = end
            for at in range(first + elements[column], first + length[column]):
                other = lists[at]
                if weight[other] > 0:
                    beyond += weight[other]
                    checksum += other
                    lists[end] = other
                    end += 1
            if beyond == 0:
                eliminated -= weight[column]
                leader[column], weight[column] = pivot, 0
            else:
                lists[end] = lists[edges]
                lists[edges] = pivot
                elements[column], length[column] = edges - first + 1, end - first + 1
                degree[column], bucket[column] = min(degree[column], beyond), checksum % count
                after[column], by_hash[bucket[column]] = by_hash[bucket[column]], column

        for k in range(size):
            if weight[touched[k]] == 0:
                continue
            column, by_hash[bucket[touched[k]]] = by_hash[bucket[touched[k]]], _NONE
            while column != _NONE:
                other = after[column]
                if other != _NONE and weight[column] != 0:
                    comparison += 1
                    for at in range(start[column], start[column] + length[column]):
                        seen[lists[at]] = comparison
                    while other != _NONE:
                        if weight[other] != 0 and length[other] == length[column]:
                            at, end = start[other], start[other] + length[other]
                            while at < end and seen[lists[at]] == comparison:
                                at += 1
                            if at == end:
                                weight[column] += weight[other]
                                leader[other], weight[other] = column, 0
                        other = after[other]
                        steps += 1
                column = after[column]

        start[pivot] = free
        for k in range(size):
            lists[free] = touched[k]
            free += weight[touched[k]] != 0
        clique -= eliminated
        length[pivot], degree[pivot] = free - start[pivot], clique
        left -= eliminated
        stamp += total + 1
        # The clique will be dense in the factor, whatever comes next.
        entries += eliminated * clique + eliminated * eliminated // 2
        if entries + clique * clique // 2 > limit or interrupted(
            pointer(listener, 0), STEP * steps
        ):
            return False
