"""The LLVM IR of an exported model's functions, which do natively what `Program` and `Bound` do in Python."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from brograph.codegen.render import render
from brograph.codegen.target import HWCAP_BITS, Target
from brograph.export.interface import MESSAGE_BYTES, STATUSES, Interface
from brograph.export.table import exported_table
from brograph.export.weights import WeightFile
from brograph.ir import lengths
from brograph.ir.lengths import Atom, Length
from brograph.ir.primitives.elementwise import Check
from brograph.ir.requirements import Requirement
from brograph.runtime.plan import Plan
from brograph.runtime.runner import MAX_THREADS


class Values:
    """Numbers the lengths that a call needs, and lists the instructions that compute them from its symbols."""

    def __init__(self, symbols: Sequence[str]) -> None:
        # The register of each `(operation, left, right)`, in order. The operation is `+`, `*` or the kind of an atom.
        self.instructions: dict[tuple[str, str, str], str] = {}
        # For each length, in order: the constant or register that holds it.
        self.operands: list[str] = []
        self._numbers: dict[Length, int] = {}
        self._atoms = {Atom("symbol", name=name): f"%symbol{number}" for number, name in enumerate(symbols)}

    def number(self, length: Length) -> int:
        if length not in self._numbers:
            self._numbers[length] = len(self.operands)
            self.operands.append(self._operand(length))
        return self._numbers[length]

    def _operand(self, length: Length) -> str:
        total = None
        for term, factor in lengths.terms_of(length).items():
            product = str(int(factor))
            for atom in term:
                product = self._atom(atom) if product == "1" else self._apply("*", product, self._atom(atom))
            total = product if total is None else self._apply("+", total, product)
        return total or "0"

    def _atom(self, atom: Atom) -> str:
        if atom not in self._atoms:
            self._atoms[atom] = self._apply(atom.kind, *map(self._operand, atom.operands))
        return self._atoms[atom]

    def _apply(self, operation: str, left: str, right: str) -> str:
        return self.instructions.setdefault((operation, left, right), f"%value{len(self.instructions)}")


class Strings:
    """The module's C strings. A user's text reaches LLVM IR only through here, as the numbers of its bytes."""

    def __init__(self) -> None:
        self._names: dict[bytes, str] = {}

    def add(self, text: str | bytes) -> str:
        data = text if isinstance(text, bytes) else text.replace("\0", "\\0").encode(errors="backslashreplace")
        return self._names.setdefault(data + b"\0", f"@string{len(self._names)}")

    def definitions(self) -> str:
        return "\n".join(
            f"{name} = private constant [{len(data)} x i8] [i8 {', i8 '.join(map(str, data))}]"
            for data, name in self._names.items()
        )


class Message(NamedTuple):
    """A format for `snprintf`, and what each of its `%lld` stands for. None is the value that a check refused."""

    format: str
    values: list[Length | None]


def entry_source(interface: Interface, plan: Plan, weight_file: WeightFile, target: Target) -> str:
    table = exported_table(plan)
    return render(
        "export",
        interface=interface,
        table=table,
        kernels=list(dict.fromkeys(word for word in table.words if isinstance(word, str))),
        given=list(map(lengths.symbol, plan.given)),
        measured_cells=[cell for _, cell in plan.measured],
        places=[each.place for each in plan.outputs],
        requirements=[(each.small, each.large, _requirement_message(each)) for each in plan.requirements],
        failures=[(*_failure(cause), places) for cause, places in table.failures.items()],
        first_write=plan.first_write,
        weight_file=weight_file,
        values=Values([*(field.name for field in interface.lengths), *(name for name, _ in plan.measured)]),
        strings=Strings(),
        status={name: number for number, name in enumerate(STATUSES)},
        message_bytes=MESSAGE_BYTES,
        max_threads=MAX_THREADS,
        target=target,
        hwcap_bits=HWCAP_BITS,
    )


def _failure(cause: Check | Requirement | None) -> tuple[str, Message]:
    """A status and its message."""
    if cause is None:
        return "NO_MEMORY", Message("a call with these lengths needs more bytes than any machine has", [])
    return "BAD_VALUE", _check_message(cause) if isinstance(cause, Check) else _requirement_message(cause)


def _requirement_message(requirement: Requirement) -> Message:
    names = requirement.symbols
    values = ", ".join(f"{_literal(name)} = %lld" for name in names)
    return Message(f"{_literal(requirement.message)}, with {values}", [lengths.symbol(name) for name in names])


def _check_message(check: Check) -> Message:
    parts = re.split(r"(\{value\}|\{limit\})", check.message)
    values = [None if part == "{value}" else check.limit for part in parts[1::2]]
    return Message("%lld".join(map(_literal, parts[::2])), values)


def _literal(text: str) -> str:
    return text.replace("%", "%%")
