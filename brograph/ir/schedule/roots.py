"""The first half of fusion: decides which nodes are computed where they are used, and which are roots.

Walking from the outputs back, each node learns its *uses*: for which root, and through which views, it is read. A node
with one use is inlined for nothing. Otherwise inlining repeats work, which is weighed against a trip through memory.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from brograph.ir import dtypes
from brograph.ir.graph import Graph
from brograph.ir.indexing import STRIDED_VIEWS, pattern_of, without_reshapes
from brograph.ir.lengths import Shape, at_most, estimate
from brograph.ir.matrices import Matrices, even_matrices, left_matrices
from brograph.ir.node import Kind, Node
from brograph.ir.passes.reductions import HUGE, LONG
from brograph.ir.primitives.bytes import looks_up_codes
from brograph.ir.schedule.groups import ELSEWHERE, SAME, Group, Relation

# These bound a kernel's compile time, and the depth to which its lowering recurses.
MAX_OPERATIONS = 64
_MAX_VIEWS = 16
# Each reshape between two other views multiplies the size of the index arithmetic.
_MAX_TANGLES = 3
# Work of this cost is cheaper to repeat than to store and load, as long as one root does not repeat much of it.
_CHEAP = 2
_MAX_REPEATED = 12
# Over so few elements a launch costs more than any repeated work.
_SMALL = 4096
# A long value that only reductions read is computed again by each: if that repeats no more work than a trip through
# memory costs, and whatever it costs if the value is huge. The limit on passes keeps iterations from going quadratic.
_MEMORY_COST = 32
_MAX_PASSES = 8
_BYTES = (dtypes.int8, dtypes.uint8)


class _Path(NamedTuple):
    """The views between a root and a node, reshapes aside."""

    steps: tuple[Hashable, ...] = ()
    relation: Relation = SAME
    # Whether an element may be computed many times, and whether one may not be computed at all.
    repeats: bool = False
    skips: bool = False
    tangles: int = 0
    shape: Shape | None = None
    # Whether it leads to a piece that may be a small part of a concat, as the new rows of a cache are.
    is_sliver: bool = False
    is_gathered: bool = False
    # Whether it leads to one of several pieces that are joined along their last axis.
    is_joined: bool = False

    def through(self, view: Node, position: int) -> "_Path":
        operand = view.operands[position]
        relation, repeats, skips = ELSEWHERE, False, view.name == "slice"
        step: Hashable = (view.name, view.attributes, operand.shape)
        if view.name == "broadcast":
            pattern = pattern_of(view.shape, [axis for axis, length in enumerate(operand.shape) if length == 1])
            relation = ELSEWHERE if self.steps else pattern
            # What is repeated along the last axis is computed outside the inner loop.
            repeats = not (relation and relation[-1][1] and estimate(relation[-1][0]) >= 16)
            skips = not all(at_most(1, length) for length, is_repeated in pattern if is_repeated)
        elif view.name == "stretch":
            skips = True
        elif view.name == "windows":
            repeats, skips = view.attributes.size > view.attributes.stride, True
        elif view.name not in STRIDED_VIEWS:
            step, skips = (view, position), view.name != "concat"
            repeats = estimate(view.size) > estimate(operand.size) if view.name == "gather" else not _pads_bytes(view)
        tangles = self.tangles + (self.shape not in (None, view.shape))
        is_sliver = self.is_sliver or (view.name == "concat" and _may_be_sliver(operand, view))
        repeats, skips = self.repeats or repeats, self.skips or skips
        is_gathered = self.is_gathered or view.name == "gather"
        joins = view.name == "concat" and view.attributes.axis == view.ndim - 1 and not _pads_bytes(view)
        marks = is_sliver, is_gathered, self.is_joined or joins
        return _Path((*self.steps, step), relation, repeats, skips, tangles, operand.shape, *marks)


def _pads_bytes(view: Node) -> bool:
    """Codes are best computed where they are padded, since few CPUs can load some bytes of a vector and not others."""
    pieces = [each for each in view.operands if each.name not in ("full", "broadcast")]
    return view.name == "concat" and view.dtype in _BYTES and len(pieces) == 1


def _may_be_sliver(piece: Node, concat: Node) -> bool:
    own = piece.shape[concat.attributes.axis]
    rest = concat.shape[concat.attributes.axis] - own
    return not isinstance(rest, int) and not at_most(rest, 4 * own)


class _Use(NamedTuple):
    root: Node
    path: _Path


_DIRECT = _Path()
_BY_LINES = "lines"
_BY_KERNEL = _Path(("kernel",), ELSEWHERE)


def choose_roots(graph: Graph) -> tuple[list[Group], dict[Node, str]]:
    """A group for each root, in the graph's order, and the reason why each root was not inlined."""
    return _Inliner(graph).run()


class _Inliner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.uses: dict[Node, dict[_Use, None]] = defaultdict(dict)
        self.reasons = {without_reshapes(node): "it is an output" for node in graph.outputs}
        self.reasons |= dict.fromkeys(graph.kept, "every index must be checked")
        self.groups: dict[Node, Group] = {}
        self.operations: Counter[Node] = Counter()
        self.repeated: Counter[Node] = Counter()
        # What could be the epilogue of a product, and what takes only a few instructions and no memory.
        self.after_product: set[Node] = set()
        self.free: dict[Node, int] = {}
        # Roughly the work for one element, if nothing is stored that need not be.
        self.cost: Counter[Node] = Counter()
        # What is computed, position by position, from a gather.
        self.after_gather: set[Node] = set()
        # The results of reductions and what is computed from them alone, and then what those only shift and scale.
        self.statistics: set[Node] = set()
        self.standardized: Counter[Node] = Counter()
        for node in graph.nodes:
            follows = node.kind is Kind.ELEMENTWISE or node.name == "reshape" or looks_up_codes(node)
            if node.primitive.has_epilogue or (follows and not self.after_product.isdisjoint(node.operands)):
                self.after_product.add(node)
            if node.name == "gather" or (follows and not self.after_gather.isdisjoint(node.operands)):
                self.after_gather.add(node)
            self._note_statistics(node)
            is_plain = node.primitive.group == "map" and node.name not in ("input", "check")
            if is_plain:
                below = sum(self.cost[operand] for operand in set(node.operands))
                self.cost[node] = min(node.primitive.cost + below, HUGE)
            if is_plain and all(operand in self.free for operand in node.operands):
                cost = node.primitive.cost + sum(self.free[operand] for operand in node.operands)
                if cost <= 4 * _CHEAP:
                    self.free[node] = cost

    def _note_statistics(self, node: Node) -> None:
        computed = [each for each in node.operands if each not in self.free]
        follows = node.kind is Kind.ELEMENTWISE or node.name == "reshape"
        if node.name == "reduce" or (follows and not self.statistics.isdisjoint(computed)):
            self.statistics.add(node)
        elif node.name in ("subtract", "multiply"):
            value, by = node.operands
            if by.name == "broadcast" and by.operands[0] in self.statistics and self.standardized[value] < 2:
                self.standardized[node] = self.standardized[value] + 1

    def run(self) -> tuple[list[Group], dict[Node, str]]:
        for node in reversed(self.graph.nodes):
            uses = list(self.uses.pop(node, ()))
            if node.name != "input" and node not in self.reasons:
                if not uses:  # A view that a kernel reads through strides.
                    continue
                reason = self._reason_to_store(node, uses)
                if reason is None:
                    self._inline(node, uses)
                    continue
                self.reasons[node] = reason
            for root, path in uses:
                self.groups[root].reads.setdefault(node, set()).add(path.relation)
            if node.name != "input":
                self._start_group(node)
        for group in self.groups.values():
            group.inlined.reverse()
        return list(self.groups.values())[::-1], self.reasons

    def _reason_to_store(self, node: Node, uses: list[_Use]) -> str | None:
        if node.primitive.group != "map":
            return f"{node.name} needs a loop of its own"
        if node.name == "reshape" or node.kind is Kind.GENERATED:
            return None
        if node.name == "bitcast" and node.operands[0].dtype == dtypes.complex64:
            # Both parts of a complex number come from these bits, and storing them would only copy it.
            return None
        paths = [path for _, path in uses]
        if any(len(path.steps) >= _MAX_VIEWS or path.tangles >= _MAX_TANGLES for path in paths):
            return "it is read through too many views"
        if node.name == "copy" and any(path.steps for path in paths):
            return "it is laid out so that its readers take whole vectors"
        if node.name == "copy" and any(use.root.name == "scatter" for use in uses):
            return "a scatter has too few tasks and lanes to compute it quickly"
        if node.name == "stretch" and node.attributes.axis == node.ndim - 1 and any(path.repeats for path in paths):
            return "its stride is not known, so its readers could not take whole vectors"
        if _scatters_lines(node) and any(path.steps[:1] == (_BY_LINES,) for path in paths):
            return "a kernel of its own rearranges it faster than the convolution that reads it"
        if _turns_bytes(node) and any(path.is_joined for path in paths):
            return "only a kernel of its own can transpose it in registers"
        if node.name in STRIDED_VIEWS or node in self.free:
            return None
        if node.name == "check" and (self.graph.updates or all(path.skips for path in paths)):
            return "every index must be checked, and before any state is written"
        if _decodes_bytes(node) and not any(path.repeats for path in paths):
            return None
        if _encodes_bytes(node) and any(path.repeats for path in paths):
            return "its codes take less memory than what they are made from"
        if self._is_only_reduced(node, uses) or _picks_one_row(node):
            return None
        if self.standardized[node] and at_most(LONG, node.size) and not any(path.repeats for path in paths):
            # What it comes from is as quick to read, and has to be stored for the reductions anyway.
            return None
        root = uses[0].root
        if any(use.root is not root for use in uses):
            return "several kernels use it"
        if len(uses) == 1 and _pads_a_slice(node) and self.graph.users[node][0].name == "concat":
            # With the padding around it, it is one guarded load.
            return None
        if self.operations[root] + len(uses) > MAX_OPERATIONS:
            return "the kernel that uses it is full"
        if node in self.after_product and any(path.steps for path in paths):
            return "it is cheaper in the epilogue of its product"
        if node.kind is Kind.ELEMENTWISE and node.name != "convert" and any(path.is_sliver for path in paths):
            return "it would be computed all along a longer concat"
        size = self.groups[root].size
        if (len(uses) > 2 or any(path.repeats for path in paths)) and not (isinstance(size, int) and size <= _SMALL):
            self.repeated[root] += len(uses)
            # Of padding along several axes, the inner would be stored anyway.
            is_nested = node.name == "concat" and len(uses) > 2 and any(each.name == "concat" for each in node.operands)
            if is_nested or node.primitive.cost > _CHEAP or self.repeated[root] > _MAX_REPEATED:
                return "each element would be computed many times"
            if node in self.after_gather and any(path.is_gathered for path in paths):
                return "it is one value to store, where the gathers behind it would be several"
            if _is_slow_table(node) and 16 * estimate(node.size) <= estimate(size):
                return "it is a small table of 64-bit arithmetic"
        return None

    def _is_only_reduced(self, node: Node, uses: list[_Use]) -> bool:
        """Whether `node` is long, and better computed by each of the reductions that are its only users."""
        size = node.size
        if len(uses) == 1 or node in self.after_product or (isinstance(size, int) and size < LONG):
            return False
        # A check that runs apart stores nothing either.
        if any(root.name != "reduce" and root not in self.graph.kept for root, _ in uses):
            return False
        if any(self.operations[root] + len(uses) > MAX_OPERATIONS for root, _ in uses):
            return False
        if node.primitive.cost > _CHEAP and any(path.repeats for _, path in uses):
            return False
        passes = sum(estimate(self.groups[use.root].size) for use in uses) / max(estimate(size), 1)
        is_huge = not isinstance(size, int) or size >= HUGE
        return passes <= _MAX_PASSES and (is_huge or (passes - 1) * self.cost[node] <= _MEMORY_COST)

    def _inline(self, node: Node, uses: list[_Use]) -> None:
        for root in dict.fromkeys(use.root for use in uses):
            self.groups[root].inlined.append(node)
        for use in uses:
            self.operations[use.root] += node.name not in STRIDED_VIEWS and bool(node.operands)
            for operand, path in _operand_paths(node, use.path):
                self.uses[operand][_Use(use.root, path)] = None

    def _start_group(self, root: Node) -> None:
        kind, strided = root.primitive.group, root.primitive.strided
        size = root.operands[-1].size if kind in ("rows", "update") else root.size
        pattern = pattern_of(root.operands[0].shape, root.attributes.axes) if kind == "rows" else None
        self.groups[root] = Group(kind, [root], [], {}, size, pattern)
        for position, (operand, path) in enumerate(_operand_paths(root, _DIRECT)):
            if position < len(strided):
                find = left_matrices if strided[position] else even_matrices
                base, layout = find(operand, self.reasons)
                if find is left_matrices and _can_be_widened_on_the_way(base, layout):
                    base = base.operands[0]
                operand, path = self._stored(base, root), _BY_KERNEL
                self.groups[root].strided[root, position] = operand, layout
            elif root.name == "planar" and position == 0:
                path = _Path((_BY_LINES,), ELSEWHERE, skips=True)
            elif root.primitive.computes_operands:
                path = _Path(((root, position),), ELSEWHERE, skips=True)
            elif root.kind in (Kind.KERNEL, Kind.EAGER) or (kind == "update" and position == 0):
                operand, path = self._stored(operand, root), _BY_KERNEL
            self.uses[operand][_Use(root, path)] = None

    def _stored(self, node: Node, reader: Node) -> Node:
        node = without_reshapes(node)
        if node.name != "input":
            self.reasons.setdefault(node, f"{reader.name} reads it from memory")
        return node


def _picks_one_row(node: Node) -> bool:
    """Whether it gathers at a single index from an input, as a step of a scan does. That is as cheap as a slice."""
    if node.name != "gather" or node.operands[0].name != "input":
        return False
    indices = node.operands[1]
    return indices.name == "broadcast" and indices.operands[0].size == 1


def _pads_a_slice(node: Node) -> bool:
    return node.name == "concat" and [each.name for each in node.operands if each.name != "full"] == ["slice"]


def _encodes_bytes(node: Node) -> bool:
    return node.name == "convert" and node.dtype in _BYTES and node.operands[0].dtype.itemsize > 1


def _turns_bytes(node: Node) -> bool:
    return node.name == "permute" and node.dtype in _BYTES and node.attributes.axes[-1] != node.ndim - 1


def _decodes_bytes(node: Node) -> bool:
    """Whether it is `(codes - zero) * scale` or a part of that. The codes take a quarter of the memory."""
    for name in ("multiply", "subtract"):
        if node.name == name and node.operands[1].name in ("full", "broadcast"):
            node = node.operands[0]
    return node.name == "convert" and node.operands[0].dtype in _BYTES


def _is_slow_table(node: Node) -> bool:
    is_wide = any(each.dtype in (dtypes.int64, dtypes.float64) for each in node.operands)
    return is_wide and node.kind is Kind.ELEMENTWISE and sum(length != 1 for length in node.shape) == 1


def _scatters_lines(node: Node) -> bool:
    """Whether it is a view of which a line is more than a plain read of one line, or of one value."""
    if node.name == "permute":
        return bool(node.attributes.axes[-1] != node.ndim - 1)
    if node.name == "slice":
        return bool(node.attributes.steps[-1:] != (1,))
    if node.name == "broadcast":
        # Pixels that are repeated a few times, as opposed to a value for each channel.
        *_, lines, span = 1, 1, *node.operands[0].shape
        return node.ndim > 3 and lines != 1 and span != node.shape[-1] and at_most(node.shape[-1], 16)
    if node.name == "concat":
        return len(node.operands) > 2 or node.attributes.axis == node.ndim - 1
    return node.kind is Kind.VIEW


def _can_be_widened_on_the_way(left: Node, layout: Matrices) -> bool:
    """Whether a product's left side is an input of 16-bit floats. A computed one is widened where it is computed."""
    if left.name != "convert" or left.dtype != dtypes.float32 or not layout.is_even or layout.columns.strides != (1,):
        return False
    source = without_reshapes(left.operands[0])
    return source.name == "input" and source.dtype in dtypes.HALVES


def _operand_paths(node: Node, path: _Path) -> Iterator[tuple[Node, _Path]]:
    for position, operand in enumerate(node.operands):
        stays = node.kind is not Kind.VIEW or node.name == "reshape" or (node.name == "gather" and position == 1)
        yield operand, path if stays else path.through(node, position)
