"""Rewrites the loops that exporters write for `while i < n` as loops of a known number of steps.

TensorFlow's recurrent layers come so, with their weights among the carried values. Afterwards the weights are constants
of the body, which can be packed, and the rows that the loop emits have a length that follows from shapes.
"""

import itertools
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from brograph.onnx.graph import Graph, Node
from brograph.onnx.values import Known, OnnxValue, scalar_of

# Exporters write a loop with no limit as one with the largest int32 or int64.
ENDLESS = 2**31 - 1
_OPSET = 21
_NAMES = itertools.count()


class _Scope:
    """The nodes and constants of a graph that is being changed."""

    def __init__(self, graph: Graph) -> None:
        self.inputs, self.nodes, self.constants = graph.inputs, list(graph.nodes), dict(graph.constants)
        self.producers = {name: node for node in graph.nodes for name in node.outputs if name}

    def add(self, like: Node, op: str, *inputs: str, output: str = "", **attributes: int) -> str:
        output = output or _new_name()
        name = like.name or next(filter(None, like.outputs))
        self.producers[output] = Node("", op, name, _OPSET, list(inputs), [output], attributes)
        self.nodes.append(self.producers[output])
        return output

    def source(self, name: str, *, through_casts: bool = False) -> str:
        """The value that `name` is a copy of. tf2onnx compares integers as floats, which `through_casts` undoes."""
        while (node := self.producers.get(name)) is not None and len(node.inputs) == 1:
            to_float = node.op == "Cast" and node.attributes.get("to") in (TensorProto.FLOAT, TensorProto.DOUBLE)
            if node.op != "Identity" and not (through_casts and to_float):
                break
            name = node.inputs[0]
        return name

    def operands(self, name: str, op: str, *, through_casts: bool = False) -> list[str]:
        """The sources of the two inputs of the node that gives `name`, if that is an `op`."""
        node = self.producers.get(self.source(name))
        if node is None or node.op != op or len(node.inputs) != 2 or node.attributes.get("axis", 0) != 0:
            return []
        return [self.source(each, through_casts=through_casts) for each in node.inputs]

    def defines(self, name: str) -> bool:
        return name in self.producers or name in self.constants or name in self.inputs


def _new_name() -> str:
    """One that no exporter writes."""
    return f"\0{next(_NAMES)}"


def with_counted_loops(graph: Graph) -> Graph:
    loops = [node for node in graph.nodes if node.op == "Loop" and _is_well_formed(node)]
    splits = [node for node in graph.nodes if node.op == "SplitToSequence" and len(node.inputs) == 2]
    if not loops and not splits:
        return graph
    outer = _Scope(graph)
    for node in splits:
        if _is_all_ones(outer.producers.get(node.inputs[1])):
            outer.nodes.remove(node)
            outer.nodes.append(replace(node, inputs=node.inputs[:1], attributes=node.attributes | {"keepdims": 1}))
    for node in loops:
        outer.nodes.remove(node)
        outer.nodes.append(_Loop(node, outer).rewritten())
    return Graph(graph.inputs, graph.outputs, outer.constants, outer.nodes)


def _is_all_ones(sizes: Node | None) -> bool:
    """PyTorch splits a tensor into rows so for the loop of `repeat_interleave`, which needs each to have one shape."""
    value = sizes.attributes.get("value") if sizes is not None and sizes.op == "ConstantOfShape" else None
    return isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.ravel().tolist() == [1]


def _is_well_formed(loop: Node) -> bool:
    body = loop.attributes.get("body")
    if not isinstance(body, Graph) or len(loop.inputs) < 2 or not all(loop.inputs[2:]):
        return False
    return len(body.inputs) == len(loop.inputs) and len(body.outputs) > len(loop.outputs) >= len(loop.inputs) - 2


class _Loop:
    def __init__(self, node: Node, outer: _Scope) -> None:
        self.node, self.outer, self.body = node, outer, node.attributes["body"]
        self.inner = _Scope(self.body)
        # By their names in the body: the first value of each carry, and its next.
        self.first = dict(zip(self.body.inputs[2:], node.inputs[2:], strict=True))
        self.next = dict(zip(self.body.inputs[2:], map(self.inner.source, self.body.outputs[1:]), strict=False))
        self.unchanged = [name for name in self.first if self.next[name] == name]

    def rewritten(self) -> Node:
        node, body, outer, inner = self.node, self.body, self.outer, self.inner
        (limit, condition), goes_on = node.inputs[:2], body.outputs[0]
        if counted := self._count():
            counter, limit = counted
            condition, goes_on = "", _new_name()
            inner.constants[goes_on] = Known(np.array(True))
            if getattr(self._constant(self.first[counter]), "shape", None) == ():
                self._hoist_products(counter)
        results = dict(zip(self.first, zip(body.outputs[1:], node.outputs, strict=False), strict=False))
        for name in self.unchanged:
            inner.add(node, "Identity", outer.add(node, "Identity", self.first[name]), output=name)
            if last := results.pop(name)[1]:
                outer.add(node, "Identity", self.first[name], output=last)
        given = [goes_on, *(each for each, _ in results.values()), *body.outputs[1 + len(self.first) :]]
        return replace(
            node,
            inputs=[limit, condition, *(self.first[name] for name in results)],
            outputs=[*(each for _, each in results.values()), *node.outputs[len(self.first) :]],
            attributes=node.attributes
            | {"body": Graph([*body.inputs[:2], *results], given, inner.constants, inner.nodes)},
        )

    def _outside(self, name: str) -> str | None:
        """The name outside the loop of a value that is the same at every step."""
        if name in self.unchanged:
            return self.first[name]
        if name in self.inner.constants:
            self.outer.constants[copy := _new_name()] = self.inner.constants[name]
            return copy
        return None if self.inner.defines(name) else name

    def _constant(self, name: str | None) -> OnnxValue:
        return self.outer.constants.get(self.outer.source(name, through_casts=True)) if name else None

    def _same(self, first: str, second: str) -> bool:
        number = scalar_of(self._constant(first))
        if number is not None:
            return bool(number == scalar_of(self._constant(second)))
        return self.outer.source(first, through_casts=True) == self.outer.source(second, through_casts=True)

    def _count(self) -> tuple[str, str] | None:
        """The counter and the number of steps, if both conditions hold an integer that goes up by 1 under a bound."""
        node, outer = self.node, self.outer
        tested = self.inner.operands(self.body.outputs[0], "Less", through_casts=True)
        counter = next((name for name in self.first if self.next[name] in tested[:1]), None)
        if counter is None or counter not in (summands := self.inner.operands(tested[0], "Add")):
            return None
        step, bound = self._constant(self._outside(summands[summands[0] == counter])), self._outside(tested[1])
        if scalar_of(step) != 1 or step.dtype.kind != "i" or bound is None:
            return None
        ends = [self.first[counter], bound]
        before = outer.operands(node.inputs[1], "Less")
        if not before or not all(map(self._same, before, ends)):
            return None
        start, stop = (outer.add(node, "Cast", each, to=TensorProto.DOUBLE) for each in ends)
        steps = outer.add(node, "Ceil", outer.add(node, "Sub", stop, start))
        if node.inputs[0] and (scalar_of(self._constant(node.inputs[0])) or 0) < ENDLESS:
            steps = outer.add(node, "Min", steps, outer.add(node, "Cast", node.inputs[0], to=TensorProto.DOUBLE))
        return counter, outer.add(node, "Cast", steps, to=TensorProto.INT64)

    def _hoist_products(self, counter: str) -> None:
        """`x[i] @ w` becomes `(x @ w)[i]`, so that the weight is read once and not at every step."""
        inner = self.inner
        for node in self.body.nodes:
            factors = inner.operands(node.outputs[0], "MatMul") if node.op == "MatMul" else []
            if factors and (picked := inner.operands(factors[0], "Gather"))[1:] == [counter]:
                rows, weight = self._outside(picked[0]), self._outside(factors[1])
                if rows and weight and getattr(self.outer.constants.get(weight), "ndim", 0) == 2:
                    inner.nodes.remove(node)
                    inner.add(
                        node, "Gather", self.outer.add(node, "MatMul", rows, weight), counter, output=node.outputs[0]
                    )
