"""What the `onnx` package knows of a node: its schema, its definition as a function, and the types of its outputs."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper, numpy_helper

import brograph as bg
from brograph.onnx.graph import Graph, Node
from brograph.onnx.reader import Reader
from brograph.onnx.tensors import TensorReader, dtype_of
from brograph.onnx.values import Known, OnnxValue, Packed, named_lengths


@functools.cache
def _schema(op_type: str, opset: int, domain: str) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except defs.SchemaError:
        return None


def schema_of(node: Node) -> defs.OpSchema | None:
    return _schema(node.op_type, node.opset, node.domain)


def is_outdated(node: Node, oldest: int) -> bool:
    """Whether the node's op changed between the node's opset and `oldest`."""
    if node.domain or not 0 < node.opset < oldest:
        return False
    schema = _schema(node.op_type, oldest, node.domain)
    return schema is not None and schema.since_version > node.opset


def is_function(schema: Any) -> bool:
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def may_take(node: Node, position: int, value: OnnxValue) -> bool:
    """Whether that input may be a sequence, or may be absent."""
    schema = schema_of(node)
    if schema is None:
        return value is None
    formal = schema.inputs[min(position, len(schema.inputs) - 1)]
    if value is None and formal.option == defs.OpSchema.FormalParameterOption.Optional:
        return True
    return not all(each.startswith("tensor") for each in formal.types)


def standalone_proto(node: Node) -> NodeProto:
    """The node, with a name of its own for each input and output, which is how ONNX's tools tell them apart."""
    proto = NodeProto.FromString(node.proto)
    proto.domain = node.domain
    proto.input[:] = [name and f"input{position}" for position, name in enumerate(proto.input)]
    proto.output[:] = [name and f"output{position}" for position, name in enumerate(proto.output)]
    return proto


def _type_of(value: OnnxValue) -> TypeProto:
    if value is None:
        return TypeProto()
    if isinstance(value, Packed):
        dtype = helper.np_dtype_to_tensor_dtype(value.rows.dtype)
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(dtype, None))
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0]) if value else TypeProto())
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), named_lengths(value.shape))


def function_body(node: Node, inputs: Sequence[OnnxValue]) -> Graph | None:
    """The op's definition in terms of other ops, for these inputs, if it has one."""
    schema: Any = schema_of(node)
    if not is_function(schema):
        return None
    proto = standalone_proto(node)
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    version = max((each for each in versions if each <= node.opset), default=min(versions))
    if version in schema.function_opset_versions:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(each).SerializeToString() for each in inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
    function = FunctionProto.FromString(text)
    if not function.node:
        return None
    # A body need not define the outputs that are left out.
    function.output[:] = [name if wanted else "" for name, wanted in zip(function.output, node.outputs, strict=False)]
    defaults = [each.default_value for each in schema.attributes.values()]
    attributes = [*(each for each in defaults if each.type != AttributeProto.UNDEFINED), *proto.attribute]
    for inner in function.node:
        inner.name = node.name or next(filter(None, node.outputs), "")
    return Reader(TensorReader(None)).function(function, attributes, {node.domain: node.opset})


def output_specs(node: Node, inputs: Sequence[OnnxValue]) -> list[bg.Spec] | None:
    """The types of the outputs that the node names, or None if ONNX cannot tell them without the inputs' values."""
    schema, proto = schema_of(node), standalone_proto(node)
    if schema is None:
        return None
    given = {name: value for name, value in zip(proto.input, inputs, strict=True) if name}
    known = {name: each for name, each in given.items() if isinstance(each, Known) and not each.is_symbolic}
    try:
        types = onnx.shape_inference.infer_node_outputs(
            schema,
            proto,
            {name: _type_of(value) for name, value in given.items()},
            {name: numpy_helper.from_array(value.array) for name, value in known.items()},
            opset_imports=[helper.make_opsetid(node.domain, node.opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(str(error)) from None
    symbols = {str(length): length for value in given.values() for length in value.shape if isinstance(length, bg.Dim)}
    specs = []
    for name in filter(None, proto.output):
        tensor = types.get(name, TypeProto()).tensor_type
        shape: list[Any] = [
            each.dim_value if each.HasField("dim_value") else symbols.get(each.dim_param) for each in tensor.shape.dim
        ]
        if not tensor.HasField("shape") or any(length is None for length in shape):
            return None
        specs.append(bg.Spec(shape, dtype_of(tensor.elem_type)))
    return specs
