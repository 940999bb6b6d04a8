"""Reshapes the reductions that one plain loop would serve badly.

A long one with few results is cut into chunks, so that threads can share it. A short one whose many results are only
reduced further, as squared distances between points are, is written out, so that those results need not be stored.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from brograph.ir import build
from brograph.ir.graph import Graph
from brograph.ir.indexing import pattern_of, without_reshapes
from brograph.ir.lengths import Length, Sym, at_most, estimate, even_chunk, product
from brograph.ir.node import Kind, Node, elementwise

# The cut depends on shapes alone, so that the bits do not depend on the number of threads.
LONG = 2**16
_FEW_RESULTS = 16
# Results that are not neighbours are a task each, and neighbours share one.
_FEW_ROWS, _FEW_COLUMNS = 64, 1024
_LEAST_STEPS, _LEAST_CHUNKS = 64, 8
_CHUNK = 2**14
# With this many lines that are each longer than a chunk, threads can share the lines as they are.
_MANY_LINES = 256
# Beyond the caches, a value of so many elements is not worth storing to save any work.
HUGE = 2**22
_MOST_TERMS = 4
_MOST_WRITTEN_OUT = 32


def split_reductions(graph: Graph) -> Graph:
    if short := _short_and_reduced_further(graph):
        graph = _replaced(graph, short, _written_out)
    if not (long := _long_reductions(graph)):
        return graph
    return _with_checks_apart(_replaced(graph, long, _split))


def _replaced(graph: Graph, chosen: set[Node], replacement: Callable[[Node], Node]) -> Graph:
    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        rewritten = node.with_operands(tuple([new[operand] for operand in node.operands]))
        return replacement(rewritten) if node in chosen else rewritten

    return graph.rebuilt(rule)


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
        if node.name != "check" or node not in sliced or node in graph.kept or at_most(node.size, LONG - 1):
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
    if node.name != "reduce" or not isinstance(node.size, int) or not node.size:
        return False
    (x,), axes = node.operands, node.attributes.axes
    terms, pattern = product(x.shape[axis] for axis in axes), pattern_of(x.shape, axes)
    if not isinstance(terms, int):
        return node.size <= _FEW_RESULTS
    if pattern and not pattern[-1][1] and node.size > _FEW_RESULTS:
        return node.size <= _FEW_COLUMNS and terms >= _LEAST_CHUNKS * _LEAST_STEPS and terms * node.size >= 4 * LONG
    return terms >= LONG and node.size <= min(_FEW_ROWS, terms * _FEW_RESULTS // LONG)


def _long_reductions(graph: Graph) -> set[Node]:
    """A symbolic length is cut only if that costs it nothing when it is short.

    It would if the result went back along it, as in a softmax, which is otherwise one kernel.
    """
    long = set(filter(_is_long, graph.nodes))
    if all(isinstance(node.operands[0].size, int) for node in long):
        return long
    stretched: set[Node] = set()
    for node in reversed(graph.nodes):
        passes_on = node in stretched and node.kind in (Kind.ELEMENTWISE, Kind.VIEW) and isinstance(node.size, int)
        if passes_on or (node.name == "broadcast" and not isinstance(node.size, int)):
            stretched.update(node.operands)
    sizes = {node: node.operands[0].size for node in long & stretched}
    return long - {node for node, size in sizes.items() if not isinstance(size, int) and estimate(size) < LONG}


def _split(node: Node) -> Node:
    """Chunks are whole steps of one axis, so that a broadcast in the operand needs no division in each lane."""
    (x,), (combine, axes) = node.operands, node.attributes
    if node.size == 1:
        x = without_reshapes(x)
        axes = tuple(range(x.ndim))
    columns = estimate(product(x.shape[axes[-1] + 1 :]))
    chunk = max(_CHUNK >> (columns - 1).bit_length(), _LEAST_STEPS)

    def elements(some: Sequence[int]) -> Length:
        return product(x.shape[axis] for axis in some)

    cut = next(number for number in range(len(axes)) if at_most(elements(axes[number + 1 :]), chunk))
    outer, axis, inner = axes[:cut], axes[cut], axes[cut + 1 :]
    if at_most(_MANY_LINES, elements(outer)) or not isinstance(elements(outer), int):
        return build.reshape(build.reduce(build.reduce(x, combine, axes[cut:]), combine, outer), node.shape)
    steps = even_chunk(x.shape[axis], chunk >> (estimate(elements(inner)) - 1).bit_length())
    chunks, left = x.shape[axis] // steps, x.shape[axis] % steps
    whole = build.narrow(x, axis, 0, chunks * steps)
    whole = build.reshape(whole, (*x.shape[:axis], chunks, steps, *x.shape[axis + 1 :]))
    each = build.reduce(whole, combine, [later + 1 for later in axes[cut:]])
    result = build.reshape(build.reduce(each, combine, [*outer, axis]), node.shape)
    if left == 0:
        return result
    rest = build.reduce(build.narrow(x, axis, chunks * steps, left), combine, axes[cut:])
    if elements(outer) != 1:
        rest = build.reduce(rest, combine, outer)
    return elementwise(combine, result, build.reshape(rest, node.shape))
