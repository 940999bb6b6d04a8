"""Ensembles of decision trees. Every sample goes down every tree at once, a level at each step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor, limits
from brograph.onnx.converters.classical.linear import labelled, regressed, samples, transformed
from brograph.onnx.registry import converts
from brograph.onnx.values import Array, require_choice

# Whether a branch is true for a feature that is below its threshold, equal to it, above it, and NaN.
_OUTCOMES = {
    "BRANCH_LEQ": (True, True, False, False),
    "BRANCH_LT": (True, False, False, False),
    "BRANCH_GTE": (False, True, True, False),
    "BRANCH_GT": (False, False, True, False),
    "BRANCH_EQ": (False, True, False, False),
    "BRANCH_NEQ": (True, False, True, True),
    "LEAF": (False, False, False, False),
}
_AGGREGATES = {"SUM": bg.add, "AVERAGE": bg.add, "MIN": bg.minimum, "MAX": bg.maximum}


def _numbers(attributes: Mapping[str, Any], name: str, dtype: Any) -> Array:
    """An attribute that is given as a list or, to keep `float64`, as a tensor."""
    return np.array(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), dtype).ravel()


def _depth(roots: Array, children: Array, is_leaf: Array) -> int:
    level = roots
    for depth in range(len(children)):
        level = np.unique(children[level[~is_leaf[level]]])
        if not level.size:
            return depth
    raise ValueError("a tree has a cycle")


class _Forest:
    """The nodes of all trees, numbered in the file's order. `kind` starts the names of the leaves' attributes."""

    def __init__(self, attributes: Mapping[str, Any], kind: str, x: Tensor) -> None:
        self._attributes, self._kind = attributes, kind
        self._x = samples(x if x.dtype == bg.float64 else x.astype(bg.float32))
        self._trees = self._column("nodes_treeids")
        keys = zip(self._trees, self._column("nodes_nodeids", self._trees), strict=True)
        self._numbers = {key: number for number, key in enumerate(keys)}
        if not self._trees or len(self._numbers) != len(self._trees):
            raise ValueError("there must be nodes, and each must have an id of its own in its tree")
        self.roots = np.sort(np.unique(self._trees, return_index=True)[1])
        self.weights = _numbers(attributes, f"{kind}_weights", self._x.dtype)
        self.targets = self._column(f"{kind}_ids", self.weights)
        self.base = _numbers(attributes, "base_values", self._x.dtype)

    def _column(self, name: str, like: Any = None) -> Sequence[Any]:
        column = self._attributes.get(name, ())
        if like is not None and len(column) != len(like):
            raise ValueError(f"{name} must have {len(like)} entries, but has {len(column)}")
        return column

    def _number(self, tree: int, node: int) -> int:
        if (tree, node) not in self._numbers:
            raise ValueError(f"tree {tree} has no node {node}")
        return self._numbers[tree, node]

    def _children(self, is_leaf: Array) -> Array:
        """For each node, where to go if it is false and if it is true. A leaf leads to itself."""
        sides = (self._column(f"nodes_{side}nodeids", self._trees) for side in ("false", "true"))
        return np.array(
            [
                (number, number) if is_leaf[number] else [self._number(tree, each) for each in pair]
                for number, (tree, *pair) in enumerate(zip(self._trees, *sides, strict=True))
            ]
        )

    def _leaves(self) -> Tensor:
        """The leaf at which each sample ends in each tree, as `(trees, samples)`."""
        x, modes = self._x, self._column("nodes_modes", self._trees)
        for mode in set(modes):
            require_choice("a node's mode", mode, _OUTCOMES)
        is_leaf, is_true = np.array(modes) == "LEAF", np.array([_OUTCOMES[mode] for mode in modes])
        if self._column("nodes_missing_value_tracks_true"):
            is_true[:, -1] |= np.array(self._column("nodes_missing_value_tracks_true", modes), bool)
        children = self._children(is_leaf)
        columns = np.where(is_leaf, 0, self._column("nodes_featureids", modes))
        if columns.min() < 0:
            raise ValueError(f"a node reads the feature {columns.min()}")
        following = bg.asarray(np.where(is_true, children[:, 1:], children[:, :1]).astype(np.int32))
        features = bg.asarray(columns.astype(np.int32))
        thresholds = bg.asarray(_numbers(self._attributes, "nodes_values", x.dtype).reshape(len(modes)))

        def descend(nodes: Tensor, _: None) -> tuple[Tensor, None]:
            value, threshold = bg.take_along_axis(x.mT, features[nodes], axis=0), thresholds[nodes]
            outcome = bg.where(value < threshold, 0, bg.where(value == threshold, 1, bg.where(value > threshold, 2, 3)))
            return following[nodes, outcome], None

        roots = bg.broadcast_to(bg.asarray(self.roots.astype(np.int32))[:, None], (self.roots.size, x.shape[0]))
        return bg.scan(descend, roots, length=_depth(self.roots, children, is_leaf))[0]

    def scores(self, count: int, aggregate: str = "SUM") -> Tensor:
        """Each sample's score for each of `count` targets, with its base value."""
        require_choice("aggregate_function", aggregate, _AGGREGATES)
        limits.require_count(len(self._trees) * count, limits.MAX_SPARSE_ELEMENTS, "weights")
        if not all(0 <= each < count for each in self.targets) or self.base.size not in (0, 1, count):
            raise ValueError(f"its weights or base values are not for {count} targets")
        owners = (self._column(f"{self._kind}_{name}", self.targets) for name in ("treeids", "nodeids"))
        places = np.array(list(map(self._number, *owners)), np.int64), np.array(self.targets, np.int64)
        neutral, merge = {"MIN": (np.inf, np.minimum), "MAX": (-np.inf, np.maximum)}.get(aggregate, (0, np.add))
        table = np.full((len(self._trees), count), neutral, self.weights.dtype)
        merge.at(table, places, self.weights)
        weights = bg.asarray(table)
        combine: Callable[..., Tensor] = _AGGREGATES[aggregate]
        # Tree after tree, as in ONNX Runtime: where votes are tied, the rounding of their sums picks the label.
        start = bg.full((self._x.shape[0], count), neutral, dtype=weights.dtype)
        scores = bg.scan(lambda total, leaves: (combine(total, weights[leaves]), None), start, self._leaves())[0]
        if neutral:
            scores = bg.where(scores == neutral, 0, scores)
        if aggregate == "AVERAGE":
            scores = scores / self.roots.size
        return scores + bg.asarray(self.base) if self.base.size else scores


@converts("ai.onnx.ml.TreeEnsembleRegressor")
def regressor(
    x: Tensor, *, n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", **attributes: Any
) -> Tensor:
    return regressed(_Forest(attributes, "target", x).scores(n_targets, aggregate_function), post_transform)


@converts("ai.onnx.ml.TreeEnsembleClassifier")
def classifier(
    x: Tensor, *, classlabels_int64s: Sequence[int], post_transform: str = "NONE", **attributes: Any
) -> tuple[Tensor, Tensor]:
    forest = _Forest(attributes, "class", x)
    scores = forest.scores(len(classlabels_int64s))
    if len(classlabels_int64s) != 2 or len(set(forest.targets)) != 1:
        return labelled(bg.argmax(scores, axis=1), classlabels_int64s), transformed(scores, post_transform)
    # There is one score, and it speaks for the second class: as a probability or, if it can be negative, as a margin.
    score, is_probability = scores[:, forest.targets[0], None], bool((forest.weights >= 0).all())
    labels = labelled(score[:, 0] > (0.5 if is_probability else 0), classlabels_int64s)
    if forest.targets[0] == 1 or forest.base.size == 2:
        return labels, transformed(scores, post_transform)
    other = 1 - score if is_probability and post_transform != "LOGISTIC" else -score
    transform = "NONE" if post_transform.startswith("SOFTMAX") else post_transform
    return labels, transformed(bg.concat([other, score], axis=1), transform)
