"""The second half of fusion: merges groups that can share one loop.

Only structure counts. Two groups merge if each reads the other's values at its own position, or reads a row's value all
along that row. So a norm or a softmax that is written by hand fuses like the named one.
"""

from dataclasses import dataclass

from brograph.ir.graph import Graph
from brograph.ir.indexing import STRIDED_VIEWS, part_of, without_reshapes
from brograph.ir.lengths import at_most, product
from brograph.ir.node import Node
from brograph.ir.schedule.groups import SAME, Group, is_whole_vectors
from brograph.ir.schedule.roots import MAX_OPERATIONS, choose_roots

_MAX_MERGED_OPERATIONS = MAX_OPERATIONS * 3 // 2
# The gates of an LSTM.
_MAX_PRODUCTS = 4
_FEW_COLUMNS = 3
# Groups that merely read the same buffer merge only if they are this close, or results would wait long for their users.
_SIBLING_DISTANCE = 8


@dataclass
class Fusion:
    graph: Graph
    groups: list[Group]
    # For each value that goes through memory, why it does.
    reasons: dict[Node, str]


def fuse(graph: Graph) -> Fusion:
    groups, reasons = choose_roots(graph)
    merged = _Merger(graph, groups, reasons).run()
    needed = {node for group in merged for node in group.reads} | set(map(without_reshapes, graph.outputs))
    for group in merged:
        group.writes = [root for root in group.roots if root in needed]
    return Fusion(graph, merged, {node: reason for node, reason in reasons.items() if node in needed})


class _Merger:
    def __init__(self, graph: Graph, groups: list[Group], reasons: dict[Node, str]) -> None:
        self.graph, self.singles, self.reasons = graph, groups, reasons
        self.number = {group.roots[0]: number for number, group in enumerate(groups)}
        self.group_of: dict[Node, Group] = {}
        self.readers: dict[Node, list[Node]] = {}
        # For each group, a bit for every root that has to be computed before it.
        self.above: dict[Group, int] = {}

    def run(self) -> list[Group]:
        for group in self.singles:
            (root,) = group.roots
            # The latest first: it is the likeliest to merge without a cycle.
            sources = sorted((node for node in group.reads if node in self.number), key=self.number.__getitem__)[::-1]
            siblings = self._siblings(group)
            self.group_of[root] = group
            self.above[group] = self._above(group)
            for node in group.reads:
                self.readers.setdefault(node, []).append(root)
            for source in sources:
                if refusal := self._try_merging(self.group_of[source], self.group_of[root]):
                    self.reasons[source] = refusal
            for sibling in siblings:
                if {self.group_of[sibling].kind, self.group_of[root].kind} <= {"map", "rows"}:
                    self._try_merging(self.group_of[sibling], self.group_of[root])
        return list(dict.fromkeys(self.group_of.values()))

    def _siblings(self, group: Group) -> list[Node]:
        latest = [(node, self.readers[node][-1]) for node in group.reads if node in self.readers]
        return [
            reader
            for node, reader in latest
            if self.number[group.roots[0]] - self.number[reader] <= _SIBLING_DISTANCE
            and SAME in group.reads[node]
            and SAME in self.group_of[reader].reads.get(node, ())
        ]

    def _try_merging(self, first: Group, second: Group) -> str | None:
        """Merges `second` into `first`, or gives the reason why not."""
        if first is second:
            return None
        is_result = second.roots[0].name == "result"
        if (
            not is_result
            and self.graph.kept
            and len({self.graph.stages[each.roots[0]] for each in (first, second)}) > 1
        ):
            return "a length is found between the two"
        if is_result or self._becomes_layout(first, second):
            first.reordered.update(second.named("permute"))
        elif refusal := _loop_refusal(first, second) or self._kinds_refusal(first, second):
            return refusal
        elif self._is_between(first, second) or self._is_between(second, first):
            return "another kernel has to run between the two"
        self._merge(first, second)
        return None

    def _becomes_layout(self, first: Group, second: Group) -> bool:
        """Whether `second` only permutes a product's rows or their heads, which can as well be stored in that order."""
        root = second.roots[0]
        if not first.has_epilogue or root.name != "permute" or len(second.roots) > 1:
            return False
        source = without_reshapes(root.operands[0])
        run, row = root.shape[-1], _anchor(first).shape[-1]
        is_head = first.kind == "matmul" and is_whole_vectors(run) and row % run == 0
        keeps_runs = root.attributes.axes[-1] == root.ndim - 1 and (run == row or is_head)
        return keeps_runs and source in first.roots and source not in first.reordered

    def _kinds_refusal(self, first: Group, second: Group) -> str | None:
        for group in (first, second):
            if group.kind not in ("map", "rows") and not group.has_epilogue:
                return f"{group.roots[0].name} shares its kernel with nothing"
            if self.graph.updates and group.named("check"):
                return "indices are checked before any state is written"
            if self.graph.updates and is_plain_copy(group):
                return "it is a copy that an update in place may spare"
        if second.kind == "map" and any(map(_is_thin_byte_product, first.products)):
            return "its rows are too short for the vectors of an epilogue"
        if "map" not in (first.kind, second.kind):
            if first.kind != second.kind or first.kind not in ("rows", "matmul"):
                return f"{first.kind} and {second.kind} need different loops"
            if first.kind == "matmul":
                products = first.products + second.products
                if len(products) > _MAX_PRODUCTS or len(set(map(_tiling, products))) > 1:
                    return "the products cannot share their tiles"
        if _operations(first) + _operations(second) > _MAX_MERGED_OPERATIONS:
            return "the kernel would be too large"
        return None

    def _is_between(self, first: Group, second: Group) -> bool:
        """Whether a third group depends on `first`, and `second` on it."""
        own = self._bits(first)
        sources = {self.group_of[node] for node in second.reads if node in self.number}
        return any(self.above[source] & own for source in sources if source is not first)

    def _merge(self, first: Group, second: Group) -> None:
        if first.kind == "map" and second.kind != "map":
            first.kind, first.size, first.pattern = second.kind, second.size, second.pattern
        first.roots = sorted(first.roots + second.roots, key=self.number.__getitem__)
        first.inlined = list(dict.fromkeys(first.inlined + second.inlined))
        first.reordered |= second.reordered
        first.strided |= second.strided
        for node, relations in second.reads.items():
            first.reads.setdefault(node, set()).update(relations)
        for root in first.roots:
            self.group_of[root] = first
            first.reads.pop(root, None)
        del self.above[second]
        self.above[first] = self._above(first)
        # Whatever came after either of the two now comes after all that came before the other.
        inherited = self.above[first] | self._bits(first)
        pending = [first]
        while pending:
            for root in pending.pop().roots:
                for reader in map(self.group_of.__getitem__, self.readers.get(root, ())):
                    if reader is not first and inherited & ~self.above[reader]:
                        self.above[reader] |= inherited
                        pending.append(reader)

    def _above(self, group: Group) -> int:
        bits = 0
        for source in {self.group_of[node] for node in group.reads if node in self.number}:
            bits |= self.above[source] | self._bits(source)
        return bits

    def _bits(self, group: Group) -> int:
        return sum(1 << self.number[root] for root in group.roots)


def _loop_refusal(first: Group, second: Group) -> str | None:
    if first.pattern and second.pattern and first.pattern != second.pattern:
        return "they reduce different axes"
    pattern = first.pattern or second.pattern
    for writer, reader in ((first, second), (second, first)):
        for root in writer.roots:
            relations = reader.reads.get(root, set())
            if relations - {SAME, pattern or SAME} or (relations and root in writer.reordered):
                return "it is read at other positions than where it is computed"
    sizes = {first.size if first.pattern or not pattern else second.size}
    if pattern:
        sizes.add(product(part_of(pattern, marked=False).shape))
    return None if {first.size, second.size} <= sizes else "they differ in size"


def is_plain_copy(group: Group) -> bool:
    """Whether the group does nothing but copy an input."""
    root = group.roots[0]
    return len(group.roots) == 1 and root.name == "copy" and without_reshapes(root.operands[0]).name == "input"


def _tiling(product: Node) -> tuple[object, ...]:
    return product.name, product.shape, product.dtype, product.primitive.is_indexed and product.operands[-1]


def _is_thin_byte_product(node: Node) -> bool:
    return node.name == "byte_matmul" and at_most(node.shape[-1], _FEW_COLUMNS)


def _anchor(group: Group) -> Node:
    return (group.products or group.named(group.kind))[0]


def _operations(group: Group) -> int:
    return len(group.roots) + sum(node.name not in STRIDED_VIEWS and bool(node.operands) for node in group.inlined)
