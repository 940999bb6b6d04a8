"""Chooses which convolutions with fixed weights keep their channels first.

Each has a cost in either layout, and changing layout has one too. The images that layout-blind work connects form a
*region*, which has one layout. The cheapest choice for all convolutions and regions together is a minimum cut.
"""

from collections import Counter
from collections.abc import Hashable, Mapping

import networkx as nx

from brograph.ir import build, dtypes
from brograph.ir.graph import Graph
from brograph.ir.lengths import product
from brograph.ir.node import Kind, Node, full
from brograph.ir.passes.convolution_costs import LINE_SIDE, Sizes, best_chunk, cost_first, cost_last, cost_of_turning
from brograph.ir.passes.convolutions import CONVOLUTIONS
from brograph.ir.passes.fold import fixed_nodes
from brograph.ir.passes.winograd import toom_cook
from brograph.ir.primitives.convolutions.planar import Planar, convolve_planes
from brograph.ir.primitives.convolutions.tiles import Matrix
from brograph.ir.primitives.elementwise import copy
from brograph.ir.primitives.products import matmul

_FIRST, _LAST = "channels first", "channels last"
# With the channels last, a convolution of so many takes this share of its time in 16-bit integers.
_SHORT_CHANNELS = 128
_SHORT_TIME = 0.7


def use_planes(graph: Graph) -> Graph:
    convolutions = [node for node in graph.nodes if node.name in CONVOLUTIONS]
    if not convolutions:
        return graph
    fixed = fixed_nodes(graph)
    free = {node for node in convolutions if node.operands[1] in fixed and _can_be_planar(node)}
    if not free:
        return graph
    regions = _Regions(graph, fixed)
    first = _cheapest(regions, convolutions, free)
    chosen = free & first
    # Elsewhere the channels are last, for as long as the `layout` pass can keep them so.
    beside = {regions.numbers.get(end) for node in chosen for end in (node.operands[0], node)} - {None}

    def rule(node: Node, new: Mapping[Node, Node]) -> Node:
        result = node.with_operands(tuple([new[operand] for operand in node.operands]))
        if node.name not in CONVOLUTIONS:
            return result
        result, region = _in_planes(result) if node in chosen else result, regions.numbers.get(node)
        if region not in beside or (region in first) == (node in chosen):
            return result
        # A copy holds its permutation where it is.
        return copy(result) if node in chosen else build.move_axis(copy(build.move_axis(result, -1, 1)), 1, -1)

    return graph.rebuilt(rule) if chosen else graph


def _can_be_planar(node: Node) -> bool:
    weight = node.operands[1]
    has_channels = all(isinstance(length, int) and length >= 1 for length in weight.shape)
    return has_channels and node.ndim <= 4 and node.dtype == weight.dtype == dtypes.float32


def _in_planes(node: Node) -> Node:
    (x, weight), groups, rank = node.operands, node.attributes.groups, node.ndim - 2
    transposed = node.name == "transposed_convolution"
    split = build.reshape(weight, (*weight.shape[:-1], groups, weight.shape[-1] // groups))
    channels = (rank, rank + 2) if transposed else (rank + 2, rank)
    filters = build.permute(split, (rank + 1, *channels, *range(rank)))
    sizes = Sizes.of(node)
    attributes = Planar(tuple(sizes.slides), transposed, (node.shape[-1], *node.shape[1:-1]))
    if chunk := best_chunk(sizes):
        evaluate_image, evaluate_filter, interpolate = toom_cook(LINE_SIDE, chunk)
        filters = _evaluated(filters, evaluate_filter)
        attributes = attributes._replace(matrices=(evaluate_image, interpolate))
    return build.move_axis(convolve_planes(build.move_axis(x, -1, 1), filters, attributes), 1, -1)


def _evaluated(filters: Node, matrix: Matrix) -> Node:
    """Each chunk of the last axis at the matrix's points, which become an axis before the inputs."""
    points, chunk = len(matrix), len(matrix[0])
    filters = build.pad(filters, -1, 0, -filters.shape[-1] % chunk)
    cells = build.concat(
        [full(cell, (1,), filters.dtype) for column in zip(*matrix, strict=True) for cell in column], 0
    )
    values = matmul(build.reshape(filters, (filters.size // chunk, chunk)), build.reshape(cells, (chunk, points)))
    groups, outputs = filters.shape[:2]
    return build.transpose(build.reshape(values, (groups, outputs, product(filters.shape[2:]) // chunk, points)))


def _cheapest(regions: "_Regions", convolutions: list[Node], free: set[Node]) -> set[Hashable]:
    """The regions, and the convolutions of `free`, that are better with the channels first."""
    # What it costs if the two have different layouts.
    ties: Counter[tuple[Hashable, Hashable]] = Counter()
    for node in convolutions:
        own: Hashable = node if node in free else _LAST
        if node in free:
            sizes = Sizes.of(node)
            is_short = regions.graph.short_widths and min(sizes.inputs, sizes.outputs) >= _SHORT_CHANNELS
            gain = cost_last(sizes) * (_SHORT_TIME if is_short else 1) - cost_first(sizes)
            ties[node, _FIRST if gain > 0 else _LAST] += round(abs(gain))
        for end in (node.operands[0], node):
            if regions.has_layout(end):
                ties[own, regions.around(end)] += cost_of_turning(end.shape)
    ties.update(regions.ties)
    network = nx.Graph()
    network.add_nodes_from((_FIRST, _LAST))
    network.add_edges_from((*pair, {"capacity": cost}) for pair, cost in ties.items())
    _, (_, first) = nx.minimum_cut(network, _LAST, _FIRST)
    return set(first)


class _Regions:
    def __init__(self, graph: Graph, fixed: set[Node]) -> None:
        self.graph, self.fixed, self.results = graph, fixed, set(graph.results)
        self.numbers: dict[Node, int] = {}
        # What each region owes to the inputs, results and other kernels that hold it to the layout that was written.
        self.ties: Counter[tuple[Hashable, Hashable]] = Counter()

    def has_layout(self, node: Node) -> bool:
        return node not in self.fixed and sum(length != 1 for length in node.shape[1:]) >= 2

    def around(self, start: Node) -> int:
        """The number of the region of a node that is written with its channels last."""
        if start in self.numbers:
            return self.numbers[start]
        number = self.numbers[start] = len(self.numbers)
        pending = [(start, True)]
        while pending:
            node, is_last = pending.pop()
            users = self.graph.users[node]
            if node in self.results or any(
                not _follows(each) and each.name not in CONVOLUTIONS for each in (node, *users)
            ):
                self.ties[number, _LAST if is_last else _FIRST] += cost_of_turning(node.shape)
            neighbours = [(user, user) for user in users] + [(operand, node) for operand in node.operands]
            for neighbour, step in neighbours:
                if _follows(step) and neighbour not in self.numbers and self.has_layout(neighbour):
                    self.numbers[neighbour] = number
                    pending.append((neighbour, is_last != _moves_channels(step)))
        return number


def _follows(node: Node) -> bool:
    """Whether it works in whichever layout its operands have."""
    if node.kind is Kind.COMPOSITE:
        return node.name not in CONVOLUTIONS and not hasattr(node.attributes, "results")
    return node.kind in (Kind.ELEMENTWISE, Kind.VIEW, Kind.REDUCTION, Kind.UPDATE) or node.name == "pool"


def _moves_channels(node: Node) -> bool:
    last = node.ndim - 1
    return node.name == "permute" and node.attributes.axes in ((0, *range(2, last + 1), 1), (0, last, *range(1, last)))
