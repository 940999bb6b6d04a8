"""A graph's outputs as a program's, and how a call's arrays become tensors with PyTorch's strides and aliasing."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx import Node
from torch.fx.node import map_arg

import brograph as bg
from brograph.torch import memory
from brograph.torch.decompositions import is_mutating
from brograph.torch.errors import UnsupportedError
from brograph.torch.interpreter import Frame
from brograph.torch.lengths import SCALAR_DTYPES, SYMBOLIC


class _Made(NamedTuple):
    """What a call's outputs are made from."""

    tensors: list[Any]
    arguments: Sequence[Any]
    # Those that outputs are views of.
    wholes: list[torch.Tensor]


_Maker: TypeAlias = Callable[[_Made], Any]


class Results:
    def __init__(self) -> None:
        # What the program computes, while it is being traced.
        self.values: list[bg.Tensor] = []
        self._wholes: list[_Maker] = []
        self._makers: list[_Maker] = []

    def __call__(self, arrays: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        made = _Made([getattr(array, "tensor", None) for array in arrays], arguments, [])
        made.wholes.extend([make(made) for make in self._wholes])
        return [make(made) for make in self._makers]

    def compute(self, value: bg.Tensor) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def add_outputs(self, frame: Frame, outputs: Sequence[Any]) -> None:
        """Those that share memory in PyTorch do here, with each other and with the inputs."""
        bases = [_base_of(frame, each) for each in outputs]
        sharing = Counter(bases)
        made: dict[Node, _Maker] = {
            node: lambda made, number=number: made.arguments[number]  # type: ignore[misc]
            for number, node in enumerate(frame.placeholders)
        }
        for output, base in zip(outputs, bases, strict=True):
            fake = output.meta.get("val") if isinstance(output, Node) else None
            if base is None or (base not in made and sharing[base] == 1 and memory.memory_order(fake) is not None):
                self._makers.append(self._by_value(frame, output, fake))
                continue
            if base not in made:
                made[base] = self._whole(frame, base)
            self._makers.append(self._view(frame, output, base, made[base]))

    def _whole(self, frame: Frame, base: Node) -> _Maker:
        number = len(self._wholes)
        self._wholes.append(self._by_value(frame, base, base.meta["val"]))
        return lambda made: made.wholes[number]

    def add_gradients(self, frame: Frame, outputs: Sequence[Any], likes: Sequence[Any]) -> None:
        """Each has memory of its own, laid out as its input is, which lets autograd keep it with no copy.

        They are computed in the graph's order, in which each uses up what it needs while that is recent.
        """
        places = {node: number for number, node in enumerate(frame.module.graph.nodes)}
        makers = {}
        for number in sorted(range(len(outputs)), key=lambda each: places.get(outputs[each], -1)):
            output, like = outputs[number], likes[number] if number < len(likes) else None
            fake = output.meta.get("val") if isinstance(output, Node) else None
            fits = isinstance(like, torch.Tensor) and isinstance(fake, torch.Tensor) and like.ndim == fake.ndim
            makers[number] = self._by_value(frame, output, like if fits else fake)
        self._makers += [makers[number] for number in range(len(outputs))]

    def _by_value(self, frame: Frame, output: Any, fake: Any) -> _Maker:
        value = frame.values[output] if isinstance(output, Node) else output
        if isinstance(fake, SYMBOLIC):
            place = self.compute(bg.asarray(value, dtype=SCALAR_DTYPES[type(fake)]))
            return lambda made: made.tensors[place].item()
        if not isinstance(value, bg.Tensor):
            return lambda _: value
        order = memory.memory_order(fake)
        place, axes = self.compute(bg.permute_dims(value, order or range(fake.ndim))), memory.inverse(order or ())
        if order is not None and all(type(each) is int for each in (*fake.shape, *fake.stride())):
            shape, strides = tuple(fake.shape), fake.stride()
            if strides != torch._prims_common.make_contiguous_strides_for(shape):
                return lambda made: made.tensors[place].as_strided_(shape, strides)
        elif axes != sorted(axes):
            # In place, since autograd would not let a view be written to.
            return lambda made: (t := made.tensors[place]).as_strided_(*_geometry(t.permute(axes)))
        return lambda made: made.tensors[place]

    def _view(self, frame: Frame, node: Node, base: Node, make_base: _Maker) -> _Maker:
        """PyTorch repeats the ops that led from `base`, which costs nothing and gives its own strides and offset."""
        if node is base:
            return make_base
        source, *others = node.args
        if not isinstance(source, Node) or _base_of(frame, source) is not base:
            raise UnsupportedError(f"brograph cannot return a result of {node.target} that shares memory")
        make_source, op = self._view(frame, source, base, make_base), node.target
        if is_mutating(op):
            return make_source
        numbers = {each: self._by_value(frame, each, each.meta["val"]) for each in node.all_input_nodes[1:]}

        def make(made: _Made) -> Any:
            arguments, options = map_arg((others, node.kwargs), lambda each: numbers[each](made))
            return op(make_source(made), *arguments, **options)

        return make


def _geometry(tensor: torch.Tensor) -> tuple[Any, Any]:
    return tensor.shape, tensor.stride()


def _base_of(frame: Frame, output: Any) -> Node | None:
    """The node whose memory it lies in. All the parts of a split have the same."""
    fake = output.meta.get("val") if isinstance(output, Node) else None
    fake = fake[0] if isinstance(fake, list | tuple) and fake else fake
    return frame.bases.get(memory.storage_of(fake)) if isinstance(fake, torch.Tensor) else None
