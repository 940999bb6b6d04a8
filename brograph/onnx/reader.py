"""Turns ONNX's protobuf messages into graphs, and notes the types in them that brograph lacks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    helper,
)

import brograph as bg
from brograph import limits
from brograph.onnx.graph import Graph, Node
from brograph.onnx.loops import with_counted_loops
from brograph.onnx.tensors import DTYPES, TensorReader, type_name, wider_dtype
from brograph.onnx.values import OnnxValue, constant

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_CONSTANT_TYPES = {
    "value": AttributeProto.TENSOR,
    "sparse_value": AttributeProto.SPARSE_TENSOR,
    **{name: AttributeProto.AttributeType.Value(name.removeprefix("value_").upper()) for name in _LITERALS},
    "value_string": AttributeProto.STRING,
    "value_strings": AttributeProto.STRINGS,
}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(each.domain): each.version for each in imports}
    for domain, version in opsets.items():
        if not 0 <= version < 2**31:
            raise bg.FormatError(f"is damaged: the opset of the domain {domain!r} is {version}")
    return opsets


class Reader:
    def __init__(self, tensors: TensorReader, functions: Iterable[FunctionProto] = ()) -> None:
        self._tensors = tensors
        self._functions = {(_domain(each.domain), each.name, each.overload): each for each in functions}
        self._depth = self._nodes = 0
        # Constants of a type that has no dtype, with the type's code. Those that have a wider one are held in that.
        self.foreign: dict[str, int] = {}

    def graph(self, proto: GraphProto, opsets: Mapping[str, int]) -> Graph:
        constants = {each.name: self._constant(each.name, each) for each in proto.initializer}
        constants |= {each.values.name: self._sparse(each) for each in proto.sparse_initializer}
        if not all(each.name for each in proto.output):
            raise bg.FormatError(f"an output of the graph {proto.name!r} has no name")
        inputs = [each.name for each in proto.input if each.name not in constants]
        return self._graph(inputs, [each.name for each in proto.output], constants, proto.node, opsets)

    def function(self, proto: FunctionProto, attributes: Iterable[AttributeProto], opsets: Mapping[str, int]) -> Graph:
        """The body of a function, for a call with the given attributes."""
        given = {each.name: each for each in (*proto.attribute_proto, *attributes)}
        nodes = [NodeProto.FromString(each.SerializeToString()) for each in proto.node]
        _bind_attributes(nodes, given)
        return self._graph(proto.input, proto.output, {}, nodes, {**opsets, **opsets_of(proto.opset_import)})

    def _graph(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: dict[str, OnnxValue],
        protos: Iterable[NodeProto],
        opsets: Mapping[str, int],
    ) -> Graph:
        if self._depth > limits.MAX_NESTING:
            raise bg.FormatError(f"its functions and subgraphs are nested more than {limits.MAX_NESTING} deep")
        self._depth += 1
        nodes = []
        for proto in protos:
            # Counted beforehand too, but a graph that is passed to a function multiplies only here.
            self._nodes += 1
            if self._nodes > limits.MAX_ITEMS:
                raise bg.FormatError(f"its functions come to more than the limit of {limits.MAX_ITEMS:,} nodes")
            if (_domain(proto.domain), proto.op_type) != ("", "Constant"):
                nodes.append(self._node(proto, opsets))
            elif len(proto.output) == len(proto.attribute) == 1 and proto.output[0] not in constants:
                constants[proto.output[0]] = self._literal(proto.output[0], proto.attribute[0])
            else:
                raise bg.FormatError(f"the Constant node for {list(proto.output)} needs one value and one new name")
        self._depth -= 1
        return with_counted_loops(Graph(list(inputs), list(outputs), constants, nodes))

    def _constant(self, name: str, proto: TensorProto) -> OnnxValue:
        if proto.data_type not in DTYPES:
            self.foreign[name] = proto.data_type
            if wider_dtype(proto.data_type) is None:
                return None
        return constant(self._tensors.dense(proto), copy=proto.data_location != TensorProto.EXTERNAL)

    def _sparse(self, proto: SparseTensorProto) -> OnnxValue:
        # Its zeros take no memory until they are copied.
        return constant(self._tensors.sparse(proto), copy=False)

    def _literal(self, name: str, attribute: AttributeProto) -> OnnxValue:
        if _CONSTANT_TYPES.get(attribute.name) != attribute.type or attribute.ref_attr_name:
            raise bg.FormatError(
                f"the Constant node for {name!r} has no value of the type that {attribute.name!r} says"
            )
        if attribute.name == "value":
            return self._constant(name, attribute.t)
        if attribute.name == "sparse_value":
            return self._sparse(attribute.sparse_tensor)
        if attribute.name in _LITERALS:
            return constant(np.array(helper.get_attribute_value(attribute), _LITERALS[attribute.name]))
        return self._constant(name, TensorProto(data_type=TensorProto.STRING))

    def _node(self, proto: NodeProto, opsets: Mapping[str, int]) -> Node:
        domain = _domain(proto.domain)
        node = Node(domain, proto.op_type, proto.name, opsets.get(domain, 0), list(proto.input), list(proto.output), {})
        node.widened = frozenset(name for name in node.inputs if name in self.foreign)
        key = domain, proto.op_type, proto.overload
        if key in self._functions:
            node.function = self.function(self._functions[key], proto.attribute, opsets)
            require_closed(node.function)
            return node
        node.attributes = {each.name: self._attribute(node, each, opsets) for each in proto.attribute}
        # These three always have a converter, and their bodies may hold weights.
        if node.op not in ("If", "Loop", "Scan"):
            node.proto = proto.SerializeToString()
        return node

    def _attribute(self, node: Node, proto: AttributeProto, opsets: Mapping[str, int]) -> Any:
        if proto.ref_attr_name:
            raise bg.FormatError(f"the attribute {proto.name!r} of the {node} refers to a function's, but is in none")
        match proto.type:
            case AttributeProto.GRAPH:
                return self.graph(proto.g, opsets)
            case AttributeProto.TENSOR:
                code = proto.t.data_type
                return self._tensors.dense(proto.t).copy() if code in DTYPES else type_name(code)
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [each.decode(errors="replace") for each in proto.strings]
            case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
                return helper.get_attribute_value(proto)
            case AttributeProto.UNDEFINED:
                raise bg.FormatError(f"the attribute {proto.name!r} of the {node} has no type")
        return None  # No converter reads the other kinds.


def require_closed(graph: Graph) -> None:
    for name, reader in graph.captured.items():
        raise bg.FormatError(f"the input {name!r} of {reader} is missing: no input, initialiser or node defines it")


def _bind_attributes(nodes: Iterable[NodeProto], given: Mapping[str, AttributeProto]) -> None:
    """Replaces, in place, each reference to an attribute of the function by its value. One with no value goes."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            if not attribute.ref_attr_name:
                pending.extend(attribute.g.node)
            elif attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                del node.attribute[position]
