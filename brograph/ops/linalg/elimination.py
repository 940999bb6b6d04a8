"""Gauss's and Cholesky's elimination of small matrices, as loops over their columns.

The batch is the last axis, so each vector lane has a matrix of its own, and chooses its own pivots.
"""

from brograph.ir import build, dtypes, lengths
from brograph.ir.lengths import Shape
from brograph.ir.node import Node, elementwise, full, stretch
from brograph.ir.primitives import leaves, views
from brograph.ir.primitives.control import make_scan
from brograph.ir.primitives.elementwise import abs_, is_zero, log, sqrt

# Each step passes over the whole matrices. Beyond this many rows, LAPACK's blocks are faster.
_MOST_ROWS = 16


def is_small(matrices: Node) -> bool:
    rows = matrices.shape[-1]
    return isinstance(rows, int) and 1 <= rows <= _MOST_ROWS and matrices.dtype in dtypes.FLOATS


def _batch_last(matrices: Node) -> Node:
    flat = build.reshape(matrices, (lengths.product(matrices.shape[:-2]), *matrices.shape[-2:]))
    return build.move_axis(flat, 0, -1)


def _batch_first(matrices: Node, batch: Shape) -> Node:
    return build.reshape(build.move_axis(matrices, -1, 0), (*batch, *matrices.shape[:2]))


def _line(x: Node, axis: int, number: Node) -> Node:
    """A row or a column of each matrix. The axis stays."""
    return views.gather(x, stretch(number, views.replace_axis(x.shape, axis, 1)), axis=axis)


def _equal(first: Node, second: Node) -> Node:
    return elementwise("equal", first, second)


def _triangular(matrices: Node) -> tuple[Node, Node]:
    """Upper triangles with the same solutions, and their pivots, of which one that took a swap is negated."""
    count, _, batch = matrices.shape

    def step(carries: list[Node], numbers: list[Node]) -> list[Node]:
        (x,), (k,), rows = carries, numbers, build.positions(matrices.shape, 0)
        column = _line(x, 1, k)
        sizes = build.where(rows >= k, abs_(column), -1)
        best = build.reduce(
            build.where(_equal(sizes, build.reduce(sizes, "maximum", [0])), rows, count - 1), "minimum", [0]
        )
        pivot, pivot_row, is_best = _line(column, 0, best), _line(x, 0, best), _equal(rows, best)
        # Under a pivot of zero there are only zeros.
        factors = build.where(is_best, _line(column, 0, k), column) / build.where(is_zero(pivot), 1, pivot)
        reduced = build.where(is_best, _line(x, 0, k), x) - factors * pivot_row
        new = build.where(rows > k, reduced, build.where(rows < k, x, pivot_row))
        return [new, build.reshape(build.where(best > k, -pivot, pivot), (batch,))]

    upper, pivots = make_scan(step, [matrices], [leaves.iota(length=count)], count, False)
    return upper, pivots


def solve(matrices: Node, sides: Node) -> list[Node]:
    count = matrices.shape[-1]
    upper, _ = _triangular(_batch_last(build.concat([matrices, sides], -1)))

    def step(carries: list[Node], numbers: list[Node]) -> list[Node]:
        (x,), (k,), rows = carries, numbers, build.positions(upper.shape, 0)
        column = _line(upper, 1, k)
        solved = _line(x, 0, k) / _line(column, 0, k)
        return [build.where(rows < k, x - column * solved, build.where(rows > k, x, solved))]

    (solution,) = make_scan(
        step, [build.narrow(upper, 1, count, sides.shape[-1])], [leaves.iota(length=count)], count, True
    )
    return [_batch_first(solution, matrices.shape[:-2])]


def _product(factors: Node, like: Node) -> Node:
    product = build.reduce(build.convert(factors, dtypes.float64), "multiply", [0])
    return build.convert(build.reshape(product, like.shape[:-2]), like.dtype)


def det(matrices: Node) -> list[Node]:
    return [_product(_triangular(_batch_last(matrices))[1], matrices)]


def slogdet(matrices: Node) -> list[Node]:
    _, pivots = _triangular(_batch_last(matrices))
    signs = build.where(pivots > 0, full(1, (), pivots.dtype), build.where(pivots < 0, -1, pivots))
    return [_product(signs, matrices), build.reshape(build.reduce(log(abs_(pivots)), "add", [0]), matrices.shape[:-2])]


def cholesky(matrices: Node) -> list[Node]:
    first, count = _batch_last(matrices), matrices.shape[-1]

    def step(carries: list[Node], numbers: list[Node]) -> list[Node]:
        (x,), (k,) = carries, numbers
        column = _line(x, 1, k)
        column = build.where(build.positions(x.shape, 0) >= k, column / sqrt(_line(column, 0, k)), 0)
        return [x - column * build.permute(column, (1, 0, 2)), build.reshape(column, x.shape[1:])]

    _, columns = make_scan(step, [first], [leaves.iota(length=count)], count, False)
    # A failure spreads to the last element, and from there to all, as with larger matrices.
    last = build.narrow(build.narrow(columns, 0, count - 1, 1), 1, count - 1, 1)
    lower = build.where(last > 0, build.permute(columns, (1, 0, 2)), float("nan"))
    return [_batch_first(lower, matrices.shape[:-2])]
