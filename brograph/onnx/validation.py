"""Refuses a model whose messages are ill-formed or past the limits, before anything is made from them."""

import graphlib
from collections.abc import Iterator
from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, TensorShapeProto

from brograph import limits

# Nothing reads these.
_IGNORED = {"doc_string", "metadata_props", "producer_name", "producer_version", "value_info", "training_info"}


def validate(model: ModelProto) -> None:
    """Raises `ValueError` with the cause."""
    for message in messages(model):
        if isinstance(message, TensorShapeProto):
            limits.require_shape([max(dim.dim_value, 0) for dim in message.dim], "an input or output")
        elif isinstance(message, TensorProto):
            limits.require_shape(message.dims, f"the tensor {message.name!r}")
        elif isinstance(message, SparseTensorProto):
            limits.require_shape(message.dims, f"the sparse tensor {message.values.name!r}")
    limits.require_count(_nodes_written_out(model), limits.MAX_ITEMS, "nodes")


def messages(model: ModelProto) -> Iterator[Any]:
    """Every message that is read, at any depth."""
    pending: list[Any] = [model]
    while pending:
        yield (message := pending.pop())
        if isinstance(message, TensorProto):
            # Listing its fields would copy its data.
            _require_text("name", [message.name])
            pending += message.external_data
            continue
        for field, value in message.ListFields():
            if field.name in _IGNORED:
                continue
            if field.type == field.TYPE_MESSAGE:
                pending += [value] if hasattr(value, "ListFields") else value
            elif field.type == field.TYPE_STRING:
                _require_text(field.name, [value] if isinstance(value, str | bytes) else value)


def _require_text(field: str, values: Any) -> None:
    # Protobuf hands out a string that it cannot decode as bytes.
    for value in values:
        if isinstance(value, bytes):
            raise ValueError(f"is damaged: the {field} {value!r:.60} is not UTF-8")


def _nodes_written_out(model: ModelProto) -> int:
    """A few functions that each call the next twice stand for more nodes than could ever be read."""
    bodies: dict[Any, list[Any]] = {
        (each.domain, each.name, each.overload): list(_ops(each.node)) for each in model.functions
    }
    bodies[None] = list(_ops(model.graph.node))
    calls = {key: [op for op in ops if op in bodies] for key, ops in bodies.items()}
    counts: dict[Any, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            counts[key] = min(len(bodies[key]) + sum(counts[op] for op in calls[key]), 2**63)
    except graphlib.CycleError as error:
        domain, name, _ = error.args[1][0]
        raise ValueError(f"the function {domain}.{name} calls itself") from None
    return counts[None]


def _ops(nodes: Any) -> Iterator[tuple[str, str, str]]:
    pending: list[NodeProto] = list(nodes)
    while pending:
        node = pending.pop()
        yield node.domain, node.op_type, node.overload
        pending += [inner for each in node.attribute if each.type == AttributeProto.GRAPH for inner in each.g.node]
