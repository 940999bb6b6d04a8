"""How the kernel of a product finds an operand in memory, without a copy."""

from collections.abc import Container
from typing import NamedTuple

from brograph.ir.indexing import STRIDED_VIEWS, Strided, strided_view
from brograph.ir.lengths import Length, divide_exactly, estimate
from brograph.ir.node import Node


class Matrices(NamedTuple):
    """An element's position in the base is the sum of those that its batch entry, its row and its column give."""

    batch: Strided
    rows: Strided
    columns: Strided

    @classmethod
    def of(cls, layout: Strided) -> "Matrices":
        shape, strides, offset = layout
        # Along an axis of length 1 any stride will do, and 1 selects the fastest code.
        rows, columns = (Strided((shape[axis],), (1 if shape[axis] == 1 else strides[axis],)) for axis in (-2, -1))
        return cls(Strided(shape[:-2], strides[:-2], offset), rows, columns)

    @property
    def is_even(self) -> bool:
        """Whether rows and columns each have one stride."""
        return len(self.rows.shape) == len(self.columns.shape) == 1


def even_matrices(node: Node, stop: Container[Node]) -> tuple[Node, Matrices]:
    base, layout = strided_view(node, stop)
    return base, Matrices.of(layout)


def left_matrices(node: Node, stop: Container[Node]) -> tuple[Node, Matrices]:
    """As `even_matrices`, but several axes may make up the rows, and in a view of windows also the columns.

    This is what makes a convolution a product that needs no buffer of patches. A run of bytes is counted in quads,
    and if it is not made of such, the matrices are first copied.
    """
    base, layout = _left_matrices(node, stop)
    if node.dtype.itemsize > 1:
        return base, layout
    if layout.columns.strides[-1] != 1 or layout.columns.shape[-1] % 4 != 0:
        base, layout = node, Matrices.of(Strided.contiguous(node.shape))
    *segments, run = layout.columns.shape
    return base, layout._replace(columns=layout.columns._replace(shape=(*segments, run // 4)))


def _left_matrices(node: Node, stop: Container[Node]) -> tuple[Node, Matrices]:
    base, even = even_matrices(node, stop)
    transposes = node.name == "permute" and node.attributes.axes[:-2] == tuple(range(node.ndim - 2))
    merged = node.operands[0] if transposes else node
    if merged.name != "reshape" or base is not merged.operands[0]:
        return base, even
    image, view = None, base
    while view.name in STRIDED_VIEWS and view not in stop:
        image = view.operands[0] if view.name == "windows" else image
        view = view.operands[0]
    found = []
    # The image itself is the base if it has to be copied into an order that gives longer runs.
    for furthest in [stop] if image is None else [stop, {image}]:
        source, layout = strided_view(base, furthest)
        if (split := _split(layout, *merged.shape[-2:])) is not None:
            found.append((source, split))
    if not found:
        return base, even
    source, split = max(found, key=lambda each: _run_length(each[1], node))
    split = Matrices(split.batch, split.columns, split.rows) if transposes else split
    return (source, split) if image is not None or len(split.columns.shape) == 1 else (base, even)


def _run_length(matrices: Matrices, node: Node) -> int:
    """Bytes are read only where they are neighbours."""
    columns = matrices.columns
    return 0 if node.dtype.itemsize == 1 and columns.strides[-1] != 1 else estimate(columns.shape[-1])


def _split(layout: Strided, rows: Length, columns: Length) -> Matrices | None:
    runs = layout.runs()
    parts = []
    for wanted in (columns, rows):
        taken: list[tuple[Length, Length]] = []
        while wanted != 1:
            if not runs:
                return None
            length, stride = runs.pop()
            if (rest := divide_exactly(wanted, length)) is None:
                if (above := divide_exactly(length, wanted)) is None:
                    return None
                runs.append((above, stride * wanted))
                length, rest = wanted, 1
            taken.insert(0, (length, stride))
            wanted = rest
        parts.append(_strided(taken or [(1, 1)]))
    return Matrices(_strided(runs, layout.offset), parts[1], parts[0])


def _strided(runs: list[tuple[Length, Length]], offset: Length = 0) -> Strided:
    return Strided(tuple(length for length, _ in runs), tuple(stride for _, stride in runs), offset)
