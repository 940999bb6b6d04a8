"""Decides, when a model is loaded, whether each of its nodes can run."""

import types
import typing
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import defs

import brograph as bg
from brograph.onnx import converters  # noqa: F401 (fills the tables)
from brograph.onnx.definitions import is_function, is_outdated, schema_of
from brograph.onnx.fallback import reference_function
from brograph.onnx.graph import Graph, Node
from brograph.onnx.registry import CONVERTERS, Converter
from brograph.onnx.tensors import DTYPES, type_name, wider_dtype

OLDEST_OPSET = 7
# The newest that the converters were written for. An op that has changed since is left to ONNX's own definition.
NEWEST_OPSET = 29

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_NODES_NAMED = 3
_OPTIONS = defs.OpSchema.FormalParameterOption
# A tensor of a type that has no dtype is read as the type's name.
_ATTRIBUTE_TYPES: dict[str, Any] = {
    "INT": int,
    "FLOAT": float,
    "STRING": str,
    "GRAPH": Graph,
    "TENSOR": np.ndarray | str,
}
_ATTRIBUTE_TYPES |= {"INTS": list[int], "FLOATS": list[float], "STRINGS": list[str]}


def converter_for(node: Node) -> Converter | None:
    converter, schema = CONVERTERS.get(node.op), schema_of(node)
    if converter is None or (schema is not None and schema.since_version > NEWEST_OPSET):
        return None
    return None if converter.mismatch(node) else converter


def unsupported_ops(graph: Graph, foreign: Mapping[str, int]) -> list[str]:
    """A line for each op that cannot run. `foreign` has the type of each constant for which there is no dtype."""
    nodes: dict[str, list[str]] = defaultdict(list)
    for node in (node for each in all_graphs(graph) for node in each.nodes):
        if node.function is None and (problem := _type_problem(node, foreign) or _op_problem(node)):
            nodes[problem].append(repr(node.name or next(filter(None, node.outputs))))
    return [
        f"{problem}, at {', '.join(names[:_NODES_NAMED])}"
        + (f" and {len(names) - _NODES_NAMED} more" if len(names) > _NODES_NAMED else "")
        for problem, names in nodes.items()
    ]


def all_graphs(graph: Graph) -> Iterator[Graph]:
    """`graph`, its subgraphs and the bodies of the functions that it calls, at any depth."""
    pending = [graph]
    while pending:
        yield (graph := pending.pop())
        for node in graph.nodes:
            pending.extend(node.subgraphs if node.function is None else [node.function])


def _type_problem(node: Node, foreign: Mapping[str, int]) -> str | None:
    codes = [foreign[name] for name in node.inputs if name in foreign]
    if node.op_type in ("DequantizeLinear", "GatherBlockQuantized"):
        codes = [code for code in codes if wider_dtype(code) is None]
    if not node.domain:
        codes += [code for name in _TYPE_ATTRIBUTES if isinstance(code := node.attributes.get(name), int) and code]
    if "classlabels_strings" in node.attributes:
        return f"{node.op} with labels of type STRING"
    names = [type_name(code) for code in codes if code not in DTYPES]
    if node.op == "ConstantOfShape" and not isinstance(node.attributes.get("value", np.empty(0)), np.ndarray):
        names.append(node.attributes["value"])
    return f"{node.op} of type {names[0]}" if names else None


def _op_problem(node: Node) -> str | None:
    if is_outdated(node, OLDEST_OPSET):
        return f"{node.op} of opset {node.opset} (onnx.version_converter can bring it to opset {OLDEST_OPSET})"
    if not node.opset:
        return f"{node.op} (the model imports no opset for its domain)"
    schema = schema_of(node)
    if schema is not None:
        _require_complete(node, schema)
    _require_attribute_types(node, schema)
    if converter_for(node) is not None:
        return None
    # ONNX's definitions and its evaluator would pass over these.
    if schema is not None and (unknown := node.attributes.keys() - schema.attributes.keys()):
        return f"{node.op} with the attribute {min(unknown)!r}"
    if is_function(schema):
        return None
    if node.proto and schema is not None and not node.subgraphs:
        try:
            reference_function(node)
        except NotImplementedError:
            return node.op
        return None
    return f"{node.op} ({CONVERTERS[node.op].mismatch(node)})" if node.op in CONVERTERS else node.op


def _require_complete(node: Node, schema: defs.OpSchema) -> None:
    for position, formal in enumerate(schema.inputs):
        is_given = position < len(node.inputs) and node.inputs[position]
        has_gap = formal.option == _OPTIONS.Variadic and "" in node.inputs[position:]
        if has_gap or (not is_given and formal.option == _OPTIONS.Single):
            raise bg.FormatError(f"the input {formal.name!r} of the {node} is missing")
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        raise bg.FormatError(f"the {node} cannot take {len(node.inputs)} inputs")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in node.attributes:
            raise bg.FormatError(f"the attribute {name!r} of the {node} is missing")


def _require_attribute_types(node: Node, schema: defs.OpSchema | None) -> None:
    """Those in ONNX's schema or, where that has none, those that the converter's parameters are annotated with."""
    wanted = dict(CONVERTERS[node.op].attribute_types) if node.op in CONVERTERS else {}
    if schema is not None and node.attributes:
        declared: Mapping[str, Any] = schema.attributes
        wanted |= {name: _ATTRIBUTE_TYPES.get(each.type.name, Any) for name, each in declared.items()}
    for name, value in node.attributes.items():
        if not _is_of_type(value, wanted.get(name, Any)):
            raise bg.FormatError(f"the attribute {name!r} of the {node} cannot be {value!r:.60}")


def _is_of_type(value: Any, kind: Any) -> bool:
    if isinstance(kind, types.UnionType):
        return value is not None and any(_is_of_type(value, each) for each in typing.get_args(kind))
    if typing.get_origin(kind) is list:
        # A list of a file's holds one type, and may be as long as a forest has nodes.
        return isinstance(value, list) and all(_is_of_type(each, *typing.get_args(kind)) for each in value[:1])
    return kind is Any or isinstance(value, int | float if kind is float else typing.get_origin(kind) or kind)
