"""Traces a graph that AOTAutograd gives into one of brograph's. Inference and training share this."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import GraphModule, Node

import brograph as bg
from brograph.ir.buffer import Buffer
from brograph.ir.graph import Graph
from brograph.ir.lengths import typically
from brograph.runtime.executable import Executable
from brograph.system.heap import release_freed_memory
from brograph.system.recent import Recent
from brograph.tensor import encoding
from brograph.torch import memory
from brograph.torch.interpreter import Frame, Interpreter
from brograph.torch.signature import Signature
from brograph.torch.threads import threads
from brograph.transforms.tracing import trace

_KEPT_LENGTHS = 512


class Settings(NamedTuple):
    # brograph's, as they were when `torch.compile`'s function was first called.
    options: Mapping[str, Any]
    freeze: bool
    threads: int | None


class Loaded:
    """An executable, with what is kept for each set of lengths."""

    def __init__(self, executable: Executable, settings: Settings) -> None:
        self.executable, self._threads = executable, settings.threads
        self._bound: Recent[Any] = Recent(_KEPT_LENGTHS)
        code = getattr(getattr(executable, "inner", executable), "code", None)
        self._is_divisible = code is not None and code.is_divisible

    def bound(self, symbols: tuple[tuple[str, int], ...]) -> Any:
        return self._bound.get(symbols) or self._bound.put(
            symbols, self.executable.bind(dict(symbols), memory.allocate)
        )

    def threads(self) -> int:
        return threads(self._threads) if self._is_divisible else 1


class Translation:
    """`follow` is given a frame whose placeholders have their values, and returns the program's outputs."""

    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[Node],
        weights: Collection[int],
        settings: Settings,
        follow: Callable[[Frame, Signature], list[bg.Tensor]],
    ) -> None:
        self.signature, self.settings, self.draws = Signature(inputs, weights), settings, False
        fake_mode = detect_fake_mode([node.meta.get("val") for node in inputs]) or FakeTensorMode()

        def draw_key() -> bg.Tensor:
            self.draws = True
            return tensors[self.signature.first_argument - 1]

        interpreter = Interpreter(fake_mode, draw_key, may_fall_back=True)
        nodes = self.signature.placeholders(interpreter.lengths)
        tensors, frame = list(map(bg.Tensor, nodes)), Frame(interpreter, module)

        def call() -> list[bg.Tensor]:
            self.signature.give(frame, tensors)
            return follow(frame, self.signature)

        typical = tuple(self.signature.typical.items())
        with unset_fake_temporarily(), bg.options(**settings.options), typically(typical):
            traced, _ = trace(call, nodes)
        self._constants = traced.constants
        self.graph = _with_weights(replace(traced.graph, typical=typical), len(nodes), len(self.signature.weights))
        for op, circumstances in interpreter.lacking.items():
            warnings.warn(f"brograph has no kernel for {op}{circumstances}, so it runs in PyTorch", stacklevel=2)

    def load(self, weights: Sequence[Buffer]) -> Loaded:
        with bg.options(**self.settings.options):
            executable = encoding.build(self.graph, [*weights, *self._constants], specialise=True)
        release_freed_memory()
        return Loaded(executable, self.settings)


def _with_weights(graph: Graph, inputs: int, count: int) -> Graph:
    """Marks the last `count` of the first `inputs` as weights."""
    marked = {
        node: node.primitive.make((), node.attributes._replace(weight=True), node.source)
        for node in graph.inputs[inputs - count : inputs]
    }
    if not marked:
        return graph
    rewritten = graph.rewritten(lambda node: marked.get(node, node))
    return replace(rewritten, inputs=tuple(marked.get(node, node) for node in graph.inputs))
