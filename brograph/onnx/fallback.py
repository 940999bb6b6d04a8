"""Runs a node through ONNX's reference evaluator, as an eager op between compiled kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper

import brograph as bg
from brograph.onnx.definitions import output_specs, standalone_proto
from brograph.onnx.graph import Node
from brograph.onnx.registry import Call
from brograph.onnx.values import Array, OnnxValue, as_tensor
from brograph.system.interrupts import uninterrupted


def reference_function(node: Node) -> Callable[..., list[Array]]:
    """The node as a function of the inputs that it names. Raises `NotImplementedError` if ONNX has none."""
    with uninterrupted():
        from onnx.reference import ReferenceEvaluator  # It is slow to import, and most models do without it.

    proto = standalone_proto(node)
    inputs, outputs = ([ValueInfoProto(name=name) for name in names if name] for names in (proto.input, proto.output))
    try:
        # Given a bare node, the evaluator would ignore the opset.
        graph = helper.make_graph([proto], node.op_type, inputs, outputs)
        evaluator = ReferenceEvaluator(graph, opsets={node.domain: node.opset})
    except (RuntimeError, ValueError, TypeError, ImportError) as error:
        raise NotImplementedError(str(error)) from None
    names = [each.name for each in inputs]
    return lambda *arrays: [np.asarray(each) for each in evaluator.run(None, dict(zip(names, arrays, strict=True)))]


def eager_op(node: Node, function: Callable[..., Any], specs: Sequence[bg.Spec]) -> Callable[..., Any]:
    """A NumPy function as an op that bears the node's name in dumps."""

    def run(*arrays: Array) -> list[Array]:
        return [np.asarray(each, spec.dtype) for each, spec in zip(function(*arrays), specs, strict=True)]

    run.__name__ = str(node)
    return bg.custom_op(run, lambda *_: tuple(specs))


def run_now(call: Call, function: Callable[..., Any], inputs: Sequence[OnnxValue]) -> tuple[bg.Tensor, ...]:
    """Runs a NumPy function whose results' shapes depend on data. It still shows, and counts, as an eager op."""
    tensors = [as_tensor(each) for each in inputs]
    results = function(*map(call.read, tensors))
    return eager_op(call.node, lambda *_: results, [bg.Spec(each.shape, each.dtype) for each in results])(*tensors)


def evaluate(call: Call, inputs: Sequence[OnnxValue]) -> tuple[OnnxValue, ...]:
    node = call.node
    function, specs = reference_function(node), output_specs(node, inputs)
    given = [each for each in inputs if each is not None]
    results = iter(
        run_now(call, function, given) if specs is None else eager_op(node, function, specs)(*as_tensor(given))
    )
    return tuple(next(results) if name else None for name in standalone_proto(node).output)
