"""Evaluates decision trees. Every sample goes down every tree at once, a level at each step, with no branch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import brograph as bg
from brograph import Tensor, limits
from brograph.onnx.values import Array, require_at_least

# In the order of `TreeEnsemble`'s numbers.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, MEMBER = range(len(MODES))
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


class Branches(NamedTuple):
    """A row for each inner node of all the trees. A node is its number here, and leaf `n` is `~n`."""

    features: Array
    modes: Array
    thresholds: Array
    nan_is_true: Array
    # Where to go if it is false, and if it is true.
    children: Array
    # For each node of the mode `MEMBER` in turn.
    members: Sequence[Array] = ()


class Votes(NamedTuple):
    """A row for each weight that a leaf gives to a target."""

    leaves: Array
    targets: Array
    weights: Array


class _Tests(NamedTuple):
    """Branches that all ask whether `x[feature] <= bound`, or that of `-x`. NaN is false, as a value or as a bound."""

    features: Array
    is_negated: Array
    bounds: Array
    children: Array


def scores(x: Tensor, branches: Branches, roots: Array, votes: Votes, count: int, aggregate: str) -> Tensor:
    """For each row of `x`, the aggregate over the trees of the weights for each of `count` targets."""
    if votes.targets.size and not 0 <= votes.targets.min() <= votes.targets.max() < count:
        raise ValueError(f"its weights are not for {count} targets")
    if branches.features.min(initial=0) < 0:
        raise ValueError(f"a node reads the feature {branches.features.min()}")
    voted, targets = np.unique(votes.targets, return_inverse=True)
    if 0 < voted.size < count:
        limits.require_count(count, limits.MAX_SPARSE_ELEMENTS, "targets")
        some = scores(x, branches, roots, votes._replace(targets=targets), voted.size, aggregate)
        places = np.full(count, voted.size)
        places[voted] = np.arange(voted.size)
        return bg.take(bg.concat([some, bg.zeros_like(some[:, :1])], axis=1), bg.asarray(places), axis=1)
    needed = int(branches.features.max(initial=-1)) + 1
    require_at_least(x.shape[1], needed, f"a node reads the feature {needed - 1}, but there are {x.shape[1]}")
    tests, trees = _as_tests(branches), roots.size
    depth = _depth(tests.children, roots)
    # The last leaf has no weights.
    leaves = 2 + int(max(~tests.children.min(initial=0), ~roots.min(), votes.leaves.max(initial=0)))
    neutral, merge, reduce = {"MIN": (np.inf, np.minimum, bg.min), "MAX": (-np.inf, np.maximum, bg.max)}.get(
        aggregate, (0, np.add, bg.sum)
    )
    by_target = _by_target(tests.children, roots, depth, votes, leaves, count)
    # Rows of whole vectors.
    width = count + -count % (4 if count > 2 else 1) if by_target is None else 1
    limits.require_count(leaves * width, limits.MAX_SPARSE_ELEMENTS, "weights")
    table = np.full((leaves, width), neutral, votes.weights.dtype)
    merge.at(table, (votes.leaves, votes.targets % width), votes.weights)
    if by_target is None:
        weights = bg.take(bg.asarray(table), _descend(x, tests, roots, depth, leaves), axis=0)
    else:
        ends = _descend(x, tests, by_target.ravel(), depth, leaves)
        weights = bg.take(bg.asarray(table[:, 0]), ends).reshape((x.shape[0], *by_target.shape))
    # In float64 the order of the trees does not round the sum, so votes that are tied stay so.
    total = reduce(weights.astype(bg.float64), axis=1 if by_target is None else 2)[:, :count]
    if neutral:
        total = bg.where(total == neutral, 0, total)
    return (total / trees if aggregate == "AVERAGE" else total).astype(x.dtype)


def _as_tests(branches: Branches) -> _Tests:
    features, modes, thresholds, nan_is_true, children, members = branches
    # Where NaN is true, the opposite question is asked.
    asked = np.where(nan_is_true, _GT - modes, modes)
    is_negated, is_strict = np.isin(asked, (_GTE, _GT)), np.isin(asked, (_LT, _GT))
    bounds = np.where(is_negated, -thresholds, thresholds)
    with np.errstate(over="ignore"):
        bounds = np.where(is_strict, np.where(bounds == -np.inf, np.nan, np.nextafter(bounds, -np.inf)), bounds)
    bounds[nan_is_true & np.isnan(thresholds)] = np.inf
    tests = _Tests(features, is_negated, bounds, np.where(nan_is_true[:, None], children[:, ::-1], children))

    added: list[tuple[int, bool, float, tuple[int, int]]] = []

    def test(*row: Any) -> int:
        added.append(row)
        return len(modes) + len(added) - 1

    def search(feature: int, values: Sequence[float], absent: int, present: int) -> int:
        if len(values) > 1:
            half = len(values) // 2
            above, below = (search(feature, each, absent, present) for each in (values[half:], values[:half]))
            return test(feature, False, values[half - 1], (above, below))
        for value in values:
            return test(feature, False, value, (absent, test(feature, True, -value, (absent, present))))
        return absent

    # A question of equality becomes a binary search, after one for NaN.
    sets = iter(members)
    for node in np.flatnonzero(modes >= _EQ):
        values = next(sets) if modes[node] == MEMBER else thresholds[node : node + 1]
        absent, present = children[node, ::-1] if modes[node] == _NEQ else children[node]
        start = search(features[node], np.unique(values[~np.isnan(values)]).tolist(), absent, present)
        tests.is_negated[node], tests.bounds[node] = False, np.inf
        tests.children[node] = children[node, 1] if nan_is_true[node] else absent, start
    columns = zip(tests, zip(*added, strict=True), strict=True)
    return _Tests(*(np.concatenate([old, np.array(new, old.dtype)]) for old, new in columns)) if added else tests


def _depth(children: Array, roots: Array) -> int:
    level = roots
    for depth in range(len(children) + 1):
        level = np.unique(level[level >= 0])
        if not level.size:
            return depth
        level = children[level]
    raise ValueError("a tree has a cycle")


def _by_target(children: Array, roots: Array, depth: int, votes: Votes, leaves: int, count: int) -> Array | None:
    """If each tree is for one target, as in boosting: the roots, in a row for each. The last leaf pads those."""
    # The branches, and then the leaves from the last, which is how their negative numbers index them.
    lowest, highest = np.full(len(children) + leaves, count), np.full(len(children) + leaves, -1)
    for bound, merge in ((lowest, np.minimum), (highest, np.maximum)):
        merge.at(bound, ~votes.leaves, votes.targets)
        for _ in range(depth if count > 1 else 0):
            bound[: len(children)] = merge(bound[children[:, 0]], bound[children[:, 1]])
    targets = np.maximum(highest[roots], 0)
    most = np.unique(targets, return_counts=True)[1].max()
    if (lowest[roots] < highest[roots]).any() or count * most > 4 * roots.size:
        return None
    rows = [roots[targets == target] for target in range(count)]
    return np.stack([np.pad(row, (0, most - row.size), constant_values=-leaves) for row in rows])


def _descend(x: Tensor, tests: _Tests, roots: Array, depth: int, leaves: int) -> Tensor:
    """The leaf at which each sample ends in each tree, as `(samples, trees)`.

    A table has a slot for each leaf, and then a pair for the children of each branch. A slot says what to compare, and
    which pair comes next. A leaf's leads to itself.
    """
    columns = tests.features
    if tests.is_negated.any():
        x, columns = bg.stack([x, -x], axis=2).reshape((x.shape[0], 2 * x.shape[1])), 2 * columns + tests.is_negated
    last_column = int(columns.max(initial=0))
    shift = last_column.bit_length()
    following = np.concatenate([leaves + 2 * np.arange(len(columns)), np.arange(leaves)[::-1]])
    nodes = np.concatenate([~np.arange(leaves), tests.children.ravel()])
    if nodes.size << shift >= 2**63:
        raise ValueError(f"a node reads the feature {tests.features.max()}")
    links = following << shift | np.pad(columns, (0, leaves))
    links = links.astype(np.uint32 if nodes.size << shift <= 2**32 else np.uint64)
    bounds = np.pad(tests.bounds, (0, leaves), constant_values=np.nan)
    # Where a link and a bound fit 64 bits, one read gives both.
    is_packed = links.itemsize + bounds.itemsize == 8
    records = [bounds.view(np.uint32).astype(np.uint64) << 32 | links] if is_packed else [links, bounds]
    tables = [bg.asarray(each[nodes]) for each in records]

    def unpacked(found: Sequence[Tensor]) -> Sequence[Tensor]:
        if not is_packed:
            return found
        return found[0].astype(bg.uint32), bg.bitcast((found[0] >> 32).astype(bg.uint32), bg.float32)

    def next_slots(link: Tensor, bound: Tensor) -> Tensor:
        values = bg.take_along_axis(x, _at_most(link & (2**shift - 1), last_column), axis=1)
        return (link >> shift) + (values <= bound).astype(link.dtype)

    def read(slots: Tensor) -> Sequence[Tensor]:
        return unpacked([bg.take(table, _at_most(slots, nodes.size - 1)) for table in tables])

    shape = (x.shape[0], roots.size)
    if not depth:
        return bg.broadcast_to(bg.asarray(~roots), shape)
    slots = next_slots(*unpacked([bg.broadcast_to(bg.asarray(each[roots]), shape) for each in records]))
    # Several levels in one kernel would be slower, since each waits for the last one's reads.
    slots = bg.scan(lambda slots, _: (next_slots(*read(slots)), None), slots, length=depth - 1)[0]
    return _at_most(read(slots)[0] >> shift, leaves - 1)


def _at_most(indices: Tensor, last: int) -> Tensor:
    """Changes nothing, but shows the compiler that the indices need no check."""
    return bg.minimum(indices, last)
