"""A module as a program that needs no PyTorch."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

import brograph as bg
from brograph.torch import memory
from brograph.torch.errors import UnsupportedError
from brograph.torch.interpreter import Frame, Interpreter
from brograph.torch.lengths import bounds, hint

_WRITES_TO_STATE = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION


def export(
    module: torch.nn.Module | ExportedProgram,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> bg.Program:
    """Compiles a module, given the arguments of `torch.export.export`, or else an `ExportedProgram` alone.

    The program takes the flat tensor inputs, in order or by name, and has a copy of the weights. Buffers that the
    module writes to are states. An op that brograph lacks raises `NotImplementedError`, with its name and line.
    """
    if not isinstance(module, ExportedProgram):
        if args is None:
            raise TypeError("export: a module needs a tuple of example arguments")
        module = torch.export.export(module, args, dict(kwargs or {}), dynamic_shapes=dynamic_shapes)
    elif args is not None or kwargs is not None or dynamic_shapes is not None:
        raise TypeError("export: an ExportedProgram has its own arguments and shapes, so give it alone")
    return Exported(module).compile()


class Exported:
    """An `ExportedProgram` as a function of brograph's tensors."""

    def __init__(self, program: ExportedProgram) -> None:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            # With no decompositions, this only takes out the writes in place.
            self._program = program = program.run_decompositions({})
        signature = program.graph_signature
        self._inputs = list(zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        self._fake_mode = detect_fake_mode([node.meta.get("val") for node, _ in self._inputs]) or FakeTensorMode()
        written = {each.target for each in signature.output_specs if each.kind in _WRITES_TO_STATE}
        stored = {**program.state_dict, **program.constants}
        # Tied weights are copied once.
        copies: dict[Any, bg.Tensor] = {}
        self._weights: dict[Any, Any] = {}
        for _, spec in self._inputs:
            if spec.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN):
                raise UnsupportedError(
                    f"brograph cannot export a graph with effects or objects, such as {spec.arg.name}"
                )
            if spec.kind is not InputKind.USER_INPUT:
                tensor: Any = stored[spec.target]
                memory.require_supported(tensor)
                key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
                value = copies[key] if key in copies else copies.setdefault(key, memory.constant(tensor))
                self._weights[spec.target] = bg.State(value, name=spec.target) if spec.target in written else value
        given = ((node, node.meta.get("val")) for node, spec in self._inputs if spec.kind is InputKind.USER_INPUT)
        self._given = {node: fake for node, fake in given if isinstance(fake, torch.Tensor | torch.SymInt)}
        self.inputs = [self._spec(node.name, fake) for node, fake in self._given.items()]

    def compile(self) -> bg.Program:
        names = list(self.output_names())
        return bg.compile(self, *self.inputs, output_names=names)

    def _spec(self, name: str, fake: Any) -> bg.Spec:
        if isinstance(fake, torch.SymInt):
            return bg.Spec((), bg.int64, name)
        memory.require_supported(fake)
        return bg.Spec(list(map(self._length, fake.shape)), memory.DTYPES[fake.dtype], name)

    def _length(self, length: Any) -> int | str:
        expression = length.node.expr if isinstance(length, torch.SymInt) else sympy.Integer(length)
        if not expression.is_Symbol:
            return int(expression) if expression.is_Integer else str(expression)
        low, high = self._bounds(expression)
        return bg.Symbol(expression.name, min=low, max=high, typical=min(max(hint(length), low), high or 2**62))

    def _bounds(self, symbol: sympy.Symbol) -> tuple[int, int | None]:
        known = self._program.range_constraints.get(symbol)
        low, high = (0, None) if known is None else bounds(known)
        # PyTorch traces every length as at least 2, and then takes less.
        return low if low and low > 2 else min(low or 0, 1), high

    def __call__(self, *tensors: bg.Tensor) -> Any:
        interpreter = Interpreter(self._fake_mode, bg.random.fresh_key, may_fall_back=False)
        frame, given = Frame(interpreter, self._program.graph_module), dict(zip(self._given, tensors, strict=True))
        self._find_lengths(interpreter, given)
        operands = [
            given.get(node, node.meta.get("val")) if spec.kind is InputKind.USER_INPUT else self._weights[spec.target]
            for node, spec in self._inputs
        ]
        outputs = frame.run([each.value if isinstance(each, bg.State) else each for each in operands])
        if (shape_env := self._fake_mode.shape_env) is not None:
            interpreter.lengths.require_known((each.expr for each in shape_env.guards), "it was exported for")
        results: list[Any] = []
        overwritten: list[Any] = []
        for spec, value in zip(self._program.graph_signature.output_specs, outputs, strict=True):
            if spec.kind in _WRITES_TO_STATE:
                self._weights[spec.target].value = value
            else:
                (overwritten if spec.kind is OutputKind.USER_INPUT_MUTATION else results).append(value)
        if interpreter.effects:
            results = _after(results, interpreter.effects)
        tree = _plain(self._program.call_spec.out_spec, iter(results))
        return (*(tree if isinstance(tree, tuple) else [tree]), *overwritten) if overwritten else tree

    def _find_lengths(self, interpreter: Interpreter, given: dict[Any, Any]) -> None:
        lengths = interpreter.lengths
        pairs = []
        for node, fake in self._given.items():
            if isinstance(fake, torch.SymInt):
                given[node] = bg.measure(given[node])
                pairs.append((fake, given[node]))
            else:
                pairs += zip(fake.shape, given[node].shape, strict=True)
        for length, ours in pairs:
            lengths.learn(length, ours)
        for length, ours in pairs:
            if not lengths.knows(length):
                # A derived length is a multiple of one symbol, plus a number.
                [symbol] = (expression := length.node.expr).free_symbols
                lengths.give(symbol, (ours - int(expression.subs(symbol, 0))) // int(expression.coeff(symbol)))
        for symbol in self._program.range_constraints:
            if symbol.is_Symbol:
                low, high = self._bounds(symbol)
                ends = [sympy.Ge(symbol - low, 0, evaluate=False)] if low else []
                lengths.require_known([*ends, *([sympy.Le(symbol, high)] if high else [])], "it was exported for")

    def output_names(self) -> Iterator[str]:
        """A result is named by its key, if it has one."""
        specs = self._program.graph_signature.output_specs
        results = [each for each in specs if each.kind is OutputKind.USER_OUTPUT]
        paths = _paths(self._program.call_spec.out_spec)
        for number, (path, spec) in enumerate(zip(paths, results, strict=True)):
            if getattr(spec.arg, "value", 0) is not None:
                yield ".".join(map(str, path)) if path and isinstance(path[0], str) else f"output{number}"
        yield from (f"new_{each.target}" for each in specs if each.kind is OutputKind.USER_INPUT_MUTATION)


def _keys(structure: Any) -> list[Any]:
    """Those of a mapping, a named tuple or a model's output, and otherwise numbers."""
    context = getattr(structure.context, "_fields", structure.context)
    is_named = isinstance(context, list | tuple) and len(context) == structure.num_children
    return (
        list(context)
        if is_named and all(isinstance(each, str) for each in context)
        else [*range(structure.num_children)]
    )


def _paths(structure: Any) -> list[tuple[Any, ...]]:
    if structure.is_leaf():
        return [()]
    return [
        (key, *path)
        for key, child in zip(_keys(structure), structure.children(), strict=True)
        for path in _paths(child)
    ]


def _plain(structure: Any, leaves: Iterator[Any]) -> Any:
    """The tree that the module returns, with a tuple for each container that an artifact cannot name."""
    if structure.is_leaf():
        return next(leaves)
    children = [_plain(child, leaves) for child in structure.children()]
    if structure.type is dict and all(isinstance(key, str) for key in structure.context):
        return dict(zip(structure.context, children, strict=True))
    return children if structure.type is list else tuple(children)


def _after(results: list[Any], checks: list[bg.Tensor]) -> list[Any]:
    """A program computes only what its results need, so the smallest is made to need the assertions."""
    sizes = {n: bg.asarray(each).ndim for n, each in enumerate(results) if each is not None}
    number = min(sizes, key=sizes.__getitem__)
    passed = bg.all(bg.stack([bg.all(each == 1) for each in checks]))
    value = bg.asarray(results[number])
    return [*results[:number], bg.where(passed, value, bg.zeros_like(value)), *results[number + 1 :]]
