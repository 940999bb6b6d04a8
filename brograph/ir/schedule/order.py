"""Puts the groups in order, so that states are updated in place and only after every check that can come first."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import networkx as nx

from brograph.ir.bodies import is_sized_apart, nested_nodes, resized_positions
from brograph.ir.graph import Graph, defined_by
from brograph.ir.indexing import strided_view, without_reshapes
from brograph.ir.lengths import estimate
from brograph.ir.node import Kind, Node
from brograph.ir.passes.buffers import is_carry
from brograph.ir.primitives.elementwise import copy
from brograph.ir.schedule.fuse import Fusion, is_plain_copy
from brograph.ir.schedule.groups import SAME, Group

# A state of this size is worth a copy if that lets a check which depends on its new value run before it is written.
_CHEAP_COPY_BYTES = 2**20
_MAX_JOINED = 4
_SMALL_ELEMENTS = 2**15
_FEW_ELEMENTS = 2**12
_SHRINKING = 16
# With fewer, running small ones side by side does not repay compiling the function that joins them.
_MANY_GROUPS = 24
_REARRANGING = ("map", "to_tiles")


@dataclass
class Order:
    graph: Graph
    # The groups of one step are independent, and run as one launch.
    steps: list[list[Group]]
    # For each stored node that has no buffer of its own, the node or input whose buffer it takes over.
    owners: dict[Node, Node]
    # The stored node that is each output.
    outputs: list[Node]
    # For each node that is stored twice: the first step that has the second buffer, and a stand-in that owns that.
    recomputed: dict[Node, tuple[int, Node]] = field(default_factory=dict)

    def owner(self, node: Node, step: int = 0) -> Node:
        if node in self.recomputed and step >= self.recomputed[node][0]:
            return self.recomputed[node][1]
        return self.owners.get(node, node)

    def resized(self) -> set[Node]:
        """The owners of the carries that a loop replaces by values of other shapes."""
        loops = (node for node in self.graph.nodes if node.name == "loop")
        return {self.owner(without_reshapes(loop.operands[at])) for loop in loops for at in resized_positions(loop)}


def put_in_order(fusion: Fusion) -> Order:
    graph = fusion.graph
    group_of = {root: group for group in fusion.groups for root in group.roots}
    dependencies = nx.DiGraph()
    dependencies.add_nodes_from(fusion.groups)
    dependencies.add_edges_from(
        (group_of[node], group) for group in fusion.groups for node in group.reads if node in group_of
    )
    if definers := [group_of[node] for node in graph.nodes if graph.kept and defined_by(node)]:
        stages = ((graph.stages[group.roots[0]], group) for group in fusion.groups)
        dependencies.add_edges_from((definers[stage - 1], group) for stage, group in stages if stage)
    order = Order(graph, [], {}, [without_reshapes(node) for node in graph.outputs])
    for node in graph.nodes:
        if node.kind is Kind.UPDATE:
            order.owners[node] = order.owner(without_reshapes(node.operands[0]))
        elif is_carry(node):
            order.owners[node] = order.owner(without_reshapes(node.operands[0].operands[node.attributes.position]))
    spared = _update_states(order, dependencies, group_of)

    ranks = _ranks(dependencies)
    # The last step's groups, and those with no kernel that wait for them: an order may also pass through one of these.
    unfinished: set[Group] = set()
    for group in nx.lexicographical_topological_sort(dependencies, key=ranks.__getitem__):
        waits = not unfinished.isdisjoint(dependencies.predecessors(group))
        if group.kind == "empty" or group in spared:
            if waits:
                unfinished.add(group)
        elif order.steps and not waits and _can_join(order.steps[-1], group, len(ranks) >= _MANY_GROUPS):
            order.steps[-1].append(group)
            unfinished.add(group)
        else:
            order.steps.append([group])
            unfinished = {group}
    return order


def _ranks(dependencies: nx.DiGraph) -> dict[Group, float]:
    """Of the groups that are ready, that of the lowest rank runs."""
    ranks = _with_products_together(dependencies)
    # A merged group has the rank of its first part. While it waited for the others, all that is ready would run.
    for group in reversed(list(nx.topological_sort(dependencies))):
        ranks[group] = min(ranks[each] for each in (group, *dependencies.successors(group)))
    ranks |= dict.fromkeys(_best_done_at_once(ranks), -1)
    ranks = _with_products_together(nx.lexicographical_topological_sort(dependencies, key=ranks.__getitem__))
    _finish_branches_early(ranks, dependencies)
    # What only rearranges inputs, such as trained filters, frees no memory, and so waits until it is needed.
    waiting: dict[Group, None] = {}
    for group in ranks:
        if group.kind in _REARRANGING and all(each in waiting for each in dependencies.predecessors(group)):
            waiting[group] = None
    for group in reversed(waiting):
        needed = min((ranks[each] for each in dependencies.successors(group)), default=ranks[group])
        ranks[group] = math.ceil(needed) - 0.5
    return ranks


def _best_done_at_once(groups: Iterable[Group]) -> Iterator[Group]:
    """Those that make little out of much, as a bias's gradient does, or out of inputs, as an optimiser's factors do.

    Their results cost nothing to keep, while to wait for them may keep a layer's activations to the end.
    """
    from_inputs: set[Node] = set()
    for group in groups:
        computed = [node for node in group.reads if node.name != "input" and node not in from_inputs]
        read, written = (sum(estimate(node.size) for node in nodes) for nodes in (computed, group.writes))
        if group.kind in ("map", "rows") and not computed and estimate(group.size) <= _FEW_ELEMENTS:
            from_inputs.update(group.writes)
            yield group
        elif group.kind == "rows" and read > max(_SMALL_ELEMENTS, _SHRINKING * written):
            yield group


def _finish_branches_early(ranks: dict[Group, float], dependencies: nx.DiGraph) -> None:
    """What serves only one output, as a weight's gradient does, runs as soon as it can and lets go of what it reads.

    The groups in `ranks` are in an order in which they could run.
    """
    users, places = dependencies.succ, {group: place for place, group in enumerate(ranks)}
    # For each group, the last place of those that it needs and shares with others.
    forks: dict[Group, int] = {}
    for group in ranks:
        sources = dependencies.pred[group]
        forks[group] = max((places[each] if len(users[each]) > 1 else forks[each] for each in sources), default=-1)
    branches: dict[Group, int] = {}
    for group in reversed(places):
        if len(users[group]) <= 1:
            fork = next((branches.get(user, -1) for user in users[group]), forks[group])
            if fork >= 0:
                branches[group], ranks[group] = fork, min(ranks[group], fork + 0.5)


def _with_products_together(groups: Iterable[Group]) -> dict[Group, float]:
    """Their positions, but products of one left side, such as Q, K and V, take that of the first."""
    first: dict[Node | Group, int] = {}
    return {group: first.setdefault(_left_side(group) or group, rank) for rank, group in enumerate(groups)}


def _left_side(group: Group) -> Node | None:
    return strided_view(group.products[0].operands[0])[0] if group.kind == "matmul" else None


def _can_join(step: list[Group], group: Group, is_long_program: bool) -> bool:
    if len(step) == _MAX_JOINED:
        return False
    if group.kind == "matmul":
        return _left_side(step[0]) is _left_side(group)
    return is_long_program and _is_small(group) and _is_small(step[0])


def _is_small(group: Group) -> bool:
    """Whether it may have too few tasks for many threads. A symbolic size may turn out to be small."""
    is_plain = group.kind in ("map", "rows", "update") and not group.flushes_subnormals
    return is_plain and not (isinstance(group.size, int) and group.size > _SMALL_ELEMENTS)


def _can_fail(group: Group) -> bool:
    if is_sized_apart(group.roots[0]):
        return True
    if group.kind == "loop":
        return any(node.name == "check" for node in nested_nodes(group.roots[0].attributes.body.graph))
    return group.kind == "eager" or bool(group.named("check"))


def _add_with_ancestors(found: set[Group], groups: Iterable[Group], dependencies: nx.DiGraph) -> None:
    pending = list(groups)
    while pending:
        if (group := pending.pop()) not in found:
            found.add(group)
            pending += dependencies.predecessors(group)


def _update_states(order: Order, dependencies: nx.DiGraph, group_of: dict[Node, Group]) -> set[Group]:
    """Makes each state's new value take over the buffer of the old. Returns the copies that this spares."""
    fallible = {group for group in dependencies if _can_fail(group)}
    readers: dict[Node, set[Group]] = {}
    for group in dependencies:
        for node in group.reads:
            readers.setdefault(node, set()).add(group)
    spared = set()
    before_checks: set[Group] = set()
    _add_with_ancestors(before_checks, fallible, dependencies)
    taken_over: dict[Node, Node] = {}
    resized = order.resized() if order.graph.updates else set()
    for output, source in order.graph.updates.items():
        state, final = order.graph.inputs[source], order.outputs[output]
        first = order.owner(final)
        writer = group_of[first]
        others = readers.get(state, set()) - {writer}
        # Only readers and checks are looked for in it. Most of a model comes after a layer's cache, but neither does.
        after = nx.descendants(dependencies, writer) if others or writer in before_checks else set()
        is_cheap = estimate(state.size) * state.dtype.itemsize <= _CHEAP_COPY_BYTES
        overwrites_safely = (
            writer.kind != "eager" and writer.reads.get(state, {SAME}) == {SAME} and first not in writer.reordered
        )
        # The size of what is written may not have been checked yet.
        overwrites_safely &= first not in resized and not any(defined_by(each.roots[0]) for each in after)
        # A loop that stops at a bad index would leave its carries half done.
        may_stop_early = group_of[final].kind == "loop" and any(each.kind == "loop" for each in fallible & after)
        if not overwrites_safely or others & after or may_stop_early or (is_cheap and fallible & (after | {writer})):
            first = order.outputs[output] = copy.make((final,), copy.attributes(), final.source)
            others = readers.get(state, set()) | {group_of[final]}
            writer, after = Group("map", [first], [], {final: {SAME}}, first.size, writes=[first]), set()
        elif is_plain_copy(writer) and state in writer.reads:
            spared.add(writer)
        dependencies.add_edges_from((group, writer) for group in others | (fallible - after - {writer}))
        if writer in before_checks:
            _add_with_ancestors(before_checks, others, dependencies)
        taken_over[first] = state
    order.owners = {node: taken_over.get(owner, owner) for node, owner in order.owners.items()} | taken_over
    return spared
