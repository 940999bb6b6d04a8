"""Writes the ops of a body as LLVM IR, each in the outermost loop where its operands are known.

One emitter serves every template. A template lays out the loops, and gets the text of each level from a `Scope`.
"""

import enum
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from brograph.codegen.emit.instructions import Instructions
from brograph.codegen.render import macros, render
from brograph.codegen.target import Target
from brograph.codegen.types import Type
from brograph.codegen.units import SCRATCH_HEADER, Kernel, Op
from brograph.ir import dtypes
from brograph.ir.dtypes import DType


class Lanes(enum.IntEnum):
    """How a value differs between the lanes of a vector. Only a varying one is held in a vector."""

    UNIFORM = 0
    CONSECUTIVE = 1  # An int64 that is a step more in each lane than in the one before; held as that of the first.
    VARYING = 2


class Register(NamedTuple):
    text: str
    form: Lanes = Lanes.UNIFORM
    step: str = "1"
    # So many neighbouring lanes have each of the consecutive values.
    repeats: int = 1

    @property
    def is_dense(self) -> bool:
        """Whether, as a position, it is that of neighbouring elements."""
        return self.form is Lanes.CONSECUTIVE and (self.step, self.repeats) == ("1", 1)


# Elements up to this far apart are loaded as whole vectors, and then picked.
NEAR = 4
# Fewer codes are looked up one by one.
_LEAST_SHUFFLED = 8


class Emitter:
    """What the scopes of one kernel share."""

    def __init__(self, kernel: Kernel, ops: Sequence[Op], lanes: int, target: Target) -> None:
        self.kernel, self.ops, self.lanes = kernel, ops, lanes
        self.word = kernel.word
        self.math = Instructions(target)
        # Without them, a condition that is the same in every lane is cheaper as a scalar than as a mask.
        self.has_mask_registers = "avx512f" in target.features
        self.byte_shuffles = target.byte_shuffles
        self._numbers = itertools.count()

    def name(self, role: str) -> str:
        """A name that is not in use, without its %."""
        return f"{role}.{next(self._numbers)}"

    def parts(self, extent: str) -> tuple[str, ...]:
        """The bodies that a vector loop over the word `extent` needs: for whole vectors, and for a partial last one."""
        constant = self.word[extent].constant
        return ("whole",) if self.lanes == 1 or (constant is not None and constant % self.lanes == 0) else PARTS

    def render(self, template: str, **values: Any) -> str:
        text = render(template, kernel=self.kernel, spec=self.kernel.spec, word=self.word, math=self.math, **values)
        return text + "\n" + self.math.definitions()


PARTS = ("whole", "tail")


class Scope:
    """One level of a loop nest: the values that are known there, and the code that has been written for it."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter
        self.values: dict[int, Register] = {}
        self.named: dict[str, Register] = {}
        # The lanes that are inside the tensor, in the last step of a vector loop.
        self.mask: str | None = None
        # How many those are.
        self.left: str | None = None
        self._lines: list[str] = []

    def inside(self, **named: Register) -> "Scope":
        """A scope within this one, in which further indices and given values are known."""
        scope = Scope(self.emitter)
        scope.values, scope.named = dict(self.values), self.named | named
        scope.mask, scope.left = self.mask, self.left
        return scope

    def in_vector_loop(self, index: str, loop: str, part: str, **named: Register) -> "Scope":
        """The scope of one body of the template's `ll.vector_loop(loop, ...)`."""
        form = Lanes.CONSECUTIVE if self.emitter.lanes > 1 else Lanes.UNIFORM
        scope = self.inside(**named, **{index: Register(f"%{loop}.{part}", form)})
        scope.mask, scope.left = (f"%{loop}.mask", f"%{loop}.left") if part == "tail" else (None, None)
        return scope

    def write(self, text: str) -> None:
        self._lines.append(text)

    def take(self) -> str:
        """The code that has been written since this was last called."""
        text, self._lines = "\n".join(self._lines), []
        return text

    def hoist(self, roots: Iterable[int]) -> None:
        """Computes as much as can be computed here of what `roots` need. Stores nothing."""
        ops = self.emitter.ops
        for number in needed_for(ops, roots, self.values):
            op = ops[number]
            if op.name in ("index", "given"):
                if op.detail in self.named:
                    self.values[number] = self.named[op.detail]
            elif op.name not in ("store", "reduce") and all(operand in self.values for operand in op.operands):
                self.values[number] = self._computed(op, self.emitter.name(op.name))

    def run(self, roots: Sequence[int]) -> None:
        """Computes `roots`. Stores come after every load, so a kernel may write over what it reads."""
        self.hoist(roots)
        for op in (self.emitter.ops[root] for root in roots):
            if op.name == "store":
                position, value, *guard = op.operands
                pointer, combine = str(self.emitter.word[op.detail[0]]), op.detail[1]
                at, stored, allowed = self.values[position], self.values[value], [self.values[each] for each in guard]
                if combine != "set":
                    stored = self.apply(combine, op.dtype, self.load(op.dtype, pointer, at, *allowed), stored)
                self.store(op.dtype, pointer, at, stored, *allowed)

    def apply(self, operation: str, dtype: DType, *operands: Register, given: Sequence[DType] = ()) -> Register:
        """An elementwise primitive that gives `dtype`, on operands of the `given` dtypes or else of that one."""
        form = Lanes.VARYING if any(operand.form for operand in operands) else Lanes.UNIFORM
        name = "%" + self.emitter.name(operation)
        if operation == "where" and form and self._is_better_scalar(operands[0]):
            choices = ", ".join(f"{self._type(dtype, form)} {self.vector(each, dtype)}" for each in operands[1:])
            self.write(f"{name} = select i1 {operands[0].text}, {choices}")
            return Register(name, form)
        typed = [
            (self._type(each, form), self.vector(operand, each) if form else operand.text)
            for operand, each in zip(operands, given or [dtype] * len(operands), strict=True)
        ]
        self.write(self.emitter.math.emit(name, operation, self._type(dtype, form), typed))
        return Register(name, form)

    def vector(self, value: Register, dtype: DType) -> str:
        """`value` with every lane spelled out."""
        if value.form is Lanes.VARYING or self.emitter.lanes == 1:
            return value.text
        name, type = self.emitter.name("lanes"), self._type(dtype, Lanes.VARYING)
        if value.form is Lanes.CONSECUTIVE:
            self.write(_access().spaced(name, type, value.text, value.step, value.repeats))
        elif not value.text.startswith("%"):
            return f"splat ({type.element} {value.text})"
        else:
            self.write(macros("ll").splat(name, type, value.text))
        return f"%{name}"

    def load(self, dtype: DType, pointer: str, position: Register, guard: Register | None = None) -> Register:
        if position.repeats > 1:
            return self._load_repeated(dtype, pointer, position, guard)
        name = self.emitter.name("load")
        type = self._type(dtype, position.form)
        if guard and not guard.form and position.form is Lanes.CONSECUTIVE:
            pointer, position = self._unless_ruled_out(name, dtype, pointer, position, guard)
            if position.is_dense and type.lanes * dtype.itemsize <= SCRATCH_HEADER:
                guard = None
        elif guard and position.form is Lanes.CONSECUTIVE:
            self.write(_access().any_lane(f"{name}.any", type.mask, self.vector(guard, dtypes.bool_)))
            pointer, position = self._unless_ruled_out(name, dtype, pointer, position, Register(f"%{name}.any"))
        mask = self._allowed(position.form, guard)
        is_spaced = position.form is Lanes.CONSECUTIVE and not position.is_dense
        if is_spaced and position.step.isdigit() and 1 < int(position.step) <= min(NEAR, type.lanes):
            self.write(_access().load_near(name, type, pointer, position.text, int(position.step), mask))
        elif is_spaced and mask is None:
            self.write(_access().load_apart(name, type, pointer, position.text, position.step))
        elif is_spaced or position.form is Lanes.VARYING:
            at = self.vector(position, dtypes.int64)
            if not self.emitter.has_mask_registers and not (guard and guard.form):
                # A masked gather is a branch for each lane. Those beyond the end can as well read what the first does.
                self.write(_access().harmless(f"{name}.at", type, pointer, at, self.mask, guard and guard.text))
                self.write(_access().load_each(name, type, f"%{name}.at.pointer", f"%{name}.at"))
            else:
                self.write(_access().load(name, type, pointer, at, True, mask))
        else:
            self.write(_access().load(name, type, pointer, position.text, False, mask))
        return Register(f"%{name}", Lanes.VARYING if position.form else Lanes.UNIFORM)

    def _unless_ruled_out(
        self, name: str, dtype: DType, pointer: str, position: Register, guard: Register
    ) -> tuple[str, Register]:
        """The same place, or if the scalar `guard` fails the header of the scratch memory, whatever that holds.

        Even with no lane allowed, a masked load from a page that is not mapped takes hundreds of cycles.
        """
        self.write(_access().address(f"{name}.chosen", Type(dtype), pointer, position.text, False, guard.text))
        return f"%{name}.chosen", position._replace(text="0")

    def _load_repeated(self, dtype: DType, pointer: str, position: Register, guard: Register | None) -> Register:
        """Loads a shorter vector and spreads it."""
        if position.step != "1" or (guard and guard.form):
            return self.load(dtype, pointer, Register(self.vector(position, dtypes.int64), Lanes.VARYING), guard)
        name, lanes, access = self.emitter.name("load"), range(self.emitter.lanes), _access()
        short = Type(dtype, len(lanes) // position.repeats)
        if guard:
            pointer, position = self._unless_ruled_out(name, dtype, pointer, position, guard)
        if self.mask:
            mask = Type(dtypes.bool_, len(lanes))
            self.write(access.shuffle_mask(f"{name}.mask", mask, self.mask, lanes[:: position.repeats]))
            self.write(access.load(f"{name}.short", short, pointer, position.text, False, f"%{name}.mask"))
        else:
            self.write(access.load(f"{name}.short", short, pointer, position.text))
        self.write(
            access.shuffle(name, short, f"%{name}.short", "poison", [each // position.repeats for each in lanes])
        )
        return Register(f"%{name}", Lanes.VARYING)

    def store(
        self, dtype: DType, pointer: str, position: Register, value: Register, guard: Register | None = None
    ) -> None:
        if (value.form or position.form) and not position.is_dense:
            position = Register(self.vector(position, dtypes.int64), Lanes.VARYING)
        text = self.vector(value, dtype) if position.form else value.text
        type, mask = self._type(dtype, position.form), self._allowed(position.form, guard)
        if position.is_dense and self.left and guard is None:
            self.store_first(type, pointer, position.text, text, self.left)
            return
        is_scattered = position.form is Lanes.VARYING
        self.write(_access().store(self.emitter.name("store"), type, text, pointer, position.text, is_scattered, mask))

    def store_first(self, type: Type, pointer: str, position: str, vector: str, count: str) -> None:
        """Stores `count` lanes of `vector`, which has more, and a power of two of them."""
        name = self.emitter.name("store")
        if self.emitter.has_mask_registers:
            self.write(macros("ll").first_lanes(f"{name}.mask", type.mask, count))
            self.write(_access().store(name, type, vector, pointer, position, False, f"%{name}.mask"))
            return
        if type.stored != type:
            self.write(f"%{name}.bytes = zext {type} {vector} to {type.stored}")
            vector = f"%{name}.bytes"
        self.write(_access().store_first(name, type.stored, vector, pointer, position, count))

    def _is_better_scalar(self, condition: Register) -> bool:
        return not condition.form and not self.emitter.has_mask_registers

    def _allowed(self, form: Lanes, guard: Register | None) -> str | None:
        """Which lanes of an access may touch memory, or for a uniform one whether it may at all."""
        if guard is None:
            return self.mask if form else None
        if not form and not guard.form:
            return guard.text
        if self.mask is not None:
            guard = self.apply("bitwise_and", dtypes.bool_, guard, Register(self.mask, Lanes.VARYING))
        lanes = self.vector(guard, dtypes.bool_)
        if form:
            return lanes
        name = self.emitter.name("any")
        self.write(_access().any_lane(name, self._type(dtypes.bool_, Lanes.VARYING), lanes))
        return f"%{name}"

    def _computed(self, op: Op, name: str) -> Register:
        operands = [self.values[operand] for operand in op.operands]
        form = max((operand.form for operand in operands), default=Lanes.UNIFORM)
        if op.name == "constant":
            return Register(Type(op.dtype).constant(op.detail))
        if op.name == "word":
            return self._word(op, name)
        if op.name == "load":
            return self.load(op.dtype, *self._address(op, name), *operands[1:])
        if op.name == "look_up":
            return self._looked_up(str(self.emitter.word[op.detail]), operands[0], name)
        if op.name == "coarse":
            return self._coarse(name, operands[0], op.detail)
        if op.name == "precedes":
            return self._precedes(name, *operands)
        if op.name in ("add", "multiply") and sum(operand.form for operand in operands) == Lanes.CONSECUTIVE:
            return self._spaced(op.name, name, *sorted(operands, key=lambda operand: operand.form))
        given = [self.emitter.ops[operand].dtype for operand in op.operands]
        if op.name not in ("check", "multiplier", "quotient", "modulo"):
            return self.apply(op.name, op.dtype, *operands, given=given)
        texts = [self.vector(*each) if form else each[0].text for each in zip(operands, given, strict=True)]
        type = self._type(op.dtype, form)
        if op.name == "check":
            self.write(_access().check(name, type, *texts, self.mask if form else None, op.detail))
            return operands[0]
        if op.name == "multiplier":
            self.write(f"%{name} = udiv i64 -1, {texts[0]}")
        elif form or operands[1].text.isdigit():
            # LLVM has better ways for a constant.
            self.write(f"%{name} = {'udiv' if op.name == 'quotient' else 'urem'} {type} {texts[0]}, {texts[1]}")
        else:
            self.write(getattr(_access(), op.name)(name, *texts))
        return Register(f"%{name}", Lanes.VARYING if form else Lanes.UNIFORM)

    def _address(self, load: Op, name: str) -> tuple[str, Register]:
        """A gather's pointer takes up what its lanes share, so that gathers from several rows share their positions."""
        pointer, position = str(self.emitter.word[load.detail]), self.values[load.operands[0]]
        total = self.emitter.ops[load.operands[0]]
        if position.form is Lanes.VARYING and total.name == "add" and self.values.keys() >= set(total.operands):
            shared, own = sorted((self.values[each] for each in total.operands), key=lambda each: each.form)
            if not shared.form:
                self.write(macros("ll").at(f"{name}.row", Type(load.dtype), pointer, shared.text))
                return f"%{name}.row", own
        return pointer, position

    def _precedes(self, name: str, position: Register, limit: Register) -> Register:
        """`less` for positions, which cannot overflow. Neighbouring ones then need no vector of 64-bit lanes."""
        if not position.is_dense:
            return self.apply("less", dtypes.bool_, position, limit, given=[dtypes.int64] * 2)
        self.write(_access().lanes_before(name, self._type(dtypes.bool_, position.form), position.text, limit.text))
        return Register(f"%{name}", Lanes.VARYING)

    def _coarse(self, name: str, index: Register, divisor: int) -> Register:
        is_uniform = not index.form or divisor % self.emitter.lanes == 0
        if is_uniform or self.emitter.lanes % divisor == 0:
            self.write(f"%{name} = udiv i64 {index.text}, {divisor}")
            return Register(f"%{name}") if is_uniform else Register(f"%{name}", index.form, repeats=divisor)
        type = self._type(dtypes.int64, index.form)
        self.write(f"%{name} = udiv {type} {self.vector(index, dtypes.int64)}, {type.constant(divisor)}")
        return Register(f"%{name}", Lanes.VARYING)

    def _looked_up(self, table: str, codes: Register, name: str) -> Register:
        type = self._type(dtypes.uint8, codes.form)
        shuffle = self.emitter.byte_shuffles.get(max(type.lanes, 16))
        if shuffle and type.lanes >= _LEAST_SHUFFLED:
            self.write(_access().look_up(name, type, table, codes.text, shuffle))
            return Register(f"%{name}", Lanes.VARYING)
        return self.load(dtypes.uint8, table, self.apply("convert", dtypes.int64, codes, given=[dtypes.uint8]))

    def _spaced(self, operation: str, name: str, uniform: Register, spaced: Register) -> Register:
        self.write(f"%{name} = {operation[:3]} i64 {spaced.text}, {uniform.text}")
        step = spaced.step
        if operation == "multiply" and step == "1":
            step = uniform.text
        elif operation == "multiply":
            self.write(f"%{name}.step = mul i64 {step}, {uniform.text}")
            step = f"%{name}.step"
        return spaced._replace(text=f"%{name}", step=step)

    def _word(self, op: Op, name: str) -> Register:
        word = self.emitter.word[op.detail]
        if word.constant is not None or op.dtype in (dtypes.int64, dtypes.uint64):
            return Register(str(word))
        self.write(_access().from_word(name, Type(op.dtype), word))
        return Register(f"%{name}")

    def _type(self, dtype: DType, form: Lanes) -> Type:
        return Type(dtype, self.emitter.lanes if form else 1)


def needed_for(ops: Sequence[Op], roots: Iterable[int], known: Mapping[int, Any] | set[int]) -> list[int]:
    """`roots` and what they depend on, in order, up to what is `known`."""
    needed = {root for root in roots if root not in known}
    for number in range(max(needed, default=-1), -1, -1):
        if number in needed:
            needed.update(operand for operand in ops[number].operands if operand not in known)
    return sorted(needed)


def effects(ops: Sequence[Op], start: int = 0) -> list[int]:
    """The checks and stores from op `start` on."""
    return [number for number in range(start, len(ops)) if ops[number].name in ("check", "store")]


def _access() -> Any:
    return macros("access")
