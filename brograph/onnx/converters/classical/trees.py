"""Ensembles of decision trees, as their attributes list them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.classical import forests
from brograph.onnx.converters.classical.forests import AGGREGATES, MEMBER, MODES, Branches, Votes
from brograph.onnx.converters.classical.linear import labelled, regressed, samples, transformed
from brograph.onnx.registry import converts
from brograph.onnx.values import Array, require_choice

# In the order of `TreeEnsemble`'s numbers.
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_MODE_NUMBERS = {mode: number for number, mode in enumerate(MODES[:MEMBER])} | {"LEAF": -1}


def _column(attributes: Mapping[str, Any], name: str, like: Any = None, dtype: Any = np.int64) -> Array:
    """An attribute that is given as a list or, to keep `float64`, as a tensor."""
    with np.errstate(over="ignore"):
        column = np.array(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), dtype).ravel()
    if like is not None and len(column) != len(like):
        raise ValueError(f"{name} must have {len(like)} entries, but has {len(column)}")
    return column


def _nan_is_true(attributes: Mapping[str, Any], like: Array) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _column(attributes, name, like, bool) if attributes.get(name) else np.zeros(len(like), bool)


def _features(x: Tensor) -> Tensor:
    return samples(x if x.dtype == bg.float64 else x.astype(bg.float32))


class _Forest:
    """Trees whose nodes have ids. `kind` starts the names of the leaves' attributes."""

    def __init__(self, attributes: Mapping[str, Any], kind: str, x: Tensor) -> None:
        self._x = _features(x)
        trees = _column(attributes, "nodes_treeids")
        ids = _column(attributes, "nodes_nodeids", trees)
        self._known = np.unique(trees), np.unique(ids)
        self._keys, order = np.unique(self._key(trees, ids), return_index=True)
        if not trees.size or self._keys.size != trees.size:
            raise ValueError("there must be nodes, and each must have an id of its own in its tree")
        names = attributes.get("nodes_modes", ())
        for name in set(names):
            require_choice("a node's mode", name, _MODE_NUMBERS)
        modes = _column({"nodes_modes": list(map(_MODE_NUMBERS.get, names))}, "nodes_modes", trees)
        inner: Array = modes >= 0
        numbers = np.where(inner, np.cumsum(inner) - 1, -np.cumsum(~inner))
        self._by_key = trees[order], ids[order], numbers[order]
        self._roots = numbers[np.sort(np.unique(trees, return_index=True)[1])]
        sides = (_column(attributes, f"nodes_{side}nodeids", trees)[inner] for side in ("false", "true"))
        self._branches = Branches(
            _column(attributes, "nodes_featureids", trees)[inner],
            modes[inner],
            _column(attributes, "nodes_values", trees, self._x.dtype)[inner],
            _nan_is_true(attributes, trees)[inner],
            np.stack([self._numbers(trees[inner], side) for side in sides], axis=1),
        )
        self.weights = _column(attributes, f"{kind}_weights", dtype=self._x.dtype)
        self.targets = _column(attributes, f"{kind}_ids", self.weights)
        self._owners = self._numbers(*(_column(attributes, f"{kind}_{of}ids", self.weights) for of in ("tree", "node")))
        self.base = _column(attributes, "base_values", dtype=self._x.dtype)

    def _key(self, trees: Array, ids: Array) -> Array:
        return np.searchsorted(self._known[0], trees) * self._known[1].size + np.searchsorted(self._known[1], ids)

    def _numbers(self, trees: Array, ids: Array) -> Array:
        """As `Branches` numbers these nodes."""
        places = np.minimum(np.searchsorted(self._keys, self._key(trees, ids)), self._keys.size - 1)
        found_trees, found_ids, numbers = (column[places] for column in self._by_key)
        for missing in np.flatnonzero((found_trees != trees) | (found_ids != ids)):
            raise ValueError(f"tree {trees[missing]} has no node {ids[missing]}")
        return numbers

    def scores(self, count: int, aggregate: str = "SUM") -> Tensor:
        """Each sample's score for each of `count` targets, with its base value."""
        require_choice("aggregate_function", aggregate, AGGREGATES)
        if self.base.size not in (0, 1, count):
            raise ValueError(f"its base values are not for {count} targets")
        at_leaf = self._owners < 0
        votes = Votes(~self._owners[at_leaf], self.targets[at_leaf], self.weights[at_leaf])
        scores = forests.scores(self._x, self._branches, self._roots, votes, count, aggregate)
        return scores + bg.asarray(self.base) if self.base.size else scores


@converts("ai.onnx.ml.TreeEnsemble")
def ensemble(
    x: Tensor, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **attributes: Any
) -> Tensor:
    require_choice("aggregate_function", aggregate_function, range(len(AGGREGATES)))
    require_choice("post_transform", post_transform, range(len(_TRANSFORMS)))
    wide, modes = _features(x), _column(attributes, "nodes_modes")
    for mode in np.unique(modes).tolist():
        require_choice("a node's mode", mode, range(len(MODES)))
    weights = _column(attributes, "leaf_weights", dtype=wide.dtype)

    def numbers(ids: Array, is_leaf: Array) -> Array:
        for missing in np.flatnonzero((ids < 0) | (ids >= np.where(is_leaf, weights.size, modes.size))):
            raise ValueError(f"there is no {'leaf' if is_leaf[missing] else 'node'} {ids[missing]}")
        return np.where(is_leaf, ~ids, ids)

    roots = _column(attributes, "tree_roots")
    # NaN ends each set.
    values = _column(attributes, "membership_values", dtype=wide.dtype)
    members = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    if not roots.size or len(members) - (not members[-1].size) < (modes == MEMBER).sum():
        raise ValueError("there must be trees, and a set of membership_values for each node that asks for one")
    children = [
        numbers(_column(attributes, f"nodes_{side}nodeids", modes), _column(attributes, f"nodes_{side}leafs", modes))
        for side in ("false", "true")
    ]
    branches = Branches(
        _column(attributes, "nodes_featureids", modes),
        modes,
        _column(attributes, "nodes_splits", modes, wide.dtype),
        _nan_is_true(attributes, modes),
        np.stack(children, axis=1),
        members,
    )
    votes = Votes(np.arange(weights.size), _column(attributes, "leaf_targetids", weights), weights)
    roots = numbers(roots, np.zeros(roots.size, bool))
    scores = forests.scores(wide, branches, roots, votes, n_targets, AGGREGATES[aggregate_function])
    return regressed(scores, _TRANSFORMS[post_transform], x.dtype)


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
    if len(classlabels_int64s) != 2 or np.unique(forest.targets).size != 1:
        return labelled(bg.argmax(scores, axis=1), classlabels_int64s), transformed(scores, post_transform)
    # There is one score, and it speaks for the second class: as a probability or, if it can be negative, as a margin.
    score, is_probability = scores[:, int(forest.targets[0]), None], bool((forest.weights >= 0).all())
    labels = labelled(score[:, 0] > (0.5 if is_probability else 0), classlabels_int64s)
    if forest.targets[0] == 1 or forest.base.size == 2:
        return labels, transformed(scores, post_transform)
    other = 1 - score if is_probability and post_transform != "LOGISTIC" else -score
    transform = "NONE" if post_transform.startswith("SOFTMAX") else post_transform
    return labels, transformed(bg.concat([other, score], axis=1), transform)
