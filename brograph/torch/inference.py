"""A graph with no backward pass, as one program."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

import brograph as bg
from brograph.torch import memory
from brograph.torch.errors import as_in_pytorch
from brograph.torch.interpreter import Frame
from brograph.torch.results import Results
from brograph.torch.signature import Signature
from brograph.torch.translation import Settings, Translation
from brograph.torch.weights import ByWeights


class Inference:
    """`parameters` numbers the inputs that are a module's parameters and buffers."""

    # AOTAutograd then passes the arguments as one list.
    _boxed_call = True

    def __init__(self, module: GraphModule, parameters: Collection[int], settings: Settings) -> None:
        inputs = list(module.graph.find_nodes(op="placeholder"))
        written = {
            node.args[0] for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        }
        fixed = [n for n in parameters if inputs[n] not in written and _is_static(inputs[n].meta.get("val"))]
        self._results = Results()
        # For each input that the graph writes to, its place among the arguments and among the outputs.
        self._writes: dict[int, int] = {}

        def follow(frame: Frame, signature: Signature) -> list[bg.Tensor]:
            frame.evaluate(module.graph.nodes)
            self._results.add_outputs(frame, frame.outputs)
            for node, value in frame.mutated.items():
                number = inputs.index(node)
                place = self._results.compute(signature.in_memory_order(number, value))
                self._writes[signature.arguments.index(number)] = place
            values, self._results.values = self._results.values, []
            return values + frame.interpreter.effects

        self._translation = translation = Translation(
            module, inputs, fixed if settings.freeze else (), settings, follow
        )
        self._signature = signature = translation.signature
        updates = {output: signature.first_argument + argument for argument, output in self._writes.items()}
        translation.graph = replace(translation.graph, updates=updates)
        self._loaded = ByWeights(translation.load)

    def __call__(self, values: list[Any]) -> list[Any]:
        signature = self._signature
        weights = [values[number] for number in signature.weights]
        loaded = self._loaded.get(weights, lambda: signature.dense(values, signature.weights))
        dense = signature.dense(values, signature.arguments)
        arrays = [*signature.leading(self._translation.draws), *map(memory.borrowed, dense)]
        try:
            outputs = loaded.bound(signature.symbols(values)).run(arrays, loaded.threads())
        except (IndexError, ValueError) as error:
            raise as_in_pytorch(error) from None
        for place in self._writes:
            given = values[number := signature.arguments[place]]
            if dense[place].data_ptr() != given.data_ptr():
                given.data.copy_(signature.as_given(number, dense[place]))
        return self._results(outputs, values)


def _is_static(fake: Any) -> bool:
    return isinstance(fake, torch.Tensor) and all(type(length) is int for length in fake.shape)
