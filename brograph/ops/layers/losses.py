"""Softmax and losses. Results have the dtype of the first argument, and `reduction` is "mean", "sum" or "none"."""

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Node, Operand, Primitive, elementwise, full
from brograph.ir.primitives import composites, elementwise as pointwise, updates, views
from brograph.ops.support.arguments import as_axis, as_float, as_int, as_scalar, require_choice
from brograph.ops.support.broadcasting import aligned_to, shaped_as
from brograph.ops.support.operands import TensorLike, as_node, bool_node, float_node, parameter, require_fits, rounded
from brograph.ops.support.positions import boundaries_passed, checked_boundaries, select
from brograph.tensor.backlog import watched
from brograph.tensor.tensor import Tensor


def _mask(op: str, mask: TensorLike, shape: Shape) -> Node | None:
    return None if mask is None else aligned_to(op, "mask", bool_node(op, "mask", mask), shape)


def _masked(x: Node, mask: Node | None, fill: float) -> Node:
    return x if mask is None else build.where(mask, x, fill)


def _softmax(op: str, primitive: Primitive, x: TensorLike, axis: int, mask: TensorLike) -> Tensor:
    node = float_node(op, "x", x)
    logits = _masked(build.widen(node), _mask(op, mask, node.shape), -np.inf)
    return rounded(primitive(logits, axis=as_axis(op, axis, node.ndim)), node.dtype)


def softmax(x: TensorLike, *, axis: int = -1, mask: TensorLike = None) -> Tensor:
    """`exp(x) / sum(exp(x))`. An entry that is `-inf` or that the bool `mask` hides gives 0, even if all do."""
    return _softmax("softmax", composites.softmax, x, axis, mask)


def log_softmax(x: TensorLike, *, axis: int = -1, mask: TensorLike = None) -> Tensor:
    """The logarithm of `softmax`, without losing small probabilities."""
    return _softmax("log_softmax", composites.log_softmax, x, axis, mask)


def _total(x: Node) -> Node:
    return build.reshape(build.reduce(x, "add", range(x.ndim)), ())


def _reduced(op: str, losses: Node, reduction: str, dtype: DType, count: "Operand | None" = None) -> Tensor:
    require_choice(op, "reduction", reduction, ("mean", "sum", "none"))
    if reduction == "mean":
        return watched(rounded(_total(losses) / (losses.size if count is None else count), dtype))
    return watched(rounded(_total(losses) if reduction == "sum" else losses, dtype))


def _class_indices(target: Node, shape: Shape, axis: int, ignore_index: int) -> tuple[Node, Node]:
    """The class at each position and whether the position counts, both with length 1 on the class axis."""
    op, classes = "cross_entropy", shape[axis]
    target = shaped_as(op, "a target of class indices", target, (*shape[:axis], *shape[axis + 1 :]))
    index = build.reshape(build.convert(target, dtypes.int64), views.replace_axis(shape, axis, 1))
    require_fits(op, ignore_index, dtypes.int64)
    counted = elementwise("not_equal", index, ignore_index)
    message = f"{op}: target {{value}} is neither one of the {{limit}} classes nor ignore_index ({ignore_index})"
    index = pointwise.check(index, ~counted | ((index >= 0) & (index < classes)), message=message, limit=classes)
    return build.where(counted, index, 0), counted


def cross_entropy(
    logits: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
    mask: TensorLike = None,
) -> Tensor:
    """The cross-entropy of `softmax(logits)` against class indices or probabilities, as in PyTorch.

    `axis` is the class axis: by default 1, or 0 for 1-d logits. The bool `mask` says which classes exist at each
    position, and target mass on the others is dropped.
    """
    op = "cross_entropy"
    node, goal = float_node(op, "logits", logits), as_node(op, target)
    axis = as_axis(op, int(node.ndim > 1) if axis is None else axis, node.ndim)
    smoothing = as_float(op, "label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must lie in [0, 1], but got {label_smoothing}")
    x, classes = build.widen(node), node.shape[axis]
    exists = _mask(op, mask, x.shape)
    weights = None
    if weight is not None:
        weights = build.convert(shaped_as(op, "weight", float_node(op, "weight", weight), (classes,)), x.dtype)

    count = None
    if goal.dtype in dtypes.FLOATS:
        share = build.convert(shaped_as(op, "a target of probabilities", goal, x.shape), x.dtype)
    elif goal.dtype in dtypes.INTEGERS:
        index, counted = _class_indices(goal, x.shape, axis, as_int(op, "ignore_index", ignore_index))
        # A comparison rather than a gather, so that the loss joins the kernel that computes the softmax.
        share = build.convert(elementwise("equal", build.positions(x.shape, axis), index), x.dtype)
        exists = counted if exists is None else exists & counted
        each = full(1, index.shape, x.dtype) if weights is None else select(weights, index, 0)
        count = _total(build.where(counted, each, 0))
    else:
        raise TypeError(f"{op}: target must be an integer or float tensor, but got {goal.dtype}")

    if smoothing:
        present = full(classes, (), x.dtype)
        if exists is not None and exists.shape[axis] != 1:
            present = build.reduce(build.convert(exists, x.dtype), "add", [axis])
        share = share * (1 - smoothing) + smoothing / present
    share = _masked(share, exists, 0)
    if weights is not None:
        share = share * build.reshape(weights, views.replace_axis((1,) * x.ndim, axis, classes))
    logp = composites.log_softmax(_masked(x, exists, -np.inf), axis=axis)
    void = elementwise("equal", share, 0) & elementwise("equal", logp, -np.inf)
    losses = 0 - build.reduce(share * build.where(void, 0, logp), "add", [axis])
    return _reduced(op, build.reshape(losses, (*x.shape[:axis], *x.shape[axis + 1 :])), reduction, node.dtype, count)


def _target(op: str, target: TensorLike, x: Node) -> Node:
    return build.convert(shaped_as(op, "target", float_node(op, "target", target), x.shape), x.dtype)


def mse_loss(x: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """`(x - target)**2`. The two must have the same shape."""
    node = float_node("mse_loss", "x", x)
    wide = build.widen(node)
    error = wide - _target("mse_loss", target, wide)
    return _reduced("mse_loss", error * error, reduction, node.dtype)


def binary_cross_entropy_with_logits(
    logits: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike = None,
) -> Tensor:
    """`weight * (pos_weight * target * softplus(-logits) + (1 - target) * softplus(logits))`."""
    op = "binary_cross_entropy_with_logits"
    node = float_node(op, "logits", logits)
    x = build.widen(node)
    goal = _target(op, target, x)

    def scaled(terms: Node, name: str, factor: TensorLike) -> Node:
        if factor is None:
            return terms
        if as_scalar(factor) is not None:
            return terms * parameter(op, name, factor, x.dtype)
        return terms * aligned_to(op, name, build.convert(float_node(op, name, factor), x.dtype), x.shape)

    losses = scaled(goal, "pos_weight", pos_weight) * composites.softplus(-x) + (1 - goal) * composites.softplus(x)
    return _reduced(op, scaled(losses, "weight", weight), reduction, node.dtype)


def segment_softmax_stats(logits: TensorLike, offsets: TensorLike) -> tuple[Tensor, Tensor, Tensor]:
    """For the softmax of each `logits[offsets[s]:offsets[s + 1]]`: the top probability, its margin, and the entropy.

    The margin is over the runner-up, and the entropy is scaled to `[0, 1]`. An empty segment gives 0 for all three.
    """
    op = "segment_softmax_stats"
    node = float_node(op, "logits", logits)
    if node.ndim != 1:
        raise ValueError(f"{op}: logits must be 1-d, but got shape {node.shape}")
    bounds = checked_boundaries(op, "offsets", offsets, node.size, from_zero=False)
    segments = bounds.size - 1
    # Slot s + 1 is segment s. The first and the last slot take the logits that lie outside all segments.
    slots = boundaries_passed(bounds, node.size)

    def by_slot(values: Node, combine: str, initial: float = 0) -> Node:
        return updates.scatter(full(initial, (segments + 2,), values.dtype), slots, values, axis=0, combine=combine)

    def by_segment(values: Node, combine: str) -> Node:
        return build.narrow(by_slot(values, combine), 0, 1, segments)

    # A scatter adds one value after another, which in float32 would lose the tail of a long segment.
    x = build.convert(composites.stop_gradient(node), dtypes.float64)
    peak = views.gather(by_slot(x, "maximum", -np.inf), slots, axis=0)
    shifted = x - build.where(elementwise("equal", peak, -np.inf), 0, peak)
    powers = pointwise.exp_nonpositive(shifted)
    is_top = elementwise("equal", shifted, 0)
    mass = by_segment(powers, "add")
    tied = by_segment(build.convert(is_top, dtypes.int64), "add") > 1
    runner_up = build.where(tied, 1, by_segment(build.where(is_top, 0, powers), "maximum"))
    energy = by_segment(build.where(elementwise("equal", powers, 0), 0, powers * shifted), "add")
    sizes = build.narrow(bounds, 0, 1, segments) - build.narrow(bounds, 0, 0, segments)
    most_entropy = pointwise.log(build.convert(elementwise("maximum", sizes, 2), x.dtype))
    top, margin, entropy = (
        rounded(build.where(elementwise("equal", mass, 0), 0, value), node.dtype)
        for value in (1 / mass, (1 - runner_up) / mass, (pointwise.log(mass) - energy / mass) / most_entropy)
    )
    return top, margin, entropy
