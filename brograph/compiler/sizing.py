"""Writes the steps that compute a plan's symbolic lengths, and that place its values of symbolic size in the heap."""

import functools
from collections.abc import Iterable, Mapping

from brograph.ir import lengths
from brograph.ir.lengths import Atom, Length
from brograph.ir.requirements import Requirement
from brograph.runtime.plan import HEAP_TOP, Cell, Instruction, Operation, Place, Sizing
from brograph.runtime.runner import WORD_BYTES

_OPERATIONS = {"//": Operation.DIVIDE, "%": Operation.MODULO, "min": Operation.MIN, "max": Operation.MAX}


class Cells:
    """Hands out the cells of one plan."""

    def __init__(self) -> None:
        self.count = HEAP_TOP + 1
        self.of_symbol: dict[str, int] = {}
        self.given: list[str] = []
        # What a run does first: it takes the call's lengths, and gives nothing any room.
        self.opening = [Instruction(Operation.SET.value, HEAP_TOP, 0, 0)]

    def new(self) -> int:
        self.count += 1
        return self.count - 1

    def define(self, name: str) -> int:
        """The cell of a length that the run finds."""
        return self.of_symbol.get(name) or self.of_symbol.setdefault(name, self.new())

    def symbol(self, name: str) -> int:
        if name not in self.of_symbol:
            place = Place("lengths", offset=len(self.given) * WORD_BYTES)
            self.opening.append(Instruction(Operation.LOAD.value, self.define(name), 0, place))
            self.given.append(name)
        return self.of_symbol[name]

    def new_heap_place(self) -> Place:
        offset, room = self.new(), self.new()
        self.opening += [Instruction(Operation.SET.value, cell, 0, 0) for cell in (offset, room)]
        return Place("heap", cell=offset)


class Sizer:
    """A `Sizing` that is being written. It stands before the steps that ask it for cells."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._instructions: list[Instruction] = []
        self._requirements: list[Requirement] = []
        self._results: dict[tuple[Operation, int, Cell | int], Cell] = {}
        self._words: dict[Length, Cell | int] = {}
        self._scratch_bytes: dict[Length, None] = {}
        self._allocates = False

    def word(self, length: Length) -> Cell | int:
        if isinstance(length, int):
            return length
        if length not in self._words:
            terms = [self._fold(Operation.MULTIPLY, self._factors(*each)) for each in length.terms.items()]
            self._words[length] = self._fold(Operation.ADD, terms)
        return self._words[length]

    def moved(self, place: Place, offset: Length) -> Place:
        if isinstance(offset, int):
            return place._replace(offset=place.offset + offset)
        parts = [self.word(offset), *([Cell(place.cell)] if place.cell else [])]
        return place._replace(cell=self._in_cell(self._fold(Operation.ADD, parts)))

    def scratch(self, size: Length) -> int:
        """What is left for the step itself to ask for."""
        if isinstance(size, int):
            return size
        self._scratch_bytes[size] = None
        return 0

    def measure(self, name: str, place: Place) -> None:
        cell = self._cells.define(name)
        self._add(Operation.LOAD, cell, 0, place)
        self._add(Operation.MAX, cell, cell, 0)

    def assign(self, values: Mapping[str, Length]) -> None:
        """All at once, since one may be computed from another."""
        copies = {name: self._apply(Operation.SET, 0, self.word(value)) for name, value in values.items()}
        for name, copy in copies.items():
            self._add(Operation.SET, self._cells.define(name), 0, copy)

    def require(self, requirement: Requirement) -> None:
        self._requirements.append(requirement)
        small, large = self._in_cell(self.word(requirement.small)), self.word(requirement.large)
        self._add(Operation.REQUIRE, len(self._requirements) + 1, small, large)

    def allocate(self, place: Place, sizes: Iterable[Length]) -> None:
        self._allocates = True
        self._add(Operation.ALLOCATE, place.cell, 0, self._fold(Operation.MAX, map(self.word, sizes)))

    def swap(self, first: Place, second: Place) -> None:
        """Exchanges the memory of two places in the heap."""
        for one, other in ((first.cell, second.cell), (first.cell + 1, second.cell + 1)):
            held = self._apply(Operation.SET, 0, Cell(one))
            self._add(Operation.SET, one, 0, Cell(other))
            self._add(Operation.SET, other, 0, held)

    def finished(self) -> Sizing:
        if self._allocates or self._scratch_bytes:
            scratch = self._fold(Operation.MAX, [*map(self.word, self._scratch_bytes), 0])
            self._add(Operation.RESERVE, 0, self._in_cell(scratch), Place("heap"))
        return Sizing(tuple(self._instructions), tuple(self._requirements))

    def _factors(self, term: tuple[Atom, ...], factor: int) -> list[Cell | int]:
        return [*map(self._atom, term), *([factor] if factor != 1 or not term else [])]

    def _atom(self, atom: Atom) -> Cell:
        if atom.kind == "symbol":
            return Cell(self._cells.symbol(atom.name))
        if (known := self._words.get(length := lengths.of_atom(atom))) is None:
            left, right = map(self.word, atom.operands)
            known = self._words[length] = self._apply(_OPERATIONS[atom.kind], self._in_cell(left), right)
        assert isinstance(known, Cell)
        return known

    def _fold(self, operation: Operation, words: Iterable[Cell | int]) -> Cell | int:
        # Cells first, since only the operand can be a number.
        ordered = sorted(words, key=lambda word: isinstance(word, int))
        return functools.reduce(lambda left, right: self._apply(operation, self._in_cell(left), right), ordered)

    def _in_cell(self, word: Cell | int) -> int:
        return (word if isinstance(word, Cell) else self._apply(Operation.SET, 0, word)).number

    def _apply(self, operation: Operation, left: int, operand: Cell | int) -> Cell:
        key = operation, left, operand
        if key not in self._results:
            self._results[key] = Cell(self._cells.new())
            self._add(operation, self._results[key].number, left, operand)
        return self._results[key]

    def _add(self, operation: Operation, to: int, left: int, operand: Place | Cell | int) -> None:
        self._instructions.append(Instruction(operation.value, to, left, operand))
