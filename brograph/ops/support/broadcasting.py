"""Making shapes agree.

Primitives want equal lengths to have equal forms. Where two forms differ and one is symbolic, their equality becomes a
requirement, and a slice that drops nothing gives one operand the other's form. Only the int 1 stretches, unless
lengths are loose.
"""

from collections.abc import Sequence

from brograph.ir import build, namesakes
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Node
from brograph.ir.primitives import views
from brograph.ir.requirements import holds, is_loose, require_equal, require_one_or
from brograph.ops.support.stretching import Side, can_be_one, joint_length


def common_length(first: Length, second: Length, message: str) -> Length:
    """Requires two lengths to be equal, and gives the form to use for both: an int, if either is one."""
    require_equal(first, second, message)
    return second if isinstance(second, int) else first


def common_shape(op: str, shapes: Sequence[Shape], what: str = "shapes") -> Shape:
    """The shape that all of `shapes` broadcast to."""
    common = shapes[0]
    for shape in shapes[1:]:
        if shape == common or not shape:
            continue
        message, rank = _clash(op, what, shapes), max(len(common), len(shape))
        common = tuple(
            old if new == 1 else new if old == 1 else common_length(old, new, message)
            for old, new in zip(with_rank(common, rank), with_rank(shape, rank), strict=True)
        )
    return common


def joint_shape(op: str, nodes: Sequence[Node], what: str = "shapes", matrices: bool = False) -> Shape:
    """What `nodes` broadcast to, or with `matrices` their leading axes. A loose symbolic length may be a 1 here."""
    shapes = [node.shape[:-2] if matrices else node.shape for node in nodes] or [()]
    if not is_loose():
        return common_shape(op, shapes, what)
    rank = max(map(len, shapes))
    joint = Side(with_rank(shapes[0], rank), tuple(nodes[:1]))
    for node, shape in zip(nodes[1:], shapes[1:], strict=True):
        side, lengths = Side(with_rank(shape, rank), (node,)), []
        for axis, (old, new) in enumerate(zip(joint.shape, side.shape, strict=True)):
            if old in (1, new) or new == 1:
                lengths.append(new if old == 1 else old)
            else:
                lengths.append(joint_length(joint, side, axis, _clash(op, what, shapes), matrices))
        joint = Side(tuple(lengths), (*joint.nodes, node))
    return joint.shape


def _clash(op: str, what: str, shapes: Sequence[Shape]) -> str:
    return f"{op}: {what} {' and '.join(map(str, shapes))} do not broadcast"


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def restate(x: Node, shape: Shape) -> Node:
    """`x` with other forms for its lengths, which are already required to be equal."""
    return x if x.shape == shape else views.slice_(x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)


def align(x: Node, shape: Shape) -> Node:
    """`x`, known to broadcast to `shape`, with that rank and those forms, but its axes of length 1 not stretched."""
    x = build.reshape(x, with_rank(x.shape, len(shape)))
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True) if is_loose() else ()):
        if old != new and can_be_one(old, new) and not (holds(new, old) and holds(old, new)):
            x = views.stretch(x, axis=axis, length=new)
    return restate(x, tuple(1 if old == 1 else new for old, new in zip(x.shape, shape, strict=True)))


def expand(x: Node, shape: Shape) -> Node:
    """`x`, known to broadcast to `shape`, broadcast."""
    return x if x.shape == shape else build.broadcast(align(x, shape), shape)


def aligned_to(op: str, name: str, x: Node, shape: Shape) -> Node:
    """Requires `x` to broadcast to `shape`, and aligns it."""
    message = f"{op}: {name} must broadcast to {shape}, but got shape {x.shape}"
    if x.ndim > len(shape):
        raise ValueError(message)
    for old, new in zip(with_rank(x.shape, len(shape)), shape, strict=True):
        if old != 1:
            stretches = is_loose() and can_be_one(old, new) and not namesakes.agree(old, new)
            (require_one_or if stretches else require_equal)(old, new, message)
    return align(x, shape)


def shaped_as(op: str, name: str, x: Node, shape: Shape) -> Node:
    """Requires `x` to have exactly `shape`, and gives it those forms."""
    if x.shape == shape:
        return x
    message = f"{op}: {name} must have shape {shape}, but got {x.shape}"
    if x.ndim != len(shape):
        raise ValueError(message)
    for old, new in zip(x.shape, shape, strict=True):
        require_equal(old, new, message)
    return restate(x, shape)
