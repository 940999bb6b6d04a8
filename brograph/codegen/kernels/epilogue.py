"""The elementwise work that a product's kernel does on each result, row by row, before it is stored."""

from collections.abc import Iterator, Sequence

from brograph.codegen.emit.body import KernelBody, loop_index
from brograph.codegen.emit.emitter import Lanes, Register, Scope, needed_for
from brograph.codegen.types import Type
from brograph.codegen.units import Op
from brograph.ir import lengths
from brograph.ir.lengths import Length, Shape, product
from brograph.ir.node import Kind, Node
from brograph.ir.schedule.groups import Group

# The cost of an epilogue with about three exponentials, as a recurrent cell has.
_LONG = 60


def lower_epilogue(body: KernelBody, products: list[Node], shape: Shape = ()) -> None:
    """Adds the group's roots and stores to `body`, at row `inner` and column `lane` of batch entry `outer`.

    `shape` is that of the products as the kernel walks them, if it is not their own.
    """
    *batch, rows, columns = shape or products[0].shape
    row = lengths.index("outer", product(batch)) * rows + lengths.index("inner", rows)
    position = row * columns + loop_index("lane", columns)
    for number, node in enumerate(products):
        body.roots.setdefault(node, body.add("given", node.dtype, detail=f"product{number}"))
    for root in body.group.roots:
        if root not in body.roots:
            body.compute(root, position)
    for root in body.group.writes:
        body.store_root(root, position)


def epilogue_lanes(group: Group, lanes: int, *spans: Length) -> int:
    """How many results are worked on at once, which divides `spans`.

    That is several vectors if only bytes are stored, so that they are narrowed together, and two if the work on one is
    so long that the CPU would not overlap it with that on the next.
    """
    counts: tuple[int, ...] = ()
    if all(node.dtype.itemsize == 1 for node in group.writes):
        counts = (4, 2)
    elif sum(node.primitive.cost for node in (*group.inlined, *group.roots) if node.kind is Kind.ELEMENTWISE) > _LONG:
        counts = (2,)
    return next((lanes * count for count in counts if all(span % (lanes * count) == 0 for span in spans)), lanes)


def epilogue(batch: Scope, roots: list[int], products: int) -> tuple[str, dict[str, str]]:
    """The code for a row of results, and for each part of its vector loop, where `%product<n>.<part>` are given."""
    row = batch.inside(inner=Register("%inner"))
    row.hoist(roots)
    steps = {}
    for part in batch.emitter.parts("columns"):
        given = {f"product{n}": Register(f"%product{n}.{part}", Lanes.VARYING) for n in range(products)}
        step = row.in_vector_loop("lane", "lane", part, **given)
        step.run(roots)
        steps[part] = step.take()
    return row.take(), steps


def wanted_rows(batch: Scope, row: str, next_row: str, column: str) -> tuple[str, list[tuple[Type, str, str, str]]]:
    """Code that finds where a block's first two rows start in each buffer of which the epilogue touches a whole tile.

    With it come the type, the pointer and the two positions, for each such buffer.
    """
    ops, found = batch.emitter.ops, {}
    scopes = [batch.inside(inner=Register(each), lane=Register(column)) for each in (row, next_row)]
    for op in foreseeable(ops, "lane"):
        for scope in scopes:
            scope.hoist(op.operands[:1])
        pointer = str(batch.emitter.word[op.detail if op.name == "load" else op.detail[0]])
        first, second = (scope.values[op.operands[0]].text for scope in scopes)
        found[pointer, first] = Type(op.dtype), pointer, first, second
    return "\n".join(scope.take() for scope in scopes), list(found.values())


def foreseeable(ops: Sequence[Op], index: str) -> Iterator[Op]:
    """The loads and stores that move with `index` and another, and whose positions are known before the loops run.

    Those take only arithmetic to find, and loads that do not move, such as that of a scan's counter.
    """

    def behind(op: Op) -> list[Op]:
        return [ops[each] for each in needed_for(ops, op.operands[:1], set())]

    def is_found_late(op: Op) -> bool:
        inputs = (ops[each] for each in needed_for(ops, op.operands, set()))
        return op.name == "given" or (op.name == "load" and any(each.name in ("index", "given") for each in inputs))

    for op in ops:
        steps = behind(op) if op.name in ("load", "store") else []
        indices = {each.detail for each in steps if each.name == "index"}
        if index in indices and len(indices) > 1 and not any(map(is_found_late, steps)):
            yield op
