"""The walks over a graph, and the verifier."""

import numpy as np
import pytest

from brograph.ir import build, dtypes
from brograph.ir.graph import Graph, in_order, verify
from brograph.ir.interpret import interpret
from brograph.ir.node import Node, blaming
from brograph.ir.primitives import composites, elementwise, leaves
from brograph.ir.text import parse_graph, print_graph
from brograph.system.errors import CompilerError


def make_input(shape=(3,), dtype=dtypes.float32, name="x"):
    return leaves.input_(name=name, shape=shape, dtype=dtype)


def test_nodes_come_once_and_after_their_operands():
    x, unused = make_input(), make_input(name="unused")
    left = -x
    right = left * x
    result = right + left
    graph = Graph((unused, x), (result, left, result))
    assert graph.nodes == [unused, x, left, right, result]
    assert graph.users == {unused: [], x: [left, right], left: [right, result], right: [result], result: []}


def test_a_long_chain_is_walked_and_freed_without_recursion():
    node = x = make_input(dtype=dtypes.int32)
    for _ in range(20_000):
        node = node + x
    graph = Graph((x,), (composites.stop_gradient(node),))
    verify(graph)
    (result,), ran = interpret(graph, [np.int32([0, 1, 2])], {})
    assert (result.tolist(), ran) == ([0, 20_001, 40_002], 20_000)
    del graph, node


def test_shared_operands_are_visited_once():
    node = x = make_input(())
    for _ in range(60):
        node = node + node
    graph = Graph((x,), (node,))
    visited = []
    assert graph.rewritten(lambda each: visited.append(each) or each) is graph
    assert visited == in_order([node])
    assert len(visited) == 61
    assert interpret(graph, [np.float32(1)], {})[0] == [2.0**60]


def test_a_rewrite_drops_dead_nodes_and_keeps_the_rest_of_the_graph():
    lines = [
        "%x = input() : float32[n]",
        "%0 = negative(%x) : float32[n]",
        '%1 = exp(%0) : float32[n] @ "model.py":7',
        'require n <= 9, "too long"',
        "update %x with output 0",
        "return %1",
    ]
    graph = parse_graph("\n".join(lines))
    rewritten = graph.rewritten(lambda node: elementwise.log(graph.inputs[0]) if node.name == "exp" else node)
    expected = [lines[0], '%0 = log(%x) : float32[n] @ "model.py":7', *lines[3:5], "return %0"]
    assert print_graph(rewritten, sources=True).splitlines() == expected


@pytest.mark.parametrize("change", [lambda x: build.convert(x, dtypes.int8), lambda x: build.reshape(x, (3, 1))])
def test_a_rewrite_may_not_change_a_type(change):
    x = make_input()
    with pytest.raises(CompilerError, match=r"turned <negative float32\[3\]> into"):
        Graph((x,), (-x,)).rewritten(lambda node: change(node) if node.name == "negative" else node)


def test_a_node_knows_the_line_that_made_it():
    assert make_input().source == (__file__, make_input.__code__.co_firstlineno + 1)
    with blaming(("model.py", 3)):
        assert make_input().source == ("model.py", 3)


X, INTS = make_input(), make_input(dtype=dtypes.int32)


def unchecked_add(*operands, shape=(3,)):
    return Node(elementwise.add, operands, (), shape, dtypes.float32, None)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (Graph((X, X), ()), "distinct input nodes"),
        (Graph((X, -X), ()), "distinct input nodes"),
        (Graph((INTS,), (-X,)), "not among the graph's inputs"),
        (Graph((X,), (unchecked_add(X, X, shape=(4,)),)), r"should be float32\[3\]"),
        (Graph((X, INTS), (unchecked_add(X, INTS),)), "must share a dtype"),
        (Graph((X,), (unchecked_add(X),)), "takes 2 operands"),
        (Graph((X, INTS), (-X,), updates={0: 1}), "cannot update"),
        (Graph((X,), (-X,), updates={1: 0}), "no output 1"),
        (Graph((X,), (-X,), updates={0: -1}), "no input -1"),
    ],
)
def test_the_verifier_names_the_fault(graph, message):
    with pytest.raises(CompilerError, match=message):
        verify(graph)
