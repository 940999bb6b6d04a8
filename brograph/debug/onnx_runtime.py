"""Compares an ONNX model's program with ONNX Runtime, and finds the first node that the two compute differently.

Both sides run each node as a model of its own, on the values that ONNX Runtime has for its inputs. So an error neither
builds up nor spreads to the next node, and a value is held only until its last reader.
"""

import graphlib
import os
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from brograph.compiler.options import options
from brograph.debug.check import OutputCheck, outputs_json, outputs_text
from brograph.debug.reference import distance, has_nan, largest_difference
from brograph.ir import dtypes
from brograph.ir.node import Array, type_text
from brograph.onnx.model import load
from brograph.programs.program import Program
from brograph.system.errors import printable
from brograph.tensor import trees

# A node stands for results that NumPy cannot hold, such as sequences and 4-bit codes. It runs with each of its readers.
_Value: TypeAlias = Array | onnx.TensorProto | onnx.SparseTensorProto | onnx.NodeProto

_RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")
_FATAL_ONLY = 4


class OnnxRuntimeError(ValueError):
    """ONNX Runtime refuses a model or its inputs."""


@dataclass(frozen=True)
class NodeFinding:
    op: str
    name: str
    detail: str

    def __str__(self) -> str:
        return printable(f"{self.op} node {self.name!r}: {self.detail}.")


@dataclass(frozen=True)
class Comparison:
    outputs: list[OutputCheck]
    # The rest is looked for only if an output differs.
    first_difference: NodeFinding | None = None
    nodes: int = 0
    is_random: bool = False

    @property
    def agrees(self) -> bool:
        return all(each.agrees for each in self.outputs)

    def as_json(self) -> dict[str, Any]:
        return {"agrees": self.agrees, **asdict(self), "outputs": outputs_json(self.outputs)}

    def __str__(self) -> str:
        if self.agrees:
            verdict = "Compiled agrees with ONNX Runtime."
        elif self.first_difference:
            verdict = f"The first difference is in {self.first_difference}"
        else:
            cause = "The model draws random numbers" if self.is_random else "Rounding may have built up"
            verdict = (
                f"No node differs when both are given the same values. Nodes checked: {self.nodes}.\n"
                f"{cause}. To rule out the passes and kernels, check against eager."
            )
        return f"{outputs_text(self.outputs)}\n\n{verdict}"


def compare(file: str, program: Program, feed: Mapping[str, Array], tolerance: float) -> Comparison:
    """`program` is that of `file`. An element may be off by `tolerance` times the largest of its tensor."""
    names = [str(spec.name) for spec in program.outputs]
    theirs = dict(zip(names, map(_without_labels, _run(file, feed, names)), strict=True))
    outputs = []
    for name, tensor in zip(names, trees.leaves(program(**feed)), strict=True):
        got, expected = tensor.numpy(), theirs[name]
        agrees = not _mismatch(got, expected, tolerance)
        shown = type_text(got.shape, got.dtype)
        outputs.append(OutputCheck(name, shown, largest_difference(got, expected), agrees, has_nan(got)))
    if all(each.agrees for each in outputs):
        return Comparison(outputs)
    model = onnx.load(file)
    search = _Search(model, tolerance)
    finding = search.first_difference(model.graph, ChainMap(), feed)
    return Comparison(outputs, finding, search.checked, search.is_random)


class _Search:
    def __init__(self, model: onnx.ModelProto, tolerance: float) -> None:
        self._model, self._tolerance = model, tolerance
        self.checked, self.is_random = 0, False

    def first_difference(
        self, graph: onnx.GraphProto, outer: ChainMap[str, _Value], feed: Mapping[str, Array]
    ) -> NodeFinding | None:
        own: dict[str, _Value] = {each.name: each for each in graph.initializer}
        own |= {each.values.name: each for each in graph.sparse_initializer} | dict(feed)
        values, nodes = outer.new_child(own), _needed_nodes(graph)
        last_readers = {name: node for node in nodes for name in _reads(node)}
        kept: set[str] = set()
        for node in nodes:
            piece, inputs = self._piece(node, values)
            names = list(filter(None, node.output))
            try:
                results = _run(piece.SerializeToString(), inputs, names)
            except OnnxRuntimeError:
                results = [None]
            if not all(isinstance(each, np.ndarray) and each.dtype in dtypes.NAME for each in results):
                own.update(dict.fromkeys(names, node))
                kept.update(_reads(node))
                continue
            is_random = any(each.op_type.startswith(_RANDOM_OPS) for each in _with_inner(piece.graph.node))
            self.is_random |= is_random
            self.checked += not is_random
            if detail := self._difference(node, piece, inputs, results):
                if node.op_type == "If" and (finding := self._in_branch(node, values)):
                    return finding
                if not is_random:
                    op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
                    return NodeFinding(op, node.name or names[0], detail)
            # What follows from weights and shapes is a constant to the importer, as it is in the whole model.
            is_constant = not inputs or node.op_type in ("Shape", "Size")
            for name, result in zip(names, results, strict=True):
                own[name] = numpy_helper.from_array(result, name) if is_constant else result
            for name in _reads(node):
                if last_readers[name] is node and name not in kept:
                    own.pop(name, None)
        return None

    def _in_branch(self, node: onnx.NodeProto, values: ChainMap[str, _Value]) -> NodeFinding | None:
        flag = values[node.input[0]]
        flag = numpy_helper.to_array(flag) if isinstance(flag, onnx.TensorProto) else flag
        taken = "then_branch" if flag else "else_branch"
        return self.first_difference(helper.get_node_attr_value(node, taken), values, {})

    def _piece(self, node: onnx.NodeProto, values: Mapping[str, _Value]) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """A model that gives the node's results, and its inputs."""
        # Before version 4 an initialiser had to be an input too.
        piece = onnx.ModelProto(ir_version=max(self._model.ir_version, 4), opset_import=self._model.opset_import)
        piece.functions.extend(self._model.functions)
        graph, inputs = piece.graph, {}
        graph.name = "piece"
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        nodes, seen = [node], set()
        for each in nodes:
            for name in _reads(each):
                if name in seen or (value := values.get(name)) is None:
                    continue
                seen.add(name)
                if isinstance(value, onnx.NodeProto):
                    seen.update(value.output)
                    nodes.append(value)
                elif isinstance(value, onnx.TensorProto):
                    graph.initializer.append(value)
                elif isinstance(value, onnx.SparseTensorProto):
                    graph.sparse_initializer.append(value)
                else:
                    inputs[name], kind = value, helper.np_dtype_to_tensor_dtype(value.dtype)
                    graph.input.append(helper.make_tensor_value_info(name, kind, value.shape))
        graph.node.extend(_in_order(nodes))
        return piece, inputs

    def _difference(
        self, node: onnx.NodeProto, piece: onnx.ModelProto, inputs: Mapping[str, Array], results: Sequence[Array]
    ) -> str | None:
        try:
            with options(eager=True), warnings.catch_warnings(action="ignore"):
                ours = [each.numpy() for each in load(piece)(**inputs)]
        except (ValueError, TypeError, IndexError) as error:
            return f"it refuses what ONNX Runtime accepts: {error}"
        # A value that lies half way between two codes may get either.
        levels = int(node.op_type.startswith("Q") or "Quantize" in node.op_type)
        for name, got, expected in zip(filter(None, node.output), ours, results, strict=True):
            if mismatch := _mismatch(got, expected, self._tolerance, levels):
                return f"in {name!r}, {mismatch}"
        return None


def _mismatch(got: Array, expected: Array, tolerance: float, levels: int = 0) -> str | None:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        ours, theirs = (type_text(each.shape, each.dtype) for each in (got, expected))
        return f"the type is {ours} where ONNX Runtime gives {theirs}"
    allowed: float = levels
    if expected.dtype in dtypes.FLOATS:
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        allowed = largest * max(tolerance, 2 * float(np.finfo(expected.dtype).eps))
    distances = distance(got, expected)
    if not (count := np.count_nonzero(distances > allowed)):
        return None
    worst = tuple(map(int, np.unravel_index(np.argmax(distances), got.shape)))
    return (
        f"{count} of {got.size} elements differ. "
        f"The worst, at {list(worst)}, is {got[worst]!s} where ONNX Runtime gives {expected[worst]!s}"
    )


def _run(model: str | bytes, feed: Mapping[str, Array], names: Sequence[str]) -> list[Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    # Without VNNI its 8-bit sums saturate, unless it makes the weights unsigned. But no kernel of its takes those with
    # signed activations.
    for exact_sums in "10":
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, _FATAL_ONLY
        settings.add_session_config_entry("session.x64quantprecision", exact_sums)
        try:
            session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
            return session.run(names, dict(feed))
        except Exception as error:  # Its errors have no base class of their own.
            cause = str(error).strip()
    raise OnnxRuntimeError(f"ONNX Runtime cannot run it: {cause}")


def _without_labels(result: Any) -> Array:
    """A `ZipMap`'s dicts as a program gives them."""
    return np.array([list(row.values()) for row in result], np.float32) if isinstance(result, list) else result


def _with_inner(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_inner(attribute.g.node)


def _reads(node: onnx.NodeProto) -> list[str]:
    """With the names that its subgraphs read or return, whether those are their own or not."""
    inner = list(_with_inner([node]))
    returned = [output.name for each in inner for attribute in each.attribute for output in attribute.g.output]
    return [name for each in inner for name in each.input if name] + returned


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """As they are given, unless one comes before another that it reads."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    sources = {n: {makers[name] for name in _reads(node) if name in makers} - {n} for n, node in enumerate(nodes)}
    if all(max(numbers, default=-1) < number for number, numbers in sources.items()):
        return list(nodes)
    return [nodes[number] for number in graphlib.TopologicalSorter(sources).static_order()]


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    needed, nodes = {each.name for each in graph.output}, []
    for node in reversed(_in_order(graph.node)):
        if not needed.isdisjoint(node.output):
            needed.update(_reads(node))
            nodes.append(node)
    return nodes[::-1]
