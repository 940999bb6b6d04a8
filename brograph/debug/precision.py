"""Measures what `matmul_precision` and `quantize` cost a program in accuracy, and finds the products that lose most."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from brograph.compiler.options import THREADS
from brograph.debug.call import Call, call_of
from brograph.debug.wording import source_text, table_text
from brograph.ir import dtypes
from brograph.ir.bodies import bodies_of, mentioned, nested_nodes
from brograph.ir.graph import Graph
from brograph.ir.lengths import typically
from brograph.ir.node import Array, Node, Source, type_text
from brograph.ir.passes.fold import fixed_nodes
from brograph.ir.passes.patterns import find_patterns
from brograph.ir.primitives.leaves import input_
from brograph.programs.program import Program
from brograph.tensor import encoding

_PRODUCTS = ("matmul", "convolution", "transposed_convolution", "attention")
_LISTED = 10


@dataclass(frozen=True)
class Error:
    """`name` is that of an output, or the kind of a product."""

    name: str
    type: str
    source: Source | None
    # The Euclidean norm of the difference, over that of the exact result. None if they have different shapes, or are
    # not finite in the same places.
    relative: float | None


@dataclass(frozen=True)
class PrecisionReport:
    settings: dict[str, str]
    outputs: list[Error]
    # What each adds when its operands are exact, the largest first. A loop or a branch counts as one.
    products: list[Error]

    @property
    def agrees(self) -> bool:
        return all(each.relative is not None for each in self.outputs)

    def as_json(self) -> dict[str, Any]:
        return {"agrees": self.agrees, **asdict(self)}

    def __str__(self) -> str:
        def figure(error: Error) -> str:
            return "NOT COMPARABLE" if error.relative is None else f"{error.relative:.1e}"

        settings = " and ".join(f"{name}={value}" for name, value in self.settings.items())
        outputs = [(each.name, each.type, figure(each)) for each in self.outputs]
        products = [(figure(each), each.name, each.type, source_text(each.source)) for each in self.products[:_LISTED]]
        parts = [f"Against float32, with {settings}:", table_text(("Output", "Type", "Relative error"), outputs, 0)]
        if products:
            parts.append(f"Of {len(self.products)} products, these add the most:")
            parts.append(table_text(("Relative error", "Kind", "Type", "Source"), products, 0))
        return "\n\n".join(parts)


def compare_precision(
    program: Program, *inputs: Any, precision: str = "highest", quantize: str = ""
) -> PrecisionReport:
    """`program` still has its weights as floats. Its states stay as they are."""
    call = call_of(program, inputs)
    exact = replace(call.graph, precision="highest", quantize="")
    approximate = replace(exact, precision=precision, quantize=quantize)
    wanted, got = _run(exact, call), _run(approximate, call)
    outputs = [
        Error(str(spec.name), type_text(a.shape, a.dtype), None, _relative(b, a))
        for spec, a, b in zip(program.outputs, wanted, got, strict=False)
    ]
    products = _product_errors(approximate, call)
    products.sort(key=lambda each: -math.inf if each.relative is None else -each.relative)
    settings = {"matmul_precision": precision != "highest" and precision, "quantize": quantize}
    return PrecisionReport({name: value for name, value in settings.items() if value}, outputs, products)


def _product_errors(graph: Graph, call: Call) -> list[Error]:
    """In one run, each product's readers are given its exact values in the place of what it has computed."""
    with typically(graph.typical):
        graph = replace(find_patterns(graph), updates={})
    fixed = fixed_nodes(graph)
    products = [node for node in graph.nodes if node not in fixed and _is_product(node)]
    if not products:
        return []
    exact = _run(replace(graph, outputs=tuple(products), precision="highest", quantize=""), call)
    # A length that is found during the run might come out otherwise this time.
    given = {
        node: value for node, value in zip(products, exact, strict=True) if mentioned(node.shape) <= {*call.symbols}
    }
    stand_ins = {node: input_(name=f"exact{n}", shape=node.shape, dtype=node.dtype) for n, node in enumerate(given)}
    computed: dict[Node, Node] = {}

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        computed[node] = node.with_operands(tuple([new[each] for each in node.operands]))
        return stand_ins.get(node, computed[node])

    forced = replace(graph, outputs=tuple(products)).rebuilt(rule)
    forced = replace(forced, inputs=(*graph.inputs, *stand_ins.values()), outputs=tuple(computed[n] for n in products))
    return [
        Error(
            node.operands[0].name if node.name == "result" else node.name,
            type_text(a.shape, a.dtype),
            node.source,
            _relative(b, a),
        )
        for node, a, b in zip(products, exact, _run(forced, call, *given.values()), strict=True)
    ]


def _is_product(node: Node) -> bool:
    if node.name == "result" and node.dtype in dtypes.FLOATS:
        return any(each.name in _PRODUCTS for body in bodies_of(node.operands[0]) for each in nested_nodes(body.graph))
    return node.name in _PRODUCTS


def _run(graph: Graph, call: Call, *further: Array) -> list[Array]:
    bound = encoding.build(graph, call.weights, specialise=True).bind(call.symbols)
    return bound.run([*call.arrays(), *further], THREADS.get())


def _relative(got: Array, exact: Array) -> float | None:
    wide = np.complex128 if exact.dtype.kind == "c" else np.float64
    got, exact = got.astype(wide), exact.astype(wide)
    is_finite = np.isfinite(exact)
    if got.shape != exact.shape or (np.isfinite(got) != is_finite).any():
        return None
    difference, size = np.linalg.norm(got[is_finite] - exact[is_finite]), np.linalg.norm(exact[is_finite])
    return float(difference / size) if size else float(difference > 0)
