"""The node, and the record that holds a primitive's rules."""

import contextlib
import enum
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape, Sym, product

Array: TypeAlias = np.ndarray[Any, Any]
Scalar: TypeAlias = bool | int | float | Sym
Operand: TypeAlias = "Node | Scalar"
# A file and a line, or else a label and 0.
Source: TypeAlias = tuple[str, int]
# One for each operand or result. None stands for zeros.
Gradients: TypeAlias = Sequence["Node | None"]


class Kind(enum.Enum):
    """How a primitive takes part in fusion."""

    LEAF = "a buffer that comes from outside"
    GENERATED = "computed from its position alone"
    ELEMENTWISE = "computed from the same position of operands of its own shape"
    VIEW = "reads its operands at other positions"
    REDUCTION = "combines along axes, which stay with length 1"
    UPDATE = "its first operand with some elements replaced, which is done in place"
    KERNEL = "has a kernel template of its own"
    COMPOSITE = "stands for other primitives, and is replaced by them before fusion"
    EAGER = "is never fused: it runs its NumPy reference or, if it is a loop, its body"


class WeightUse(enum.Enum):
    """What a kernel does with a weight, and so what is worth computing of one beforehand."""

    WHOLE = "reads every operand from memory, so a view would be copied at each call"
    PACKED = "packs its second operand once, if that is a whole weight"
    ENCODED = "needs its second operand in a format of its own, however large that is"


class NoAttributes(NamedTuple):
    pass


class Float(float):
    """A float attribute. It compares by bits, so that -0.0 is not 0.0 and NaN is itself."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, float) and self.hex() == other.hex()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.hex())


class Backward(NamedTuple):
    """What a gradient rule is given about one node. It must not look inside `result`, which may have been realized."""

    # One for each result, and not all None.
    cotangents: Gradients
    result: "Node"
    operands: tuple["Node", ...]
    attributes: Any
    # Which operands need a cotangent.
    wanted: tuple[bool, ...]

    @property
    def cotangent(self) -> "Node":
        """That of the only result."""
        (only,) = self.cotangents
        assert only is not None
        return only


class Forward(NamedTuple):
    """What a tangent rule is given about one node."""

    # One for each operand, and not all None.
    tangents: Gradients
    operands: tuple["Node", ...]
    attributes: Any


class Batch(NamedTuple):
    """What a batching rule is given: a node for one example, and its operands for all of them."""

    node: "Node"
    # At least one has a further first axis, of `size` examples. The others are the same for each.
    operands: tuple["Node", ...]
    size: Length

    @property
    def attributes(self) -> Any:
        return self.node.attributes

    @property
    def is_batched(self) -> list[bool]:
        return [new.ndim > old.ndim for new, old in zip(self.operands, self.node.operands, strict=True)]

    @property
    def shape(self) -> Shape:
        """That of the batched result."""
        return (self.size, *self.node.shape)

    def all_batched(self) -> tuple["Node", ...]:
        pairs = zip(self.operands, self.is_batched, strict=True)
        return tuple(operand if is_batched else repeated(operand, self.size) for operand, is_batched in pairs)


@dataclass(frozen=True, eq=False)
class Primitive:
    """Everything that the compiler knows about one operation. Calling it makes a node."""

    name: str
    kind: Kind
    # (attributes, *operand nodes) -> (shape, dtype). Raises if the operands do not fit.
    infer: Callable[..., tuple[Shape, DType]]
    # (attributes with their lengths bound, *arrays) -> array. A composite without one runs its decomposition.
    reference: Callable[..., Any] | None
    attributes: type[Any] = NoAttributes
    # (draw) -> example nodes, where draw(shape, dtype="float32", low=-2, high=2) makes an operand.
    samples: Callable[[Any], Sequence["Node"]] | None = None
    # (attributes, *operand nodes) -> the same value from other primitives.
    decompose: Callable[..., "Node"] | None = None
    # Roughly the vector instructions for one element. Fusion recomputes only what is cheap.
    cost: int = 1
    # The cotangent of each operand that is wanted, in that operand's shape and dtype. A composite without a rule is
    # differentiated through its decomposition, and a primitive that gives no floats needs none.
    gradient: Callable[[Backward], Gradients] | None = None
    # The tangent of each result. Without one, forward mode transposes the gradient rule.
    tangent: Callable[[Forward], Gradients] | None = None
    # The result for all the examples, or a list if there are several. One that is the same for each may lack their
    # axis. Elementwise primitives get theirs by default, and those that only passes make need none.
    batch: Callable[[Batch], Any] | None = None
    # (node) -> its floating-point operations, for the profile. By default one for each element.
    flops: Callable[["Node"], Length] | None = None

    # The rest says how a kernel treats it.
    # The kind of group that it is the root of, which chooses the lowering. By default as its `kind` implies.
    group: str = ""
    # Whether the kernel can go on to do elementwise work on each result.
    has_epilogue: bool = False
    # For each leading operand that the kernel reads through strides: whether the rows may also be unevenly spaced.
    strided: tuple[bool, ...] = ()
    # Whether the kernel computes its other operands where it needs them, as opposed to reading them from memory.
    computes_operands: bool = False
    # Whether it is a product whose last operand chooses a matrix for each row.
    is_indexed: bool = False
    # How the kernel wants operands that are weights. None if a view of one will do.
    weights: WeightUse | None = None
    # How much larger than the weights behind it a folded result may be, or with `weights` a folded operand.
    growth: int = 1

    def __post_init__(self) -> None:
        implied = {Kind.KERNEL: self.name, Kind.REDUCTION: "rows", Kind.UPDATE: "update", Kind.EAGER: "eager"}
        object.__setattr__(self, "group", self.group or implied.get(self.kind, "map"))
        if self.kind is Kind.ELEMENTWISE:
            object.__setattr__(self, "batch", with_leading_axis)
        PRIMITIVES[self.name] = self

    def __call__(self, *operands: "Node", **attributes: Any) -> "Node":
        return self.make(operands, self.attributes(**attributes) if attributes else NO_ATTRIBUTES)

    def make(self, operands: tuple["Node", ...], attributes: Any, source: Source | None = None) -> "Node":
        shape, dtype = self.infer(attributes, *operands)
        return Node(self, operands, attributes, shape, dtype, source or blamed.get() or user_line())

    def __reduce__(self) -> tuple[Any, ...]:
        return _primitive_named, (self.name,)

    def __repr__(self) -> str:
        return self.name


PRIMITIVES: dict[str, Primitive] = {}
NO_ATTRIBUTES = NoAttributes()
# Nodes are numbered as they are made, which tells those of a body from those that it captures.
next_serial = itertools.count().__next__


def with_leading_axis(step: Batch, **changed: Any) -> "Node":
    """The batching rule of a primitive that takes any leading axes, once its attributes have been `changed`."""
    attributes = step.attributes._replace(**changed) if changed else step.attributes
    return step.node.primitive.make(step.all_batched(), attributes)


def _primitive_named(name: str) -> Primitive:
    return PRIMITIVES[name]


def _operator(name: str, swapped: bool = False) -> Callable[["Node", Operand], "Node"]:
    return lambda self, other: elementwise(name, other, self) if swapped else elementwise(name, self, other)


class Node:
    """One value in a graph. Nodes are equal only to themselves, and immutable but for `settle`.

    The operators are for writing decompositions and ops. They take scalars and stretch axes of length 1, but neither
    promote dtypes nor add axes to anything but a 0-d node.
    """

    __slots__ = ("__weakref__", "attributes", "dtype", "operands", "primitive", "serial", "shape", "source")

    def __init__(
        self,
        primitive: Primitive,
        operands: tuple["Node", ...],
        attributes: Any,
        shape: Shape,
        dtype: DType,
        source: Source | None,
    ) -> None:
        self.primitive = primitive
        self.operands = operands
        self.attributes = attributes
        self.shape = shape
        self.dtype = dtype
        self.source = source
        self.serial = next_serial()

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def kind(self) -> Kind:
        return self.primitive.kind

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Length:
        return product(self.shape)

    def with_operands(self, operands: tuple["Node", ...]) -> "Node":
        """The same operation on other operands of the same types."""
        if operands == self.operands:
            return self
        return Node(self.primitive, operands, self.attributes, self.shape, self.dtype, self.source)

    def settle(self, constant: Primitive, attributes: Any) -> None:
        """Makes a tensor's node, for all its users, the constant that it came to. A `Graph` has only copies."""
        # The primitive goes last, because other threads see that a node is constant without a lock.
        self.attributes, self.operands = attributes, ()
        self.primitive = constant

    def __repr__(self) -> str:
        return f"<{self.name} {type_text(self.shape, self.dtype)}>"

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)

    def __neg__(self) -> "Node":
        return PRIMITIVES["negative"](self)

    def __invert__(self) -> "Node":
        return PRIMITIVES["bitwise_not"](self)


def type_text(shape: Sequence[Any], dtype: DType) -> str:
    return f"{dtypes.NAME[dtype]}[{', '.join(map(str, shape))}]"


def full(value: Scalar, shape: Shape, dtype: DType) -> Node:
    """`value`, converted to `dtype`, at every position."""
    if isinstance(value, Sym):
        length = PRIMITIVES["full"](value=value, shape=shape, dtype=dtypes.int64)
        if dtype == dtypes.complex64:
            return PRIMITIVES["complex"](full(value, shape, dtypes.float32), full(0, shape, dtypes.float32))
        return length if dtype == dtypes.int64 else PRIMITIVES["convert"](length, dtype=dtype)
    held = Float(value) if dtype in dtypes.INEXACT else bool(value) if dtype == dtypes.bool_ else int(value)
    return PRIMITIVES["full"](value=held, shape=shape, dtype=dtype)


def stretch(node: Node, shape: Shape) -> Node:
    """`node`, which is 0-d or of the same rank, with its axes of length 1 repeated to fill `shape`."""
    if node.shape == shape:
        return node
    if not node.shape:
        node = PRIMITIVES["reshape"](node, shape=(1,) * len(shape))
    return node if node.shape == shape else PRIMITIVES["broadcast"](node, shape=shape)


def repeated(node: Node, times: Length) -> Node:
    """`node` along a new first axis."""
    return stretch(PRIMITIVES["reshape"](node, shape=(1, *node.shape)), (times, *node.shape))


def elementwise(name: str, *operands: Operand, **attributes: Any) -> Node:
    """Applies an elementwise primitive. A scalar takes the dtype of the last operand that is a node."""
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    shape, dtype = nodes[0].shape, nodes[-1].dtype
    for node in nodes[1:]:
        if not shape:
            shape = node.shape
        elif node.shape and node.shape != shape:
            shape = tuple(new if old == 1 else old for old, new in zip(shape, node.shape, strict=True))
    return PRIMITIVES[name](
        *[stretch(each, shape) if isinstance(each, Node) else full(each, shape, dtype) for each in operands],
        **attributes,
    )


# A context manager that decorates one of our functions leaves a frame of its own.
OWN_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__
blamed: ContextVar[Source | None] = ContextVar("source", default=None)


@contextlib.contextmanager
def blaming(source: Source | None) -> Iterator[None]:
    """Gives the nodes made inside the block the source line of the one that they replace."""
    token = blamed.set(source or ("", 0))
    try:
        yield
    finally:
        blamed.reset(token)


def label_of(source: Source | None) -> str:
    return source[0] if source and not source[1] else ""


def labelled(message: str) -> str:
    """For an error that a later call may raise, when no traceback leads to the op."""
    label = label_of(blamed.get())
    return f"{label}: {message}" if label else message


def user_line() -> Source | None:
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(OWN_FILES):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)
