"""What fusion makes of a graph: groups of nodes, each of which becomes one kernel."""

from dataclasses import dataclass, field
from typing import TypeAlias

from brograph.ir.indexing import Pattern
from brograph.ir.lengths import Length
from brograph.ir.matrices import Matrices
from brograph.ir.node import Node

# The `group` of its roots' primitives. Roots of the kind map may join a group of another.
GroupKind: TypeAlias = str

# How a value is read: at the reader's own position (SAME), repeated by one broadcast (its pattern), or in another way.
Relation: TypeAlias = Pattern | None
SAME: Relation = ()
ELSEWHERE: Relation = None


@dataclass(eq=False)
class Group:
    """A loop over `size` positions in row-major order.

    A *root* is a node that is computed exactly once for each of its elements, and can therefore be stored. The other
    nodes are inlined: computed wherever a root needs them.
    """

    kind: GroupKind
    # In the graph's order. In a group of rows, each has one element for each position or one for each row.
    roots: list[Node]
    inlined: list[Node]
    # The inputs and the roots of other groups that it reads.
    reads: dict[Node, set[Relation]]
    size: Length
    # Which axes a group of rows reduces.
    pattern: Pattern | None = None
    # Permutations that are done by storing their operand's elements in another order.
    reordered: set[Node] = field(default_factory=set)
    # For a product and the position of an operand: the stored node that the operand is a view of, and how.
    strided: dict[tuple[Node, int], tuple[Node, Matrices]] = field(default_factory=dict)
    # The roots that are needed outside.
    writes: list[Node] = field(default_factory=list)
    # Whether it computes again what a product's kernel did, and so must round as that does.
    repeats_product: bool = False
    # In a loop that repeats, the body's inputs that are the same at every step.
    lasting: frozenset[Node] = frozenset()

    @property
    def products(self) -> list[Node]:
        return [root for root in self.roots if root.primitive.group == "matmul"]

    @property
    def has_epilogue(self) -> bool:
        return any(root.primitive.has_epilogue for root in self.roots)

    @property
    def flushes_subnormals(self) -> bool:
        return self.has_epilogue or bool(self.strided) or self.repeats_product

    def named(self, name: str) -> list[Node]:
        """The roots and inlined nodes of one primitive."""
        return [node for node in (*self.inlined, *self.roots) if node.name == name]


def is_whole_vectors(length: Length) -> bool:
    """Whether so many floats fill whole vectors on any target."""
    return isinstance(length, int) and length > 0 and length % 16 == 0
