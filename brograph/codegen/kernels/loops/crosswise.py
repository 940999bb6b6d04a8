"""The code of maps whose last axis is too short for a vector, or which have an operand that lies across it."""

from dataclasses import dataclass

from brograph.codegen.emit.emitter import Emitter, Lanes, Register, Scope, effects
from brograph.codegen.render import macros
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import Kernel, KernelSpec, Op


@dataclass(frozen=True)
class Interleaved(KernelSpec):
    """A vector holds one column of several rows. The columns are computed in turn, and interleaved to be stored."""

    ops: tuple[Op, ...]
    lanes: int
    columns: int

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter, roots = Emitter(kernel, self.ops, self.lanes, target), effects(self.ops)
        stores = [self.ops[root] for root in roots if self.ops[root].name == "store"]
        entry = Scope(emitter)
        entry.hoist(roots)
        line = entry.inside(outer=Register("%outer"))
        line.hoist(roots)
        finish = {}
        for part in emitter.parts("span"):
            rows = line.in_vector_loop("row", "lane", part)
            rows.hoist(roots)
            columns = [rows.inside(lane=Register(str(column))) for column in range(self.columns)]
            for column in columns:
                column.hoist(roots)
            vectors = [[each.vector(each.values[op.operands[1]], op.dtype) for each in columns] for op in stores]
            rows.write("\n".join(column.take() for column in columns))
            for op, own in zip(stores, vectors, strict=True):
                self._store(rows, op, columns[0].values[op.operands[0]].text, own)
            finish[part] = rows.take()
        stages = dict.fromkeys(finish, ())
        return emitter.render("columns", entry=entry.take(), line=line.take(), stages=stages, finish=finish)

    def _store(self, rows: Scope, op: Op, position: str, vectors: list[str]) -> None:
        emitter, access, size = rows.emitter, macros("access"), self.lanes * self.columns
        type, pointer = Type(op.dtype, self.lanes), str(emitter.word[op.detail[0]])
        while len(vectors) > 1:
            pairs = list(zip(vectors[::2], [*vectors[1::2], "poison"], strict=False))
            vectors = ["%" + emitter.name("joined") for _ in pairs]
            for name, pair in zip(vectors, pairs, strict=True):
                rows.write(access.shuffle(name[1:], type, *pair, range(2 * type.lanes)))
            type = Type(op.dtype, 2 * type.lanes)
        name = emitter.name("interleaved")
        picks = [column * self.lanes + row for row in range(self.lanes) for column in range(self.columns)]
        rows.write(
            access.shuffle(name, type, vectors[0], "poison", picks + [-1] * (type.lanes - size) * bool(rows.left))
        )
        if rows.left:
            rows.write(f"%{name}.count = mul i64 {rows.left}, {self.columns}")
            rows.store_first(type, pointer, position, f"%{name}", f"%{name}.count")
        else:
            rows.write(access.store(f"{name}.store", Type(op.dtype, size), f"%{name}", pointer, position))


@dataclass(frozen=True)
class Turned(KernelSpec):
    """The `loads` that lie along the rows are brought into scratch memory a tile at a time, transposed in registers."""

    ops: tuple[Op, ...]
    lanes: int
    loads: tuple[int, ...]

    def source(self, kernel: Kernel, target: Target) -> str:
        emitter, roots = Emitter(kernel, self.ops, self.lanes, target), effects(self.ops)
        entry = Scope(emitter)
        entry.hoist(roots)
        tile = entry.inside(outer=Register("%outer"), middle=Register("%middle"))
        tile.hoist(roots)
        columns = [tile.inside(lane=Register(f"%column{number}")) for number in range(self.lanes)]
        for column in columns:
            column.hoist(self.loads)
        squares = {part: self._squares(columns, part) for part in emitter.parts("rows")}
        row = tile.inside(row=Register("%row"))
        row.hoist(roots)
        types, steps = {load: Type(self.ops[load].dtype, self.lanes) for load in self.loads}, {}
        for part in emitter.parts("span"):
            step = row.in_vector_loop("lane", "lane", part)
            step.values |= {load: Register(f"%turned{load}.{part}", Lanes.VARYING) for load in self.loads}
            step.run(roots)
            steps[part] = step.take()
        code = {"entry": entry.take(), "tile": tile.take(), "row": row.take()}
        code["columns"] = "\n".join(column.take() for column in columns)
        return emitter.render("turned", squares=squares, steps=steps, types=types, **code)

    def _squares(self, columns: list[Scope], part: str) -> str:
        """Defines `%square<load>.<part>.0.<column>`, as they are held in memory."""
        scopes = [column.in_vector_loop("row", "down", part) for column in columns]
        for number, scope in enumerate(scopes):
            scope.hoist(self.loads)
            for load in self.loads:
                type = Type(self.ops[load].dtype, self.lanes)
                cast = "bitcast" if type == type.stored else "zext"
                scope.write(
                    f"%square{load}.{part}.0.{number} = {cast} {type} {scope.values[load].text} to {type.stored}"
                )
        return "\n".join(scope.take() for scope in scopes)
