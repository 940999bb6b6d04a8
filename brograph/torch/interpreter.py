"""Follows a functional graph of ATen ops with brograph's tensors."""

import contextlib
import itertools
import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch._higher_order_ops.effects
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

import brograph as bg
from brograph.ir.node import labelled
from brograph.ir.primitives.elementwise import check
from brograph.ops.support.arguments import as_length
from brograph.torch import converters as _converters, memory  # noqa: F401
from brograph.torch.decompositions import Decompositions, is_mutating, is_traced
from brograph.torch.errors import UnsupportedError
from brograph.torch.fallback import in_pytorch
from brograph.torch.lengths import SYMBOLIC, Lengths, hint
from brograph.torch.registry import by_schema, converter_for

aten = torch.ops.aten
_WITH_EFFECTS = torch._higher_order_ops.effects.with_effects

# How brograph's ops refuse arguments that PyTorch has taken.
_REFUSALS = TypeError, ValueError, IndexError, NotImplementedError
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# Some decompositions lead back to their own op.
_MAX_NESTING = 8
# An odd number with no pattern, by which the keys of one call differ.
_KEY_STEP = 0x5851F42D4C957F2D


class LackingError(NotImplementedError):
    """An op with neither a converter nor a decomposition that has them."""


def line_of(node: Node) -> str:
    """The innermost line that is not PyTorch's own."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)]
    return "".join(f"{os.path.basename(file)}:{line}" for file, line in (outside or frames)[-1:])


def fake_of(node: Node) -> Any:
    if node.op == "get_attr" and "val" not in node.meta:
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta.get("val")


class Interpreter:
    """What the frames of one program share. `draw_key` gives the call's key for random numbers."""

    def __init__(self, fake_mode: Any, draw_key: Callable[[], bg.Tensor], may_fall_back: bool) -> None:
        self.lengths, self.decompositions = Lengths(), Decompositions(fake_mode)
        self.may_fall_back = may_fall_back
        # The ops that run in PyTorch, each with its line and the reason.
        self.lacking: dict[str, str] = {}
        # What has to be computed though no result needs it.
        self.effects: list[bg.Tensor] = []
        self.token = bg.zeros((), dtype=bg.int64)
        self._draw_key, self._key, self._draws = draw_key, None, itertools.count(1)

    def key(self) -> bg.Tensor:
        self._key = self._draw_key() if self._key is None else self._key  # type: ignore[assignment]
        return self._key + (next(self._draws) * _KEY_STEP) % 2**63  # type: ignore[operator, return-value]

    def take_effects(self) -> list[bg.Tensor]:
        effects, self.effects = self.effects, []
        return effects


class Frame:
    """The values of one graph. Only the outermost may write to its inputs, or leave an op to PyTorch."""

    def __init__(self, interpreter: Interpreter, module: GraphModule, nesting: int = 0, is_body: bool = False) -> None:
        self.interpreter, self.module, self.nesting, self.is_body = interpreter, module, nesting, is_body
        self.lengths = interpreter.lengths
        self.values: dict[Node, Any] = {}
        # The new values of inputs.
        self.mutated: dict[Node, bg.Tensor] = {}
        # For each storage, the node that first has it, of which the others are views.
        self.bases: dict[int, Node] = {}

    @property
    def placeholders(self) -> list[Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    @property
    def outputs(self) -> Any:
        return self.module.graph.output_node().args[0]

    def run(self, operands: Sequence[Any]) -> Any:
        for node, value in zip(self.placeholders, operands, strict=True):
            self.give(node, value)
        self.evaluate(self.module.graph.nodes)
        return map_arg(self.outputs, self.values.__getitem__)

    def give(self, node: Node, value: Any) -> None:
        self.values[node] = value
        if isinstance(fake := node.meta.get("val"), torch.Tensor):
            self.bases.setdefault(memory.storage_of(fake), node)

    def evaluate(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(str(node.target))(self.module)
                is_tensor = isinstance(found, torch.Tensor)
                self.give(node, memory.constant(getattr(found, "constant", found)) if is_tensor else found)
            elif node.op == "call_function":
                line = "" if self.nesting and not self.is_body else line_of(node)
                with bg.label(line) if line else contextlib.nullcontext():
                    self.give(node, self._computed(node))

    def _computed(self, node: Node) -> Any:
        op, fake = node.target, node.meta.get("val")
        for each in pytree.tree_leaves(fake):
            if isinstance(each, torch.Tensor):
                memory.require_supported(each)
        if op is operator.getitem:
            return self.values[node.args[0]][node.args[1]]
        if isinstance(fake, (int, float, *SYMBOLIC)) and self.lengths.knows(fake) and not _reads_data(op):
            with contextlib.suppress(NotImplementedError):
                return self.lengths.of(fake)
        values = map_arg((node.args, node.kwargs), self.values.__getitem__)
        if is_mutating(op):
            return self._mutation(node, values[0])
        if isinstance(fake, torch.Tensor) and "0" in map(str, fake.shape) and all(map(self.lengths.knows, fake.shape)):
            return bg.zeros(tuple(map(self.lengths.of, fake.shape)), dtype=memory.DTYPES[fake.dtype])
        fakes = map_arg((node.args, node.kwargs), fake_of)
        try:
            return self._conformed(fake, self._converted(node, values, fakes))
        except UnsupportedError:
            raise
        except _REFUSALS as error:
            reason = "" if isinstance(error, LackingError) else f" ({error})"
            if self.nesting:
                raise LackingError(str(op)) from error
            place = f" at {line}" if (line := line_of(node)) else ""
            if not self.interpreter.may_fall_back or "strided" in str(op):
                raise UnsupportedError(f"brograph has no kernel for {name_of(node)}{place}{reason}") from error
        self.interpreter.lacking.setdefault(name_of(node), place + reason)
        return self._conformed(fake, self._in_pytorch(node, values, fakes))

    def _in_pytorch(self, node: Node, values: Any, fakes: Any) -> Any:
        """Ops that draw random numbers or only have effects keep their order, and run even if nothing uses them."""
        interpreter, is_ordered = self.interpreter, has_effect(node)
        token = interpreter.token if is_ordered else bg.zeros((), dtype=bg.int64)
        result, token = in_pytorch(node, values, fakes, self.lengths, token)
        if is_ordered:
            interpreter.token = token
            interpreter.effects.append(token)
        return result

    def _mutation(self, node: Node, arguments: Sequence[Any]) -> bg.Tensor:
        target = node.args[0]
        if node.target is not aten.copy_.default or self.nesting or target.op != "placeholder":
            raise (LackingError if self.nesting else UnsupportedError)(f"brograph has no kernel for {node.target}")
        old, new = arguments[:2]
        value = self.mutated[target] = bg.broadcast_to(new.astype(old.dtype), old.shape)
        return value

    def _converted(self, node: Node, values: Any, fakes: Any) -> Any:
        op, refusal = node.target, None
        if (converter := converter_for(op)) is not None:
            call = _Call(self, node, by_schema(op, *fakes)[0])
            arguments, options = by_schema(op, *values)
            try:
                return converter(call, call.stretchable(arguments), options)
            except UnsupportedError:
                raise
            except _REFUSALS as error:
                refusal = error
        if self.nesting < _MAX_NESTING and (module := self.interpreter.decompositions.graph(op, *fakes)) is not None:
            leaves, structure = pytree.tree_flatten(fakes)
            operands = [
                each for each, leaf in zip(structure.flatten_up_to(values), leaves, strict=True) if is_traced(leaf)
            ]
            with contextlib.suppress(LackingError):
                frame = Frame(self.interpreter, module, self.nesting + 1)
                frame.is_body = self.is_body
                return frame.run(operands)
        raise refusal or LackingError(str(op))

    def _conformed(self, fake: Any, value: Any) -> Any:
        """`value` in the dtypes of `fake`, whose new symbols get their values from it."""
        if isinstance(fake, tuple | list):
            several = value if isinstance(value, tuple | list) else [value]
            return [self._conformed(*pair) for pair in zip(fake, several, strict=True)]
        if isinstance(value, tuple | list) and len(value) == 1:
            [value] = value
        if value is None:
            return None
        if not isinstance(fake, torch.Tensor):
            self.lengths.learn(fake, value)
            return value
        if value.ndim != fake.ndim:
            raise ValueError(f"its result has {value.ndim} axes here, and {fake.ndim} in PyTorch")
        for length, ours in zip(fake.shape, value.shape, strict=True):
            if type(length) is int and type(ours) is int and length != ours:
                raise ValueError(f"its result has the shape {value.shape} here, and {tuple(fake.shape)} in PyTorch")
            self.lengths.learn(length, ours)
        return value.astype(memory.DTYPES[fake.dtype])


def _reads_data(op: Any) -> bool:
    return op in (aten._local_scalar_dense.default, aten.item.default)


def has_effect(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random or node.target is _WITH_EFFECTS or node.meta.get("val") is None


def name_of(node: Node) -> str:
    return str(node.args[1] if node.target is _WITH_EFFECTS else node.target)


class _Call:
    """A `registry.Call`."""

    def __init__(self, frame: Frame, node: Node, fakes: Sequence[Any]) -> None:
        self._frame, self._node, self._interpreter = frame, node, frame.interpreter
        self.fakes, self.fake = fakes, node.meta.get("val")

    @property
    def _first(self) -> torch.Tensor:
        return next(each for each in pytree.tree_leaves(self.fake) if each is not None)

    @property
    def dtype(self) -> Any:
        return self.dtype_of(self._first.dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.shape_of(self._first)

    def shape_of(self, fake: torch.Tensor) -> tuple[Any, ...]:
        return tuple(map(self._frame.lengths.of, fake.shape))

    def length_of(self, length: Any) -> Any:
        return self._frame.lengths.of(length)

    def dtype_of(self, dtype: torch.dtype) -> Any:
        if dtype not in memory.DTYPES:
            raise TypeError(f"brograph has no {dtype}")
        return memory.DTYPES[dtype]

    def hint(self, length: Any) -> int:
        return hint(length)

    def stretchable(self, arguments: list[Any]) -> list[Any]:
        """A symbolic length that PyTorch has broadcast is 1, as its guards say."""
        op = self._node.target
        if torch.Tag.pointwise not in getattr(op, "tags", ()) and op is not aten.expand.default:
            return arguments

        def as_one(value: Any, fake: Any) -> Any:
            if not isinstance(fake, torch.Tensor) or all(type(length) is int for length in value.shape):
                return value
            wanted = self._first.shape[self._first.ndim - fake.ndim :]
            ones = [hint(old) == 1 != hint(new) for old, new in zip(fake.shape, wanted, strict=True)]
            return value.reshape([1 if is_one else length for is_one, length in zip(ones, value.shape, strict=True)])

        return list(map(as_one, arguments, self.fakes))

    def checked(self, value: bg.Tensor, valid: bg.Tensor, problem: str, limit: Any = 0) -> bg.Tensor:
        value, valid = bg.broadcast_arrays(value.astype(bg.int64), valid)
        return bg.Tensor(check(value._node, valid._node, message=labelled(problem), limit=as_length("", "", limit)))

    def keep(self, value: bg.Tensor) -> None:
        if self._frame.is_body:
            raise NotImplementedError("a branch or a loop cannot hold an assertion")
        self._interpreter.effects.append(value)

    def require(self, truth: Any, message: str) -> None:
        if isinstance(truth, torch.SymBool):
            self._frame.lengths.require(truth.node.expr, message)

    def key(self) -> bg.Tensor:
        if self._frame.is_body:
            raise NotImplementedError("a branch or a loop cannot draw random numbers")
        return self._interpreter.key()

    def storage(self) -> tuple[bg.Tensor, Any]:
        base = self._frame.bases[memory.storage_of(self.fakes[0])]
        fake = base.meta["val"]
        if (order := memory.memory_order(fake)) is None or fake.dtype != self.fakes[0].dtype:
            raise NotImplementedError("it reads the memory around an input that is not dense")
        line = bg.permute_dims(self._frame.values[base], order)
        return line.reshape((line.size,)), fake.storage_offset()

    def run(self, module: GraphModule, operands: Sequence[Any]) -> Any:
        return Frame(self._interpreter, module, self._frame.nesting + 1, is_body=True).run(operands)
