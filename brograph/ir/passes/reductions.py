"""Reshapes the reductions that one plain loop would serve badly.

A long one with few results is cut into chunks, so that threads can share it. A short one whose many results are only
reduced further, as squared distances between points are, is written out, so that those results need not be stored.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from brograph.ir import build
from brograph.ir.graph import Graph
from brograph.ir.indexing import pattern_of, without_reshapes
from brograph.ir.lengths import Sym, at_most, estimate, product
from brograph.ir.node import Kind, Node, elementwise

# The cut depends on shapes alone, so that the bits do not depend on the number of threads.
LONG = 2**18
_FEW_RESULTS = 16
_CHUNK = 2**14
# With this many lines that are each longer than a chunk, threads can share the lines as they are.
_MANY_LINES = 256
# Beyond the caches, a value of so many elements is not worth storing to save any work.
HUGE = 2**22
_MOST_TERMS = 4
_MOST_WRITTEN_OUT = 32


def split_reductions(graph: Graph) -> Graph:
    if short := _short_and_reduced_further(graph):

        def rule(node: Node, new: Mapping[Node, Node]) -> Node:
            rewritten = node.with_operands(tuple([new[operand] for operand in node.operands]))
            return _written_out(rewritten) if node in short else rewritten

        graph = graph.rebuilt(rule)
    return _with_checks_apart(graph.rewritten(_split)) if any(map(_is_long, graph.nodes)) else graph


def _with_checks_apart(graph: Graph) -> Graph:
    """A check that reductions read only through slices would be stored, so that it runs in full. This runs it apart."""
    reduced: set[Node] = set()
    sliced: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.name == "reduce":
            reduced.update(node.operands)
        elif node in reduced and node.kind in (Kind.ELEMENTWISE, Kind.VIEW):
            reduced.update(node.operands)
            if node.name == "slice" or node in sliced:
                sliced.update(node.operands)
    checks = []

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        rewritten = node.with_operands(tuple([new[operand] for operand in node.operands]))
        if node.name != "check" or node not in sliced or node in graph.kept or not at_most(LONG, node.size):
            return rewritten
        checks.append(rewritten)
        return rewritten.operands[0]

    rebuilt = graph.rebuilt(rule)
    return replace(rebuilt, kept=(*rebuilt.kept, *checks))


def _is_short(node: Node) -> bool:
    if node.name != "reduce" or len(node.attributes.axes) != 1:
        return False
    terms = node.operands[0].shape[node.attributes.axes[0]]
    is_large = node.size >= HUGE if isinstance(node.size, int) else sum(isinstance(n, Sym) for n in node.shape) > 1
    return isinstance(terms, int) and terms <= _MOST_TERMS and is_large


def _short_and_reduced_further(graph: Graph) -> set[Node]:
    short = set(filter(_is_short, graph.nodes))
    if not short:
        return short
    needed_whole = set(graph.results)
    for node in reversed(graph.nodes):
        passes_on = node.kind is Kind.ELEMENTWISE or node.name == "reshape"
        if node in needed_whole if passes_on else node.name != "reduce":
            needed_whole.update(node.operands)
    return short - needed_whole


def _written_out(node: Node) -> Node:
    """Each term has its own copy of the elementwise work, which leaves nothing of the operand's size to store."""
    (x,), (combine, (axis,)) = node.operands, node.attributes
    work: list[Node] = []

    @functools.cache
    def term(source: Node, position: int) -> Node:
        if source.kind is not Kind.ELEMENTWISE or source.name in ("check", "copy") or len(work) > _MOST_WRITTEN_OUT:
            return build.narrow(source, axis, position, 1)
        work.append(source)
        return source.primitive.make(tuple(term(each, position) for each in source.operands), source.attributes)

    terms = [term(x, position) for position in range(estimate(x.shape[axis]))]
    return node if len(work) > _MOST_WRITTEN_OUT else functools.reduce(functools.partial(elementwise, combine), terms)


def _is_long(node: Node) -> bool:
    if node.name != "reduce":
        return False
    pattern = pattern_of(node.operands[0].shape, node.attributes.axes)
    lengths = [length for length, reduced in pattern if reduced]
    return (
        len(lengths) == 1
        and isinstance(lengths[0], int)
        and lengths[0] >= LONG
        and isinstance(node.size, int)
        and node.size <= _FEW_RESULTS
    )


def _split(node: Node) -> Node:
    """Chunks are whole steps of one axis, so that a broadcast in the operand needs no division in each lane."""
    if not _is_long(node):
        return node
    (x,), (combine, axes) = node.operands, node.attributes
    if node.size == 1:
        x = without_reshapes(x)
        axes = tuple(range(x.ndim))

    def elements(some: Sequence[int]) -> int:
        return estimate(product(x.shape[axis] for axis in some))

    cut = next(number for number in range(len(axes)) if elements(axes[number + 1 :]) <= _CHUNK)
    outer, axis, inner = axes[:cut], axes[cut], axes[cut + 1 :]
    steps = _CHUNK >> (elements(inner) - 1).bit_length()
    # Somewhat shorter chunks cost less than a kernel for the rest.
    even = math.gcd(steps, elements([axis]))
    steps = even if 4 * even >= steps else steps
    chunks, left = divmod(elements([axis]), steps)
    if elements(outer) >= _MANY_LINES:
        lines = build.reduce(x, combine, axes[cut:])
        return build.reshape(build.reduce(lines, combine, outer), node.shape)
    whole = build.narrow(x, axis, 0, chunks * steps)
    whole = build.reshape(whole, (*x.shape[:axis], chunks, steps, *x.shape[axis + 1 :]))
    each = build.reduce(whole, combine, [later + 1 for later in axes[cut:]])
    result = build.reshape(build.reduce(each, combine, [*outer, axis]), node.shape)
    if left == 0:
        return result
    rest = build.reduce(build.narrow(x, axis, chunks * steps, left), combine, axes[cut:])
    if elements(outer) > 1:
        rest = build.reduce(rest, combine, outer)
    return elementwise(combine, result, build.reshape(rest, node.shape))
