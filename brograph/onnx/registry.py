"""The tables of converters.

A converter is a function whose parameters before `*` take a node's inputs and whose other parameters take its
attributes, by name. An attribute that a later opset turned into an input therefore needs no second converter. An input
arrives as a tensor, unless its parameter is annotated as one of the kinds below. A parameter named `call` gets the
`Call`. An input may be left out if its parameter has a default or admits None. Several outputs are returned as a tuple.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Protocol, TypeAlias, TypeVar, get_args

from brograph.onnx.graph import Graph, Node
from brograph.onnx.values import Array, OnnxValue

# An input whose values decide a shape comes as a flat list, or as one value. Any of them may be a symbolic length.
# What must be known while the graph is built, such as axes:
Numbers: TypeAlias = Annotated[Any, "numbers"]
Number: TypeAlias = Annotated[Any, "number"]
# Lengths, which are measured by the run if they depend on data:
Counts: TypeAlias = Annotated[Any, "counts"]
Count: TypeAlias = Annotated[Any, "count"]
# Values of any sign, which are 0-d tensors if they depend on data:
Scalars: TypeAlias = Annotated[Any, "scalars"]
Scalar: TypeAlias = Annotated[Any, "scalar"]
# An input as it is, for a converter that looks at whether it is known.
Raw: TypeAlias = Annotated[Any, "raw"]
# An attribute that is a list of integers, and may be left out.
Ints: TypeAlias = list[int] | None

Function = TypeVar("Function", bound=Callable[..., Any])


class DeclinedError(Exception):
    """A converter lacks this variant of its op. ONNX's function body or reference evaluator takes over."""


class ValueNeededError(ValueError):
    """A rank, an axis or the like depends on the value of a tensor that is being traced."""


class Call(Protocol):
    """What a converter can ask of the interpreter."""

    node: Node

    def wants(self, output: int) -> bool:
        """Whether anything reads that output."""

    def read(self, value: OnnxValue) -> Array:
        """The elements of `value`, computed now if they are not known. Raises `ValueNeededError` under tracing."""

    def scalars(self, value: OnnxValue) -> list[Any]:
        """The elements of `value`, as `Scalars` has them."""

    def reads(self) -> list[OnnxValue]:
        """Its inputs, and what its subgraphs use from the graph around them."""

    def run(self, graph: Graph, *inputs: OnnxValue) -> list[OnnxValue]:
        """The outputs of a subgraph."""


class Converter:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        self.parameters = list(parameters)
        self._mismatch = functools.lru_cache(maxsize=64)(self._find_mismatch)
        self.takes_call = "call" in parameters
        self._inputs = [each for each in parameters.values() if each.kind is not each.KEYWORD_ONLY]
        self.attribute_types = {
            name: type(each.default) if each.annotation is each.empty else each.annotation
            for name, each in parameters.items()
            if each.kind is each.KEYWORD_ONLY and name != "call" and not each.annotation is each.default is each.empty
        }

    def kind(self, position: int) -> Any:
        """The annotation of the parameter that takes an input."""
        return self._inputs[min(position, len(self._inputs) - 1)].annotation

    def mismatch(self, node: Node) -> str | None:
        """Why the node's inputs and attributes do not fit the parameters, if they do not."""
        return self._mismatch(tuple(map(bool, node.inputs)), tuple(node.attributes))

    def _find_mismatch(self, are_given: tuple[bool, ...], attributes: tuple[str, ...]) -> str | None:
        count = max((position + 1 for position, is_given in enumerate(are_given) if is_given), default=0)
        call = {"call": None} if self.takes_call else {}
        try:
            self._signature.bind(*range(count), **dict.fromkeys(attributes), **call)
        except TypeError as error:
            return str(error).replace("keyword argument", "attribute").replace("positional arguments", "inputs")
        for is_given, parameter in zip(are_given, self._inputs, strict=False):
            is_optional = parameter.default is not parameter.empty or type(None) in get_args(parameter.annotation)
            if not (is_given or is_optional or parameter.kind is parameter.VAR_POSITIONAL):
                return f"missing a required argument: {parameter.name!r}"
        return None


def given_inputs(node: Node) -> list[str]:
    """The names of the inputs, up to the last that is not left out."""
    count = max((position + 1 for position, name in enumerate(node.inputs) if name), default=0)
    return node.inputs[:count]


# By `Node.op`. A converter builds tensors. A folder takes NumPy arrays instead, and is tried first where every input is
# known. It raises `TypeError`, as a `Dim` does, if the answer depends on the value of a symbolic length.
CONVERTERS: dict[str, Converter] = {}
FOLDERS: dict[str, Converter] = {}


def _registers(tables: list[dict[str, Converter]], ops: tuple[str, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for table in tables:
            table.update(dict.fromkeys(ops, Converter(function)))
        return function

    return register


def converts(*ops: str) -> Callable[[Function], Function]:
    return _registers([CONVERTERS], ops)


def folds(*ops: str) -> Callable[[Function], Function]:
    return _registers([FOLDERS], ops)


def converts_and_folds(*ops: str) -> Callable[[Function], Function]:
    return _registers([CONVERTERS, FOLDERS], ops)
