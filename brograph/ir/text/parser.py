"""Reads a graph from text, checking every node against its primitive's rules."""

import inspect
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from brograph import limits
from brograph.ir.bodies import Body, bodies_of, mentioned, nested_nodes, types_of
from brograph.ir.dtypes import DType
from brograph.ir.graph import Graph, defined_by
from brograph.ir.lengths import Shape, Sym, as_atom, symbols_of
from brograph.ir.node import PRIMITIVES, Kind, NoAttributes, Node, Primitive, Source
from brograph.ir.primitives import composites, control, custom, leaves, views
from brograph.ir.quantized.encoders import FORMATS
from brograph.ir.requirements import Requirement, collecting, require_at_most
from brograph.ir.text.attributes import body_fields, make_attributes
from brograph.ir.text.values import Reader, Symbols, print_type, require_small_product
from brograph.system.errors import FormatError

_NAME = re.compile(r"%[\w.]+", re.ASCII)
_NAMES = rf"{_NAME.pattern}(?:\s*,\s*{_NAME.pattern})*"
_DEFINITION = re.compile(rf"({_NAME.pattern})\s*=\s*(\w+)\s*\(\s*(?:({_NAMES})\s*(?:,|(?=\))))?(.*)", re.ASCII)
_REQUIRE = re.compile(r"require\b(.*)")
_TYPICAL = re.compile(r"typical\b(.*)")
_PRECISION = re.compile(r"precision\s+(high|highest)\s*(?:#.*)?")
_QUANTIZE = re.compile(rf"quantize\s+({'|'.join(FORMATS)})\s*(?:#.*)?")
_UPDATE = re.compile(rf"update\s+({_NAME.pattern})\s+with\s+output\s+(\d+)\s*(?:#.*)?", re.ASCII)
_KEEP = re.compile(rf"keep\s+({_NAME.pattern})\s*(?:#.*)?", re.ASCII)
_RETURN = re.compile(rf"return(?:\s+({_NAMES}))?\s*(?:#.*)?", re.ASCII)
_LABEL = re.compile(r'\s*label=("(?:[^"\\]|\\.)*")')
_OPENING = re.compile(r'((?:[^"#{]|"(?:[^"\\]|\\.)*")*)\{\s*(?:#.*)?')
_CLOSING = re.compile(r"\}\s*(\{)?\s*(?:#.*)?")

_UNREADABLE = {
    custom.custom: "a custom op is a Python function, which text cannot hold",
    leaves.constant: "a constant is a buffer, which text cannot hold: make it an input",
}
# The attributes of the composites whose rule gives them their first operand's type, and leaves the rest to the ops.
_TYPED_BY_FIRST_OPERAND = (NoAttributes, views.Axis, composites.Standardize)


def parse_graph(
    text: str, origin: str = "<text>", bound: Mapping[str, int] | None = None, closed: bool = False
) -> Graph:
    """The graph that `text` describes, or a `FormatError` that names `origin`, the line and the cause.

    The symbolic lengths named in `bound` are replaced by their values. The graph has exactly the requirements listed.

    One that is to run must be `closed`: each symbolic length has to occur in an input's shape, and the graph also gets
    the requirements that keep its nodes inside their buffers, which text that was edited may lack.
    """
    symbols = Symbols(bound or {})
    parser = _Parser(symbols, 0, closed)
    with collecting() as implied:
        for number, line in enumerate(text.split("\n"), 1):
            try:
                parser.read(line.strip())
            except (ValueError, TypeError, OverflowError) as error:
                raise FormatError(f"{origin}, line {number}: {error}") from None
            except RecursionError:
                raise FormatError(f"{origin}, line {number}: a length is nested too deeply") from None
    if parser.graph is None:
        raise FormatError(f"{origin}, line {number}: the text ends without a 'return' line")
    graph = parser.graph
    if not closed:
        return graph
    given = {name for node in graph.inputs for length in node.shape for name in symbols_of(length)}
    if free := symbols.keys() - given - set(bound or ()):
        free -= {name for node in nested_nodes(graph) for name in defined_by(node)}
        if free:
            raise FormatError(f"{origin}: no input has the length {min(free)!r}, so nothing gives it a value")
    if (misplaced := _misplaced_length(graph, given) if parser.defines_lengths else None) is not None:
        raise FormatError(f"{origin}: the length {misplaced!r} is defined twice, or is used where it is not defined")
    return _also_requiring(graph, implied)


def _also_requiring(graph: Graph, implied: Iterable[Requirement]) -> Graph:
    listed = {requirement[:2] for requirement in graph.requirements}
    return replace(graph, requirements=(*graph.requirements, *(each for each in implied if each[:2] not in listed)))


def _misplaced_length(graph: Graph, known: set[str]) -> str | None:
    for node in graph.nodes:
        own = set(defined_by(node))
        if wrong := (own & known) | (mentioned((node.shape, node.attributes)) - known):
            return min(wrong)
        known = known | own
        for body in bodies_of(node):
            # A branch has no use of the lengths that its results decide.
            if (name := _misplaced_length(body.graph, known if node.name == "loop" else known - own)) is not None:
                return name
    return min(mentioned(graph.requirements) - known, default=None)


class _Details(NamedTuple):
    """What a definition says after its operands."""

    attributes: Any
    type: tuple[Shape, DType] | None
    source: Source | None


class _Unfinished(NamedTuple):
    """A definition whose bodies are being read, with a parser for each that has begun."""

    name: str
    primitive: Primitive
    operands: tuple[Node, ...]
    rest: str
    parsers: list["_Parser"]


class _Parser:
    def __init__(self, symbols: Symbols, depth: int, closed: bool) -> None:
        if depth > limits.MAX_NESTING:
            raise ValueError(f"bodies are nested more than {limits.MAX_NESTING} deep")
        self.graph: Graph | None = None
        self._symbols, self._depth, self._closed = symbols, depth, closed
        self.defines_lengths = False
        # What the nodes of a body need of lengths.
        self.implied: dict[Requirement, None] = {}
        self._unfinished: _Unfinished | None = None
        self._nodes: dict[str, Node] = {}
        self._inputs: dict[Node, int] = {}
        self._requirements: list[Requirement] = []
        self._updates: dict[int, int] = {}
        self._kept: list[Node] = []
        self._typical: dict[str, int] = {}
        self._precision, self._quantize = "highest", ""
        # The layers of a model repeat, so most lines end as an earlier one did.
        self._details: dict[tuple[Primitive, str], _Details] = {}
        self._shapes: set[Shape] = set()
        self._decomposable: set[Hashable] = set()

    def read(self, line: str) -> None:
        if not line or line[0] == "#":
            return
        if self.graph is not None:
            raise ValueError("nothing may follow the 'return' line")
        if self._unfinished is not None:
            self._read_in_body(self._unfinished, line)
        elif match := _DEFINITION.fullmatch(line):
            self._define(*match.groups(""))
        elif match := _REQUIRE.fullmatch(line):
            self._require(Reader(match[1], self._symbols))
        elif match := _TYPICAL.fullmatch(line):
            self._note_typical(Reader(match[1], self._symbols))
        elif match := _PRECISION.fullmatch(line):
            self._precision = match[1]
        elif match := _QUANTIZE.fullmatch(line):
            self._quantize = match[1]
        elif match := _UPDATE.fullmatch(line):
            self._update(match[1], int(match[2]))
        elif match := _KEEP.fullmatch(line):
            self._keep(match[1])
        elif match := _RETURN.fullmatch(line):
            self._finish(self._look_up(match[1] or ""))
        else:
            raise ValueError(f"expected '%name = primitive(...)', 'require', 'update' or 'return', not {line[:40]!r}")

    def _read_in_body(self, unfinished: _Unfinished, line: str) -> None:
        name, primitive, operands, rest, parsers = unfinished
        if parsers[-1].graph is None:
            with collecting() as implied:
                parsers[-1].read(line)
            parsers[-1].implied |= implied
            return
        fields, closing = body_fields(primitive), _CLOSING.fullmatch(line)
        has_more = len(parsers) < len(fields)
        if closing is None or bool(closing[1]) != has_more:
            raise ValueError(f"expected {'} {' if has_more else '}'!r} after a body of {name}, not {line[:40]!r}")
        if has_more:
            parsers.append(self._nested())
            return
        self._unfinished = None
        is_conditional = primitive is not control.scan
        bodies = dict(zip(fields, (self._body(each, is_conditional) for each in parsers), strict=True))
        self._add(name, primitive, operands, _read_details(primitive, Reader(rest, self._symbols), **bodies))

    def _nested(self) -> "_Parser":
        return _Parser(self._symbols, self._depth + 1, self._closed)

    def _body(self, parser: "_Parser", is_conditional: bool) -> Body:
        assert parser.graph is not None
        self.defines_lengths |= parser.defines_lengths
        if is_conditional or parser.defines_lengths:
            return Body(_also_requiring(parser.graph, parser.implied if self._closed else ()))
        for requirement in parser.implied:
            require_at_most(*requirement)
        return Body(parser.graph)

    def _look_up(self, names: str) -> tuple[Node, ...]:
        try:
            return tuple([self._nodes[name] for name in _NAME.findall(names)])
        except KeyError as error:
            raise ValueError(f"{error.args[0]} has not been defined") from None

    def _define(self, name: str, primitive_name: str, operand_names: str, rest: str) -> None:
        if name in self._nodes:
            raise ValueError(f"{name} is defined twice")
        primitive = PRIMITIVES.get(primitive_name)
        if primitive is None:
            raise ValueError(f"there is no primitive '{primitive_name}'")
        if primitive in _UNREADABLE:
            label = _LABEL.match(rest)
            raise ValueError(f"cannot read {label[1] if label else name}: {_UNREADABLE[primitive]}")
        operands = self._look_up(operand_names)
        if body_fields(primitive):
            opening = _OPENING.fullmatch(rest)
            if opening is None:
                raise ValueError(f"{primitive} has a body, so its line must end with '{{'")
            self._unfinished = _Unfinished(name, primitive, operands, opening[1], [self._nested()])
            return
        if primitive is leaves.input_:
            details = _read_details(primitive, Reader(rest, self._symbols), name=name[1:])
        elif (primitive, rest) in self._details:
            details = self._details[primitive, rest]
        else:
            details = self._details[primitive, rest] = _read_details(primitive, Reader(rest, self._symbols))
        self._add(name, primitive, operands, details)

    def _add(self, name: str, primitive: Primitive, operands: tuple[Node, ...], details: _Details) -> None:
        shape, dtype = _infer(primitive, details.attributes, operands)
        if details.type is not None and details.type != (shape, dtype):
            raise ValueError(f"{name} is {print_type(shape, dtype)}, not {print_type(*details.type)}")
        if shape not in self._shapes:
            _require_within_limits(shape, name)
            for length in shape:
                require_at_most(0, length, f"{name} has a negative length: {print_type(shape, dtype)}")
            self._shapes.add(shape)
        node = self._nodes[name] = Node(primitive, operands, details.attributes, shape, dtype, details.source)
        if primitive.kind is Kind.COMPOSITE and primitive.attributes in _TYPED_BY_FIRST_OPERAND:
            key = primitive, details.attributes, types_of(operands)
            if key not in self._decomposable:
                _require_decomposable(node)
                self._decomposable.add(key)
        self.defines_lengths |= bool(defined_by(node))
        if primitive is leaves.input_:
            self._inputs[node] = len(self._inputs)

    def _require(self, reader: Reader) -> None:
        small = reader.length()
        reader.expect("<=")
        large = reader.length()
        reader.expect(",")
        message = reader.string()
        reader.expect("")
        if isinstance(small, Sym) or isinstance(large, Sym):
            self._requirements.append(Requirement(small, large, message))
        elif small > large:
            raise ValueError(f"{message} ({small} is more than {large})")

    def _note_typical(self, reader: Reader) -> None:
        length = reader.length()
        reader.expect("=")
        value = reader.integer()
        reader.expect("")
        if isinstance(length, Sym):
            atom = as_atom(length)
            if atom is None or atom.kind != "symbol":
                raise ValueError(f"only a name can have a typical value, and {length} is not one")
            self._typical[atom.name] = value

    def _update(self, name: str, output: int) -> None:
        (node,) = self._look_up(name)
        if node not in self._inputs:
            raise ValueError(f"only an input can be updated, and {name} is not one")
        if output in self._updates:
            raise ValueError(f"output {output} updates two inputs")
        self._updates[output] = self._inputs[node]

    def _keep(self, name: str) -> None:
        (node,) = self._look_up(name)
        if node.name != "check" and not defined_by(node):
            raise ValueError(f"only a check or what defines a length can be kept, and {name} is neither")
        self._kept.append(node)

    def _finish(self, outputs: tuple[Node, ...]) -> None:
        inputs = tuple(self._inputs)
        if len(set(self._updates.values())) < len(self._updates):
            raise ValueError("an input is updated twice")
        for output, source in self._updates.items():
            if output >= len(outputs):
                raise ValueError(f"an update names output {output}, but only {len(outputs)} are returned")
            new, old = outputs[output], inputs[source]
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                raise ValueError(f"output {output}, {new}, cannot update {old}")
        tuning = tuple(self._typical.items()), self._precision, self._quantize
        self.graph = Graph(inputs, outputs, tuple(self._requirements), self._updates, tuple(self._kept), *tuning)


def _read_details(primitive: Primitive, reader: Reader, **implied: Any) -> _Details:
    given: dict[str, Any] = {}

    def read_attribute() -> None:
        field = reader.word()
        reader.expect("=")
        if field in given:
            raise ValueError(f"the attribute '{field}' is given twice")
        given[field] = reader.value()

    reader.items(read_attribute, ")")
    declared = source = None
    if reader.skip(":"):
        declared = implied["shape"], implied["dtype"] = reader.type()
    if reader.skip("@"):
        file = reader.string()
        reader.expect(":")
        source = file, reader.integer()
    reader.expect("")
    attributes = make_attributes(primitive, given, implied)
    # A type rule may multiply it out.
    _require_within_limits(getattr(attributes, "shape", ()), f"the result of {primitive}")
    return _Details(attributes, declared, source)


def _require_within_limits(shape: Shape, label: str) -> None:
    limits.require_shape(shape, label)
    require_small_product(shape)


def _require_decomposable(node: Node) -> None:
    assert node.primitive.decompose is not None
    cause = f"{node.name}: does not take ({', '.join(map(repr, [*node.operands, *node.attributes]))})"
    attributes = node.attributes
    axes = [attributes.axis] if hasattr(attributes, "axis") else getattr(attributes, "axes", ())
    if not all(0 <= axis < node.ndim for axis in axes):
        raise ValueError(f"{cause}: it has no such axis")
    try:
        result = node.primitive.decompose(node.attributes, *node.operands)
    except (TypeError, ValueError, LookupError) as error:
        raise ValueError(f"{cause}: {error}") from None
    if (result.shape, result.dtype) != (node.shape, node.dtype):
        raise ValueError(f"{cause}, which would give {result}")


def _infer(primitive: Primitive, attributes: Any, operands: tuple[Node, ...]) -> tuple[Shape, DType]:
    try:
        return primitive.infer(attributes, *operands)
    except (TypeError, ValueError, LookupError, ZeroDivisionError) as error:
        # A rule explains itself under its primitive's name. Anything else is a case that ops never let reach it.
        if str(error).startswith(f"{primitive}:"):
            raise
        try:
            inspect.signature(primitive.infer).bind(attributes, *operands)
        except TypeError:
            raise ValueError(f"{primitive}: does not take {len(operands)} operands") from None
        raise ValueError(f"{primitive}: does not take ({', '.join(map(repr, operands))}): {error}") from None
