"""Loops and branches that are nodes of the graph. Each function is traced, and not called again for each step."""

import contextlib
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from brograph.ir import build, dtypes, scopes
from brograph.ir.bodies import Type, mentioned, types_of
from brograph.ir.graph import defined_by
from brograph.ir.lengths import Length, Shape, Sym
from brograph.ir.node import Node, type_text
from brograph.ir.primitives.control import FLAG, make_cond, make_loop, make_scan
from brograph.ir.requirements import require_at_most, require_equal
from brograph.tensor import trees
from brograph.tensor.dim import Dim
from brograph.tensor.tensor import Tensor, asarray, realize, scalar_dtype
from brograph.tensor.trees import Path, Tree
from brograph.transforms.body_states import BodyStates, RetraceError
from brograph.transforms.gradients import as_pair, as_tensors, conformed, described, located, require_function
from brograph.transforms.measures import unsigned_length


class _ShapesDifferError(Exception):
    """Outside a trace a tensor's shape is known at once, so Python has to take the branch or run the loop."""


class _Carry:
    """The first value of a loop's carry, which all later ones must be like."""

    def __init__(self, op: str, init: Tree, may_resize: bool = False) -> None:
        self._op, self._may_resize, self._scope = op, may_resize, scopes.current()
        self.tree = as_tensors(f"{op}: init", init)
        self.nodes = _nodes(self.tree)
        # These have one of `defines` for each length that a step has been seen to change.
        self._shapes = [node.shape for node in self.nodes]
        self.defines: list[Sym] = []
        self._numbers = {n: leaf for n, leaf in enumerate(trees.leaves(init)) if type(leaf) in (int, float)}

    def types(self) -> list[Type]:
        """What the body is given."""
        return [(shape, node.dtype) for shape, node in zip(self._shapes, self.nodes, strict=True)]

    def following(self, returned: Tree) -> list[Node]:
        pairs = _matched(self.tree, returned)
        adopted = False
        # Where the trees differ, positions mean nothing, and `_conformed` raises.
        if all(isinstance(model, Tensor) for _, model, _ in pairs):
            for position, number in list(self._numbers.items()):
                leaf = pairs[position][2]
                if isinstance(leaf, Tensor) and leaf.dtype != self.nodes[position].dtype:
                    self.nodes[position] = asarray(number, dtype=scalar_dtype(number, leaf.dtype))._node
                    del self._numbers[position]
                    adopted = True
        if adopted:
            # A Python number in the first carry has to take the dtype that the body gives it.
            raise RetraceError
        like = _tree(self.tree, self.nodes)
        nodes = _conformed(f"{self._op}: the new carry", returned, like, "init", self._may_resize)
        shapes = self._widened(nodes)
        if shapes != self._shapes:
            self._shapes = shapes
            raise RetraceError
        return nodes

    def _widened(self, nodes: Sequence[Node]) -> list[Shape]:
        """Axes share a symbolic length for as long as they change alike."""
        chosen: dict[tuple[Length, Length], Length] = {}

        def length(old: Length, new: Length) -> Length:
            if (old, new) not in chosen:
                stays = old not in chosen.values() if old in self.defines else old == new
                if not stays:
                    if self._scope is None:
                        raise _ShapesDifferError
                    self.defines.append(self._scope.new_symbol())
                chosen[old, new] = old if stays else self.defines[-1]
            return chosen[old, new]

        return [tuple(map(length, shape, node.shape)) for shape, node in zip(self._shapes, nodes, strict=True)]


def scan(
    fn: Callable[[Tree, Tree], tuple[Tree, Tree]],
    init: Tree,
    xs: Tree = None,
    length: int | Dim | Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tree, Tree]:
    """Runs `carry, y = fn(carry, x)` for each row `x` of `xs`, and returns the last carry and the `y`s stacked.

    All are trees, and the carry keeps the shapes and dtypes of `init`. Without `xs`, `length` is the number of steps.
    With `reverse` the last row comes first, and each `y` still lies where its `x` did.
    """
    require_function("scan", fn)
    carry, xs = _Carry("scan", init), as_tensors("scan: xs", xs)
    count, stacks = _equally_long(_nodes(xs), length)
    ys: Tree = None

    def step(carries: list[Node], rows: list[Node]) -> list[Node]:
        nonlocal ys
        new, y = as_pair("scan: the function", "(carry, y)", fn(_tree(carry.tree, carries), _tree(xs, rows)))
        ys = as_tensors("scan: y", y)
        scope = scopes.current()
        own = {name for node in (scope.definers if scope else ()) for name in defined_by(node)}
        if own and not own.isdisjoint(mentioned(types_of(_nodes(ys)))):
            raise ValueError("scan: the shape of y must be the same at every step, but it depends on data")
        return [*carry.following(new), *_nodes(ys)]

    def step_with_states(values: list[Node], rows: list[Node]) -> list[Node]:
        return states.step(values, lambda carries: step(carries, rows))

    states = BodyStates()
    results = states.traced(lambda own: make_scan(step_with_states, own + carry.nodes, stacks, count, bool(reverse)))
    return _tree(carry.tree, results), _tree(ys, results[len(carry.nodes) :])


def while_loop(cond_fn: Callable[[Tree], Any], body_fn: Callable[[Tree], Tree], init: Tree) -> Tree:
    """Runs `carry = body_fn(carry)` for as long as `cond_fn(carry)`, a 0-d bool, holds. Returns the last carry.

    The carry is a tree that keeps the ranks and dtypes of `init`. Under `jit` and `compile`, a length that a step
    changes becomes symbolic. There is no gradient.
    """
    require_function("while_loop", cond_fn)
    require_function("while_loop", body_fn)
    carry = _Carry("while_loop", init, may_resize=True)

    def with_flag(carries: list[Node]) -> list[Node]:
        flag = _scalar("while_loop: the condition", cond_fn(_tree(carry.tree, carries)))
        if flag.dtype != dtypes.bool_:
            raise TypeError(f"while_loop: the condition must be a bool, but it is {flag.dtype}")
        return [*carries, flag]

    def step(carries: list[Node]) -> list[Node]:
        return with_flag(carry.following(body_fn(_tree(carry.tree, carries))))

    def make(own: list[Node]) -> list[Node]:
        initial, types = states.step(own + carry.nodes, with_flag), [*types_of(own), *carry.types(), FLAG]
        return make_loop(lambda values: states.step(values, step), initial, types, carry.defines)

    states = BodyStates()
    with contextlib.suppress(_ShapesDifferError):
        return _tree(carry.tree, states.traced(make))
    nodes = carry.nodes
    while Tensor(with_flag(nodes)[-1]).item():
        like = _tree(carry.tree, nodes)
        new = _conformed("while_loop: the new carry", body_fn(like), like, "init", any_lengths=True)
        nodes = _nodes(realize(list(map(Tensor, new))))
    return _tree(carry.tree, nodes)


def cond(pred: Any, true_fn: Callable[..., Tree], false_fn: Callable[..., Tree], *operands: Tree) -> Tree:
    """`true_fn(*operands)` if the scalar `pred` is true or not zero, and otherwise `false_fn(*operands)`.

    Both are traced, and must give trees of the same ranks and dtypes. Only the one that is chosen runs. Under `jit` and
    `compile`, a length in which they differ becomes symbolic.
    """
    require_function("cond", true_fn)
    require_function("cond", false_fn)
    flag = build.convert(_scalar("cond: the condition", pred), dtypes.bool_)
    operands = as_tensors("cond: the operand", operands)
    first: Tree = None

    def chosen(_: list[Node]) -> list[Node]:
        nonlocal first
        first = as_tensors("cond: the result of true_fn", true_fn(*_tree(operands, _nodes(operands))))
        return _nodes(first)

    def otherwise(_: list[Node]) -> list[Node]:
        label = "cond: the result of false_fn"
        nodes = _conformed(label, false_fn(*operands), first, "that of true_fn", any_lengths=True)
        if is_lazy and types_of(nodes) != types_of(_nodes(first)):
            raise _ShapesDifferError
        return nodes

    def make(own: list[Node]) -> list[Node]:
        return make_cond(flag, lambda: states.step(own, chosen), lambda: states.step(own, otherwise))

    states, is_lazy = BodyStates(), scopes.current() is None
    with contextlib.suppress(_ShapesDifferError):
        results = states.traced(make)
        return _tree(first, results)
    return as_tensors("cond: the result", (true_fn if Tensor(flag).item() else false_fn)(*operands))


def _nodes(tree: Tree) -> list[Node]:
    return [tensor._node for tensor in trees.leaves(tree)]


def _tree(like: Tree, nodes: Sequence[Node]) -> Tree:
    """A tree of the first of `nodes`."""
    return trees.filled(like, map(Tensor, nodes).__next__)


def _scalar(label: str, value: Any) -> Node:
    if value is None or isinstance(value, trees.BRANCHES):
        raise TypeError(f"{label} must be a 0-d tensor, but it is {described(value)}")
    node: Node = as_tensors(label, value)._node
    if node.ndim:
        raise ValueError(f"{label} must be a 0-d tensor, but it is {type_text(node.shape, node.dtype)}")
    return node


def _equally_long(stacks: list[Node], length: Any) -> tuple[Length, list[Node]]:
    """The number of steps, and the tensors with exactly that for their first length."""
    if any(not stack.shape for stack in stacks):
        raise ValueError("scan: each tensor in xs needs an axis to scan along, but one is 0-d")
    counts = [stack.shape[0] for stack in stacks]
    if isinstance(length, Dim):
        counts.append(length._length)
    elif isinstance(length, numbers.Integral) and not isinstance(length, bool):
        counts.append(operator.index(length))
    elif isinstance(length, Tensor) and not length.ndim and length.dtype in dtypes.INTEGERS:
        counts.append(unsigned_length(length._node, "scan: length must not be negative"))
    elif length is not None:
        raise TypeError(
            f"scan: length must be an int, a symbolic length or a 0-d tensor, but it is {described(length)}"
        )
    if not counts:
        raise ValueError("scan: needs a tensor in xs, or a length")
    count = counts[0]
    require_at_most(0, count, f"scan: length must not be negative, but it is {count}")
    for other in counts[1:]:
        require_equal(count, other, f"scan: the first axes of xs, and length, must agree, but got {count} and {other}")
    return count, [build.reshape(stack, (count, *stack.shape[1:])) for stack in stacks]


def _matched(like: Tree, given: Tree) -> list[tuple[Path, Tree, Tree]]:
    """As `trees.matched`, less the places where both have `None`."""
    return [
        (path, model, part) for path, model, part in trees.matched(like, given) if model is not None or part is not None
    ]


def _conformed(label: str, given: Tree, like: Tree, whose: str, any_lengths: bool = False) -> list[Node]:
    def one(path: Path, model: Tree, part: Tree) -> Node:
        is_alike = any_lengths and isinstance(model, Tensor) and getattr(part, "ndim", None) == model.ndim
        if is_alike and model.ndim and part.dtype == model.dtype:
            return asarray(part)._node
        return conformed(located(label, path), part, model, f" like {whose}")

    return [one(*each) for each in _matched(like, given)]
