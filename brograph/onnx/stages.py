"""Runs a model whose shapes depend on data, as several programs.

A program ends before a node that needs a tensor's value. That node runs by itself, and its outputs enter the next
program. A length of what enters is fixed at first, and symbolic once it has been seen to change.
"""

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

import brograph as bg
from brograph.onnx.graph import Graph
from brograph.onnx.halves import rounded
from brograph.onnx.interpreter import run_node
from brograph.onnx.registry import ValueNeededError
from brograph.onnx.values import Known, OnnxValue, as_tensor, named_lengths
from brograph.system.recent import Recent

# What has entered so far: the position of each node that ran by itself (-1 for the model's inputs), and its outputs.
History: TypeAlias = tuple[tuple[int, tuple[bg.Spec, ...]], ...]

# Each stage is traced from the start of the graph, so there must not be many.
_MOST_STAGES = 32
_REMEMBERED = 256


@dataclass
class _Stage:
    # The position of the node that it ends before.
    end: int = 0
    # The names that it reads, the types of the tensors that live on after it, and the known values that do.
    inputs: list[str] = field(default_factory=list)
    carried: dict[str, bg.Spec] = field(default_factory=dict)
    known: dict[str, Known] = field(default_factory=dict)
    program: bg.Program | None = None


# Remembered in place of a stage that cannot be compiled.
_FAILED = _Stage()


class Stages:
    def __init__(self, graph: Graph, warned: set[str]) -> None:
        self._graph, self._warned = graph, warned
        self._weights = {id(each) for each in graph.constants.values()}
        self._stages: Recent[_Stage] = Recent(_REMEMBERED)
        # By name and axis: the only length seen there, or None if there have been several.
        self._lengths: dict[tuple[str, int], int | None] = {}

    def run(self, inputs: Iterable[bg.Tensor]) -> tuple[bg.Tensor, ...] | None:
        """The outputs for realized inputs, or None if the model cannot be cut into programs."""
        graph, options = self._graph, bg.get_options()
        entering = dict(zip(graph.inputs, inputs, strict=True))
        values: ChainMap[str, OnnxValue] = ChainMap(dict(entering), graph.constants)
        symbols: dict[int, str] = {}
        history: History = ()
        stage = _Stage(end=-1)
        for _ in range(_MOST_STAGES):
            history += ((stage.end, tuple(self._spec(name, each, symbols) for name, each in entering.items())),)
            key = history, options["eager"], options["target"]
            stage = self._stages.use(key) or self._stages.put(key, self._compiled(history, stage, [*symbols.values()]))
            if stage is _FAILED:
                return None
            if stage.program is not None:
                # An empty array takes the symbolic lengths in, whether or not a tensor has them.
                values.update(stage.program(np.zeros((0, *symbols), bool), [values[name] for name in stage.inputs]))
            values.update(stage.known)
            if stage.end == len(graph.nodes):
                return bg.realize(tuple(as_tensor(rounded(values[name])) for name in graph.outputs))
            node = graph.nodes[stage.end]
            run_node(graph, node, values, self._warned)
            entering = {name: as_tensor(rounded(values[name])) for name in node.outputs if name}
            if not all(isinstance(each, bg.Tensor) for each in entering.values()):
                return None
            values.update(bg.realize(entering))
        return None

    def _spec(self, name: str, tensor: bg.Tensor, symbols: dict[int, str]) -> bg.Spec:
        shape: list[int | str] = list(tensor.shape)
        for axis, length in enumerate(tensor.shape):
            # A length of 1 may broadcast and one of 0 may be special, so both stay fixed.
            if length > 1 and self._lengths.setdefault((name, axis), length) != length:
                self._lengths[name, axis] = None
                shape[axis] = symbols.setdefault(length, f"n{len(symbols)}")
        return bg.Spec(shape, tensor.dtype, name)

    def _compiled(self, history: History, previous: _Stage, symbols: list[str]) -> _Stage:
        position, entering = history[-1]
        specs = {name: spec for name, spec in previous.carried.items() if name not in self._last_reads(position)}
        specs |= {str(spec.name): spec for spec in entering}
        stage = _Stage(inputs=list(specs))
        unnamed = [bg.Spec(spec.shape, spec.dtype) for spec in specs.values()]
        try:
            trace = functools.partial(self._trace, stage, history, symbols)
            program = bg.compile(trace, bg.Spec((0, *symbols), bg.bool), unnamed)
        except (ValueError, TypeError):
            return _FAILED
        stage.program = program if program.outputs else None
        return stage

    def _last_reads(self, position: int) -> list[str]:
        return self._graph.last_reads[self._graph.nodes[position]] if position >= 0 else []

    def _trace(
        self, stage: _Stage, history: History, symbols: list[str], lengths: bg.Tensor, inputs: list[bg.Tensor]
    ) -> dict[str, bg.Tensor]:
        """Fills in `stage`. The nodes of earlier stages are traced too, for their shapes, but nothing uses them."""
        graph, entries = self._graph, dict(history)
        dims = dict(zip(symbols, lengths.shape[1:], strict=True))
        values: ChainMap[str, OnnxValue] = ChainMap({}, graph.constants)
        given: dict[str, bg.Tensor] = {}
        stage.end = len(graph.nodes)
        for position in range(-1, len(graph.nodes)):
            if position not in entries:
                try:
                    run_node(graph, graph.nodes[position], values, self._warned)
                except ValueNeededError:
                    stage.end = position
                    break
                continue
            for name in self._last_reads(position):
                values.maps[0].pop(name, None)
            shapes = {name: (each.shape, each.dtype) for name, each in self._computed(values.maps[0]).items()}
            shapes |= {str(s.name): (tuple(map(dims.get, s.shape, s.shape)), s.dtype) for s in entries[position]}
            if position == history[-1][0]:
                # A slice that drops nothing tells the compiler what a carried length is in terms of the symbols.
                pairs = zip(stage.inputs, inputs, strict=True)
                given = {name: each[(*map(slice, shapes[name][0]), ...)] for name, each in pairs}
                values.update(given)
            else:
                # Made from an input, so that they cannot be mistaken for constants and read.
                values.update(
                    {name: bg.full(shape, lengths.any(), dtype=dtype) for name, (shape, dtype) in shapes.items()}
                )

        live = values.maps[0]
        carried = self._computed(live)
        for name, tensor in carried.items():
            stage.carried[name] = bg.Spec(named_lengths(tensor.shape), tensor.dtype)
        results = {name: tensor for name, tensor in carried.items() if tensor is not given.get(name)}
        for name in graph.outputs if stage.end == len(graph.nodes) else graph.nodes[stage.end].reads:
            if name in live and name not in carried:
                if isinstance(live[name], Known) and live[name].is_symbolic:
                    results[name] = live[name].tensor
                else:
                    stage.known[name] = live[name]
        return results

    def _computed(self, live: Mapping[str, OnnxValue]) -> dict[str, bg.Tensor]:
        if any(isinstance(each, list) for each in live.values()):
            raise TypeError("a sequence cannot pass from one program to the next")
        tensors = {name: rounded(each) for name, each in live.items() if isinstance(rounded(each), bg.Tensor)}
        return {name: each for name, each in tensors.items() if id(each) not in self._weights}
