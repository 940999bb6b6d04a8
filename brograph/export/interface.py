"""What a model looks like from C: its lengths and arrays, under names that C and C++ accept."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from brograph.formats.bgx.manifest import Manifest, restore_tree
from brograph.ir import lengths
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.runtime.plan import Plan
from brograph.tensor import trees
from brograph.tensor.capture import unique_name
from brograph.tensor.spec import shape_of, symbols_in

FUNCTIONS = ("open", "close", "set_threads", "output_shapes", "run", "get_states", "reset")
# Each status, in the order of their numbers, and what it means.
STATUSES = {
    "OK": "The call succeeded.",
    "BAD_ARGUMENT": "A pointer, length or count is wrong. Nothing was computed.",
    "BAD_VALUE": "An input or state holds a value that an op refuses, such as an index out of range.",
    "BAD_WEIGHTS": "The file of weights cannot be read, is not the one exported with this code, or has changed.",
    "BAD_STATE": "An earlier call failed while writing the state, which must be reset.",
    "NO_MEMORY": "An allocation failed.",
    "WRONG_CPU": "This CPU lacks instructions that the code needs.",
}
MESSAGE_BYTES = 512

# The keywords of C and C++, and the lower-case macros of their compilers and common headers.
_RESERVED = re.compile(
    r"alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|class|co_await|co_return|co_yield|"
    r"compl|complex|concept|const|const_cast|consteval|constexpr|constinit|continue|decltype|default|delete|do|double|"
    r"dynamic_cast|else|enum|errno|explicit|export|extern|false|float|for|friend|goto|if|imaginary|inline|int|linux|"
    r"long|mutable|namespace|new|noexcept|noreturn|not|not_eq|nullptr|operator|or|or_eq|private|protected|public|"
    r"register|reinterpret_cast|requires|restrict|return|short|signed|sizeof|static|static_assert|static_cast|stderr|"
    r"stdin|stdout|struct|switch|template|this|thread_local|throw|true|try|typedef|typeid|typename|typeof|"
    r"typeof_unqual|union|unix|unsigned|using|virtual|void|volatile|while|xor|xor_eq|"
    # Types, and what looks like a macro. A single capital is a usual name for an input.
    r"\w+_t|I|[A-Z][A-Z0-9_]{2,}"
)


class Field(NamedTuple):
    """An array, or a symbolic length, which has no dtype."""

    name: str
    identifier: str
    shape: Shape = ()
    dtype: DType | None = None
    # Whether it is an output whose size only the run finds, and which the run therefore allocates.
    is_measured: bool = False

    @property
    def elements(self) -> Length:
        return lengths.product(self.shape)

    @property
    def bytes(self) -> Length:
        assert self.dtype is not None
        return self.elements * self.dtype.itemsize


class Interface(NamedTuple):
    prefix: str
    lengths: list[Field]
    inputs: list[Field]
    outputs: list[Field]
    # Those that a call writes. The others have become weights.
    states: list[Field]
    # The numbers of those that the system fills at each call.
    drawn: list[int]

    @classmethod
    def of(cls, manifest: Manifest, plan: Plan, prefix: str) -> "Interface":
        inputs, results = (trees.leaves(restore_tree(tree)) for tree in (manifest.parameters, manifest.results))
        keys = {state.number: state.key for state in manifest.states}
        pairs = list(zip(results, plan.outputs, strict=False))
        outputs = _fields((spec.name, each.shape, each.dtype) for spec, each in pairs)
        return cls(
            prefix,
            _fields((name, (), None) for name in symbols_in(inputs)),
            _fields((spec.name, shape_of(spec), spec.dtype) for spec in inputs),
            [
                field._replace(is_measured=each.place is not None)
                for field, (_, each) in zip(outputs, pairs, strict=True)
            ],
            _fields((keys[number], value.shape, value.dtype) for number, value in enumerate(manifest.written)),
            [state.number for state in manifest.states if state.is_entropy and state.number < len(manifest.written)],
        )


def identifier(name: str) -> str:
    """`name`, changed as little as it takes for C and C++ to accept it."""
    word = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    word = word if word[:1].isalpha() else f"x{word}"
    return f"{word}_" if _RESERVED.fullmatch(word) else word


def _fields(values: Iterable[tuple[str, Shape, DType | None]]) -> list[Field]:
    listed = list(values)
    # A name that is valid as it is keeps its spelling, whatever the others turn into.
    valid = {name for name, _, _ in listed if identifier(name) == name}
    taken = set(valid)
    return [
        Field(name, name if name in valid else unique_name(identifier(name), taken), shape, dtype)
        for name, shape, dtype in listed
    ]
