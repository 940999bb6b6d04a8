"""AOTAutograd's joint graph as one program, which pauses between the forward and the backward pass.

Fusion and the choice of layouts then see both, and what is kept for the way back never leaves the program's arena.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node

import brograph as bg
from brograph.ir.primitives.custom import PAUSE, custom, result
from brograph.runtime.pauses import UNUSED, Paused
from brograph.tensor.spec import shape_of
from brograph.torch import memory
from brograph.torch.errors import UnsupportedError, as_in_pytorch
from brograph.torch.interpreter import Frame
from brograph.torch.results import Results
from brograph.torch.signature import Signature
from brograph.torch.translation import Settings, Translation

_numbers = itertools.count()
# By the number that its ticket holds. Autograd saves the ticket, and so decides how long a run may go on.
_runs: weakref.WeakValueDictionary[int, "_Run"] = weakref.WeakValueDictionary()


class _Run(np.ndarray[Any, Any]):
    """The memory of a ticket."""

    paused: Paused | None
    # The numbers among the call's arguments, which are no tensors and so are not saved with them.
    numbers: dict[int, Any]


def _is_tangent(node: Node) -> bool:
    return "tangent" in str(node.target)


def _forward_nodes(module: GraphModule, outputs: Sequence[Any]) -> set[Node]:
    """What the forward outputs need, with the writes and the checks that need no tangent."""
    late: set[Node] = set()
    for node in module.graph.nodes:
        if _is_tangent(node) if node.op == "placeholder" else not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    found = {each for each in outputs if isinstance(each, Node)}
    for node in reversed(module.graph.nodes):
        is_backward = node in late or "backward" in node.meta.get("partitioner_tag", "")
        is_marked = node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")
        if node.op == "call_function" and not is_backward and (is_marked or not node.users or node.is_impure()):
            found.add(node)
        if node in found:
            found.update(node.all_input_nodes)
    return found


def _paused(values: Sequence[bg.Tensor], specs: Sequence[bg.Spec]) -> list[bg.Tensor]:
    types = tuple((shape_of(spec), spec.dtype) for spec in specs)
    node = custom(*(each._node for each in values), label="backward", function=PAUSE, results=types)
    return [bg.Tensor(result(node, position=position)) for position in range(len(types))]


class Training:
    """The first `count` outputs of `joint` are those of the forward pass, and the others are gradients."""

    def __init__(self, joint: GraphModule, count: int, settings: Settings) -> None:
        placeholders = joint.graph.find_nodes(op="placeholder")
        self._primals = [node for node in placeholders if not _is_tangent(node)]
        self._tangents = [node for node in placeholders if _is_tangent(node)]
        self._outputs = joint.graph.output_node().args[0]
        self._count, self._early, self._late = count, Results(), Results()
        # For each input that the forward pass writes to, where its new value is.
        self._writes: dict[int, int] = {}
        self._translation = Translation(joint, self._primals, (), settings, self._follow)
        self._signature = signature = self._translation.signature
        self._loaded = self._translation.load([])
        executable: Any = self._loaded.executable
        read = sorted(number - signature.first_argument for number in executable.late_inputs())
        # The arguments that the backward pass reads again.
        self._reread = [signature.arguments[place] for place in read if place >= 0]
        self._saved = [number for number in self._reread if isinstance(self._primals[number].meta["val"], torch.Tensor)]

    def _follow(self, frame: Frame, signature: Signature) -> list[bg.Tensor]:
        nodes, outputs, interpreter = frame.module.graph.nodes, self._outputs, frame.interpreter
        forward = _forward_nodes(frame.module, outputs[: self._count])
        frame.evaluate(node for node in nodes if node in forward)
        self._early.add_outputs(frame, outputs[: self._count])
        for node, value in frame.mutated.items():
            self._writes[self._primals.index(node)] = self._early.compute(value)
        fakes = [node.meta["val"] for node in self._tangents]
        specs = [bg.Spec(tuple(map(frame.lengths.of, fake.shape)), memory.DTYPES[fake.dtype]) for fake in fakes]
        early = self._early.values + interpreter.take_effects()
        interpreter.token, *tangents = _paused(early, [bg.Spec((), bg.int64), *specs])
        # As the first output, it has the pause run before any work that only the gradients need.
        self._late.compute(interpreter.token)
        for node, tangent in zip(self._tangents, tangents, strict=True):
            frame.give(node, tangent)
        frame.mutated.clear()
        frame.evaluate(node for node in nodes if node not in forward)
        if frame.mutated:
            raise UnsupportedError("brograph cannot write to an input in the backward pass")
        self._late.add_gradients(frame, outputs[self._count :], [node.meta.get("val") for node in self._primals])
        values, self._early.values, self._late.values = self._late.values, [], []
        return values + interpreter.effects

    def forward(self, values: list[Any]) -> list[Any]:
        signature, loaded = self._signature, self._loaded
        # One that is about to be overwritten is saved as it is now.
        saved = [values[number].clone() if number in self._writes else values[number] for number in self._saved]
        dense, leading = signature.dense(values, signature.arguments), signature.leading(self._translation.draws)
        try:
            bound = loaded.bound(signature.symbols(values))
            paused = bound.begin([*leading, *map(memory.borrowed, dense)], loaded.threads())
        except (IndexError, ValueError) as error:
            raise as_in_pytorch(error) from None
        for number, place in self._writes.items():
            values[number].data.copy_(paused.values[place].tensor)
        outputs, paused.values = self._early(paused.values, values), []
        run = np.array([next(_numbers), leading[-1]], np.int64).view(_Run)
        run.paused, run.numbers = paused, {n: values[n] for n in self._reread if n not in self._saved}
        _runs[int(run[0])] = run
        return [*outputs, torch.from_numpy(run), *saved]

    def backward(self, values: list[Any]) -> list[Any]:
        signature, (ticket, *others) = self._signature, values
        number, key = ticket.tolist()
        run = _runs.get(number)
        if run is None or (paused := run.paused) is None:
            raise RuntimeError(
                "brograph no longer has what the forward pass kept: a backward pass has used it up without "
                "retain_graph=True, or a saved_tensors_hooks has copied its tensors and dropped the originals"
            )
        arguments: Any = dict(zip(self._saved, others, strict=False)) | run.numbers
        dense = dict(zip(self._reread, signature.dense(arguments, self._reread), strict=True))
        arrays = [*signature.leading(draws=False)[:-1], np.array(key, np.int64)]
        arrays += [memory.borrowed(dense[each]) if each in dense else UNUSED for each in signature.arguments]
        # An empty cotangent may come as None.
        zero, tangents = np.zeros((), np.int64), others[len(self._saved) :]
        given = [zero, *(zero if each is None else memory.owned(each) for each in tangents)]
        again = torch._C._autograd._get_current_graph_task_keep_graph()
        run.paused = paused if again else None
        try:
            return self._late(paused.resume(arrays, given, self._loaded.threads(), again), ())
        except (IndexError, ValueError) as error:
            raise as_in_pytorch(error) from None

    def stand_ins(self) -> tuple[GraphModule, GraphModule]:
        """Two graphs of the types of `forward` and `backward`, from which AOTAutograd learns what to save."""
        ticket = torch.empty(2, dtype=torch.int64, device="cpu")
        fakes = [node.meta.get("val") for node in self._primals]
        saved = [ticket, *(fakes[number] for number in self._saved)]
        outputs = [each.meta.get("val") if isinstance(each, Node) else each for each in self._outputs]
        tangents = [node.meta["val"] for node in self._tangents]
        return (
            _stand_in(self.forward, {"primals": fakes}, [*outputs[: self._count], *saved]),
            _stand_in(self.backward, {"saved": saved, "tangents": tangents}, outputs[self._count :]),
        )


def _stand_in(function: Callable[..., Any], inputs: dict[str, list[Any]], outputs: Sequence[Any]) -> GraphModule:
    graph = Graph()

    def typed(node: Node, fake: Any) -> Node:
        node.meta["val"] = fake
        return node

    def run(*values: Any) -> Any:
        return function(list(values))

    given = [typed(graph.placeholder(f"{name}_{n}"), fake) for name in inputs for n, fake in enumerate(inputs[name])]
    called = graph.call_function(run, tuple(given))
    graph.output(
        [
            None if fake is None else typed(graph.call_function(operator.getitem, (called, number)), fake)
            for number, fake in enumerate(outputs)
        ]
    )
    module = GraphModule(torch.nn.Module(), graph)
    # AOTAutograd deep-copies the module, which would copy the object of a method.
    module.meta["brograph"] = lambda values: function(values)
    return module
