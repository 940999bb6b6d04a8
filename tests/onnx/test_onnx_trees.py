"""Drawn trees of every mode, on values at their edges, against a walk in Python."""

import operator

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_models import one_node

import brograph as bg
from brograph.onnx import load

VALUES = [-np.inf, -1, -0.0, 0, 1e-45, 1, 2, np.inf, np.nan]
QUESTIONS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne, lambda x, among: x in among]
NODES, LEAVES, TARGETS = 24, 12, 3


def drawn_ensemble(draw, dtype, is_boosted):
    """Nodes lead to later ones, which trees may share. If `is_boosted`, each tree keeps to one target's leaves."""
    step = TARGETS if is_boosted else 1
    attributes = {
        "tree_roots": [0, 1, 2, 4],
        "nodes_featureids": draw.integers(0, 3, NODES).tolist(),
        "nodes_missing_value_tracks_true": draw.integers(0, 2, NODES).tolist(),
        "nodes_modes": draw.integers(0, len(QUESTIONS), NODES).astype(np.uint8),
        "nodes_splits": draw.choice(VALUES, NODES).astype(dtype),
        "leaf_targetids": [leaf % TARGETS for leaf in range(LEAVES)],
        "leaf_weights": draw.integers(-9, 9, LEAVES).astype(dtype),
    }
    for side in ("false", "true"):
        following = np.arange(NODES) + step * draw.integers(1, 4, NODES)
        is_leaf = (following >= NODES) | (draw.random(NODES) < 0.2)
        attributes[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
        attributes[f"nodes_{side}nodeids"] = np.where(is_leaf, following % LEAVES, following).tolist()
    asking = np.flatnonzero(attributes["nodes_modes"] == 6)
    sets = {node: draw.choice(VALUES[:-1], draw.integers(1, 6)).astype(dtype) for node in asking}
    attributes["membership_values"] = np.array([value for each in sets.values() for value in (*each, np.nan)], dtype)
    return attributes, sets


def walked(attributes, sets, row, aggregate):
    found = [[] for _ in range(TARGETS)]
    for node in attributes["tree_roots"]:
        is_leaf = False
        while not is_leaf:
            value = row[attributes["nodes_featureids"][node]]
            holds = QUESTIONS[attributes["nodes_modes"][node]](value, sets.get(node, attributes["nodes_splits"][node]))
            side = (
                "true"
                if holds or (np.isnan(value) and attributes["nodes_missing_value_tracks_true"][node])
                else "false"
            )
            is_leaf, node = (attributes[f"nodes_{side}{name}"][node] for name in ("leafs", "nodeids"))
        found[attributes["leaf_targetids"][node]].append(attributes["leaf_weights"][node])
    return [[sum(each) / 4, sum(each), min(each, default=0), max(each, default=0)][aggregate] for each in found]


@pytest.mark.parametrize("seed", range(16))
def test_drawn_trees_end_where_a_walk_does(seed):
    draw, dtype, aggregate = np.random.default_rng(seed), [np.float32, np.float64][seed % 2], seed // 4
    attributes, sets = drawn_ensemble(draw, dtype, is_boosted=seed % 4 > 1)
    x = draw.choice(VALUES, (150, 3)).astype(dtype)
    written = {name: numpy_helper.from_array(a) if isinstance(a, np.ndarray) else a for name, a in attributes.items()}
    written |= {"n_targets": TARGETS, "aggregate_function": aggregate}
    proto, _ = one_node("ai.onnx.ml.TreeEnsemble", [x], symbolic=[0], **written)
    proto.opset_import[-1].version = 5
    with bg.options(eager=seed >= 4):
        program = load(proto).compile()
        (y,) = program(x)
    assert y.dtype == dtype and y.tolist() == [walked(attributes, sets, row, aggregate) for row in x]
    assert "check(" not in bg.dump(program, "kernels") and "custom" not in bg.dump(program)


@pytest.mark.parametrize(
    ("narrow", "is_checked"),
    [
        (lambda i: bg.clip(i, 0, 7), False),
        (lambda i: i & 7, False),
        (lambda i: bg.minimum(i, 7), True),
        (lambda i: i & 8, True),
        (lambda i: i & -2, True),
        (lambda i: bg.clip(i, 0, 200).astype(bg.int8), True),
    ],
)
def test_only_an_index_that_cannot_be_out_of_range_goes_unchecked(narrow, is_checked):
    with bg.options(eager=True):
        program = bg.compile(lambda x, i: bg.take(x, narrow(i)), bg.Spec((8,), "float32"), bg.Spec(("n",), "int32"))
    assert ("check(" in bg.dump(program, "simplify")) == is_checked


def test_a_label_encoders_key_may_be_nan():
    """As ONNX specifies."""
    x = np.float32([np.nan, 3, 1])
    model, _ = one_node(
        "ai.onnx.ml.LabelEncoder", [x], keys_floats=[3.0, np.nan], values_int64s=[5, 6], default_int64=9
    )
    assert load(model)(x)[0].tolist() == [6, 5, 9]
