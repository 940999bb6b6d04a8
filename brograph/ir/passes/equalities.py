"""Gives a symbolic length the value that the graph's requirements leave it: a number, or another input's length."""

from dataclasses import replace

from brograph.ir import build, lengths
from brograph.ir.bodies import substituted, with_inputs
from brograph.ir.graph import Graph
from brograph.ir.lengths import Length
from brograph.ir.node import Node
from brograph.ir.requirements import Requirement, collecting


def use_equalities(graph: Graph) -> Graph:
    """The inputs and the outputs keep their types, through reshapes."""
    given = {name for node in graph.inputs for length in node.shape for name in lengths.symbols_of(length)}
    values: dict[str, Length] = {}
    added: list[Requirement] = []
    required = {each[:2]: each for each in graph.requirements}
    for small, large, message in required.values():
        if (large, small) in required and (solved := _solved(lengths.substitute(large - small, values), given)):
            name, value = solved
            values = {other: lengths.substitute(each, {name: value}) for other, each in values.items()} | {name: value}
            # The equation may also have held because a batch was empty.
            pair = lengths.symbol(name), value
            added += [Requirement(a, b, message) for a, b in (pair, pair[::-1]) if (a, b) not in required]
    if not values:
        return graph
    with collecting():
        operands = [build.reshape(node, substituted(node.shape, values)) for node in graph.inputs]
        copy = with_inputs(replace(graph, requirements=()), operands, values)
        outputs = tuple(build.reshape(new, old.shape) for new, old in zip(copy.outputs, graph.outputs, strict=True))
    graph = replace(graph, outputs=outputs, kept=copy.kept, requirements=(*graph.requirements, *added))
    return graph.rewritten(_without_restating)


def _solved(zero: Length, given: set[str]) -> tuple[str, Length] | None:
    """A symbol and its value, if `zero` is some lengths times `a * symbol - b`, or is `symbol - other`."""
    terms = sorted(lengths.terms_of(zero).items(), key=lambda item: len(item[0]))
    if len(terms) != 2 or not lengths.symbols_of(zero) <= given:
        return None
    (common, constant), (term, factor) = terms
    unknown = lengths.divide_exactly(lengths.polynomial({term: 1}), lengths.polynomial({common: 1}))
    if unknown is not None and constant % factor == 0 and constant // factor <= 0:
        value: Length = -constant // factor
    elif len(term) == len(common) == 1 and constant == -factor and common[0].kind == "symbol":
        unknown, value = lengths.of_atom(term[0]), lengths.of_atom(common[0])
    else:
        return None
    atom = lengths.as_atom(unknown)
    return (atom.name, value) if atom is not None and atom.kind == "symbol" and atom not in common else None


def _without_restating(node: Node) -> Node:
    """Drops the views that only gave a length another form, which would hide attention from its pattern."""
    if node.name in ("slice", "stretch") and node.shape == node.operands[0].shape:
        is_whole = node.name == "stretch" or node.attributes[:2] == ((0,) * node.ndim, (1,) * node.ndim)
        return node.operands[0] if is_whole else node
    return node
