"""The text form of a graph: what it looks like, that nothing is lost in it, and what damaged text does."""

import math
import struct
from typing import Literal, NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from brograph.ir import build, dtypes, lengths
from brograph.ir.buffer import Buffer, Panels
from brograph.ir.graph import Graph, in_order, verify
from brograph.ir.interpret import interpret
from brograph.ir.lengths import symbol
from brograph.ir.node import PRIMITIVES, Float, Kind, Primitive, blaming, full
from brograph.ir.primitives import custom, leaves
from brograph.ir.requirements import Requirement, collecting
from brograph.ir.text import name_nodes, parse_graph, print_graph, print_node
from brograph.system.errors import FormatError

EXAMPLE = """\
%x = input() : float32[rows, 8]
%total = input(weight=True) : float32[1, 8]
%0 = input(name="a table") : int8[512]
%1 = reduce(%x, combine="add", axes=(0,)) : float32[1, 8] @ "model.py":12
%2 = add(%total, %1) : float32[1, 8]
%3 = full(value=-0.0) : float32[min(4, rows), 2*(rows // 2) - 1]
%4 = slice(%0, starts=(0,), steps=(1,)) : int8[rows]
require rows <= 512, "too many rows"
update %total with output 0
return %2, %3, %4
"""


def make_input(shape, dtype="float32", name="x"):
    return leaves.input_(name=name, shape=tuple(shape), dtype=dtypes.as_dtype(dtype))


def graph_of(*outputs):
    return Graph(tuple(node for node in in_order(outputs) if node.name == "input"), outputs)


def structure(graph):
    position = {node: number for number, node in enumerate(graph.nodes)}
    nodes = [
        (node.primitive, [position[x] for x in node.operands], node.attributes, node.shape, node.dtype, node.source)
        for node in graph.nodes
    ]
    return nodes, len(graph.inputs), [position[node] for node in graph.outputs], graph.requirements, graph.updates


def round_trip(graph):
    text = print_graph(graph, sources=True)
    parsed = parse_graph(text.encode().decode())
    assert structure(parsed) == structure(graph)
    assert print_graph(parsed, sources=True) == text
    return parsed


def test_the_example_prints_as_it_was_written():
    graph = parse_graph(EXAMPLE)
    verify(graph)
    assert print_graph(graph, sources=True) == EXAMPLE
    assert print_graph(graph) == EXAMPLE.replace(' @ "model.py":12', "")
    assert [(node.attributes.name, node.attributes.weight) for node in graph.inputs] == [
        ("x", False),
        ("total", True),
        ("a table", False),
    ]
    assert graph.requirements == (Requirement(symbol("rows"), 512, "too many rows"),)
    assert graph.updates == {0: 1}


def test_text_written_by_hand_may_leave_out_types_and_have_comments():
    graph = parse_graph(
        "# doubles\r\n  %x=input():float32[ n ]  # the input\r\n\r\n%two = full(value=2): float32[n]\r\n"
        "%unused = exp(%x)\r\n%y = multiply( %x,%two )\r\nreturn %y # done"
    )
    assert [node.name for node in graph.nodes] == ["input", "full", "multiply"]
    assert type(graph.nodes[1].attributes.value) is Float
    assert interpret(graph, [np.float32([1, 4])], {"n": 2})[0][0].tolist() == [2, 8]


def test_lengths_can_be_bound_while_parsing():
    graph = parse_graph(EXAMPLE, bound={"rows": 7})
    assert [node.shape for node in graph.outputs] == [(1, 8), (4, 5), (7,)]
    assert graph.requirements == ()
    with pytest.raises(FormatError, match="600 elements"):
        parse_graph(EXAMPLE, bound={"rows": 600})


@pytest.mark.parametrize("name", [name for name, primitive in PRIMITIVES.items() if primitive.samples])
def test_every_sample_of_every_primitive_survives(name):
    samples = PRIMITIVES[name].samples(lambda shape, dtype="float32", low=0, high=0: make_input(shape, dtype))
    round_trip(graph_of(*samples))


def test_a_new_primitive_needs_no_code_here(monkeypatch):
    class Novel(NamedTuple):
        layout: Panels | None
        mode: Literal["a", "b"]
        pairs: tuple[tuple[int, str], ...]
        dtype: dtypes.DType
        scale: float = 0.0

    monkeypatch.setitem(PRIMITIVES, "novel", None)
    novel = Primitive("novel", Kind.EAGER, lambda _, x: (x.shape, x.dtype), None, Novel)
    first = novel(make_input([2]), layout=Panels(16, True), mode="b", pairs=((1, "a"),), dtype=dtypes.int8, scale=-0.0)
    second = novel(first, layout=None, mode="a", pairs=(), dtype=dtypes.float32)
    attributes = round_trip(graph_of(second)).nodes[1].attributes
    assert attributes.layout.width == 16
    assert math.copysign(1, attributes.scale) == -1


@settings(max_examples=200)
@given(st.one_of(st.floats(), st.binary(min_size=8, max_size=8).map(lambda bits: struct.unpack("d", bits)[0])))
def test_floats_keep_their_bits(value):
    parsed = round_trip(graph_of(full(value, (), dtypes.float64)))
    assert struct.pack("d", parsed.outputs[0].attributes.value) == struct.pack("d", value)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *((value, "float32") for value in (math.nan, -math.nan, -0.0, -math.inf, 1e300, 5e-324)),
        (2**64 - 1, "uint64"),
        (-(2**63), "int64"),
        (True, "bool"),
        (symbol("n") - 1, "float32"),
    ],
)
def test_extreme_values_survive(value, dtype):
    round_trip(graph_of(full(value, (3,), dtypes.as_dtype(dtype))))


AWKWARD = ["", "0", "x", 'a"b', "</script>", "a\nreturn", "a\u2028b", "\\", "#", "%x", "é", "\ud800", "\x1b[0m", "1e5"]
KEYWORDS = ["float32", "bool", "nan", "inf", "min", "max", "dim", "True", "None", "return", "complex64"]


@given(st.lists(st.one_of(st.sampled_from(AWKWARD + KEYWORDS), st.text()), min_size=1, max_size=8))
def test_any_text_stays_text(names):
    inputs = []
    for name in names * 2:
        with blaming((name, 3)):
            inputs.append(make_input([symbol(name)], name=name))
    requirements = tuple(Requirement(symbol(name), 9, name) for name in names)
    graph = Graph(tuple(inputs), (full(symbol(names[0]), (), dtypes.int64),), requirements)
    round_trip(graph)
    assert len(print_graph(graph, sources=True).splitlines()) == len(inputs) + len(requirements) + 2


LENGTHS = st.recursive(
    st.one_of(st.integers(-9, 9), st.sampled_from(["a", "b_1", "Long name"]).map(symbol)),
    lambda inner: st.builds(
        lambda apply, first, second: apply(first, second),
        st.sampled_from([*lengths.APPLY.values(), lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y]),
        inner,
        inner,
    ),
    max_leaves=10,
)


@settings(max_examples=300)
@given(LENGTHS)
def test_symbolic_lengths_survive(length):
    round_trip(graph_of(full(length, (), dtypes.int64)))


def test_requirements_are_kept_as_listed():
    with collecting() as found:
        rows = build.narrow(make_input([512, 4]), 0, 0, symbol("seq"))
    assert found
    for requirements in (tuple(found), ()):
        round_trip(Graph(rows.operands, (rows,), requirements))


def test_graphs_without_inputs_or_outputs():
    round_trip(Graph((), ()))
    round_trip(Graph((make_input([]),), ()))


def test_deep_and_wide_graphs():
    node = x = make_input([symbol("n")])
    for _ in range(10_000):
        node = node + x
    round_trip(graph_of(build.concat([node] * 10_000, 0)))


def test_single_nodes_print_under_the_graph_s_names():
    graph = parse_graph(EXAMPLE)
    assert print_node(graph.outputs[0], name_nodes(graph.nodes)) == "%2 = add(%total, %1) : float32[1, 8]"


def test_a_custom_op_prints_by_label_and_is_not_read_back():
    call = custom.custom(make_input([2]), label="my op", function=lambda x: [x], results=(((2,), dtypes.float32),))
    text = print_graph(graph_of(custom.result(call, position=0)))
    assert 'custom(%x, label="my op", function=<function>, results=(((2,), float32),))' in text
    with pytest.raises(FormatError, match='line 2: cannot read "my op": a custom op'):
        parse_graph(text)


def test_a_constant_is_not_read_back():
    text = print_graph(graph_of(leaves.constant(buffer=Buffer(np.zeros(3, np.float32)))))
    with pytest.raises(FormatError, match="line 1: cannot read %0: a constant"):
        parse_graph(text)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%y = add(%x, %z)", "%z has not been defined"),
        ("%y = exp(%y)", "%y has not been defined"),
        ("%x = exp(%x)", "%x is defined twice"),
        ("%y = frobnicate(%x)", "no primitive 'frobnicate'"),
        ("%y = add(%x)", "add: takes 2 operands"),
        ("%y = matmul(%x)", "matmul: does not take 1 operands"),
        ("%y = concat(axis=0)", "concat: does not take ()"),
        ("%y = bitwise_not(%x)", "does not take float32"),
        ("%y = exp(%x) : float32[3]", "%y is float32[4], not float32[3]"),
        ("%y = exp(%x) : float33[4]", "expected a dtype, but found 'float33'"),
        ("%y = exp(%x) : float32[4", "found nothing more"),
        ("%y = exp(%x) : float32[4] junk", "expected the end of the line"),
        ("%y = exp(%x, axis=0)", "exp has no attribute 'axis'"),
        ('%y = reduce(%x, combine="add")', "needs the attribute 'axes'"),
        ('%y = reduce(%x, combine="add", axes=0)', "the axes of reduce cannot be 0"),
        ('%y = reduce(%x, combine="add", axes=(n,))', "the axes of reduce cannot be (n,)"),
        ('%y = reduce(%x, combine="add", axes=(False,))', "cannot be (False,)"),
        ("%y = concat(%x, axis=0, axis=0)", "given twice"),
        ("%y = input()", "input needs a type"),
        ("%y = input() : int8[-1]", "negative length"),
        ("%y = input() : int8[1.5]", "1.5 is not a length"),
        ('%y = input(name="a) : int8[]', "a string is damaged"),
        ("%y = iota(length=-2)", "negative length"),
        ("%y = full(value=300) : int8[]", "int8 cannot hold 300"),
        ("%y = full(value=0.5) : int8[]", "int8 cannot hold 0.5"),
        ("%y = full(value=nan) : int8[]", "int8 cannot hold nan"),
        ("%y = full(value=n) : int8[]", "int8 cannot hold n"),
        ('%y = full(value=__import__("os")) : int8[]', "expected ',' or ')'"),
        ("%y = reshape(%x) : float32[5]", "cannot turn (4,) into (5,)"),
        pytest.param("%y = iota(length=" + "(" * 5000, "nested more than", id="deep"),
        pytest.param("%y = iota(length=" + "*".join(f"(a{i} + 1)" for i in range(40)), "terms", id="huge"),
        ('require 5 <= 4, "too long"', "too long"),
        ("require n <= 4", "expected ','"),
        ("update %z with output 0", "%z has not been defined"),
        ("import os", "expected '%name = primitive(...)'"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(line, cause):
    with pytest.raises(FormatError) as caught:
        parse_graph(f"%x = input() : float32[4]\n\n{line}\nreturn %x\n", "model.ir")
    assert str(caught.value).startswith("model.ir, line 3: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("", "ends without a 'return'"),
        ("return %x\nreturn %x", "nothing may follow"),
        ("update %y with output 0\nreturn %y", "only an input"),
        ("update %x with output 1\nreturn %x", "names output 1"),
        ("update %x with output 0\nreturn %y", "cannot update"),
        ("update %x with output 0\nupdate %x with output 1\nreturn %x, %x", "updated twice"),
    ],
)
def test_a_bad_ending_is_refused(ending, cause):
    with pytest.raises(FormatError, match=cause):
        parse_graph(f"%x = input() : float32[4]\n%y = iota(length=4)\n{ending}")


def test_damage_anywhere_gives_a_sound_graph_or_a_format_error():
    refused = 0
    for position in range(len(EXAMPLE)):
        for replacement in ("", *'(),"%-0.²x\n'):
            try:
                verify(parse_graph(EXAMPLE[:position] + replacement + EXAMPLE[position + 1 :]))
            except FormatError:
                refused += 1
    assert refused > 8 * len(EXAMPLE)
