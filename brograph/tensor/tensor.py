"""The tensor, and the ways into and out of it. Its operators and op methods are attached by `brograph.ops`."""

import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.buffer import Buffer
from brograph.ir.dtypes import DType
from brograph.ir.node import Array, Node, full, type_text
from brograph.ir.primitives.leaves import Constant, constant
from brograph.tensor import dlpack, trees
from brograph.tensor.arrays import to_buffer
from brograph.tensor.capture import TracerError
from brograph.tensor.devices import CPU, require_cpu
from brograph.tensor.dim import Dim, wrap_length
from brograph.tensor.lazy import pace, settle
from brograph.tensor.tape import open_tapes, sources_of
from brograph.tensor.trees import Tree

_Axes = int | Sequence[int] | None


class Tensor:
    """An immutable array whose value is computed when it is first needed. Make one with `asarray` or an op."""

    __slots__ = ("__weakref__", "_value")
    # Makes `ndarray + tensor` defer to the tensor.
    __array_ufunc__ = None

    def __init__(self, node: Node | Array) -> None:
        # A compiled call's result stays a bare array until an op needs its node, since most are only read.
        self._value = node

    @property
    def _node(self) -> Node:
        value = self._value
        if not isinstance(value, Node):
            value = self._value = constant_node(Buffer(value))
        return value

    @property
    def shape(self) -> tuple[Any, ...]:
        """Ints, and under `compile` a `Dim` for each symbolic length."""
        return tuple(map(wrap_length, self._value.shape))

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> Any:
        """The number of elements: an int, or a `Dim` if a length is symbolic."""
        return wrap_length(self._value.size)

    @property
    def device(self) -> str:
        return CPU

    def to_device(self, device: str, /, *, stream: None = None) -> "Tensor":
        """This tensor, which is on the only device."""
        require_cpu("to_device", device)
        if stream is not None:
            raise ValueError(f"to_device: stream must be None, but got {stream!r}")
        return self

    def realize(self) -> "Tensor":
        """Computes the value, lets go of the graph behind it, and returns this tensor."""
        if isinstance(self._value, Node):
            [self._value] = settle([self._value])
        return self

    def numpy(self) -> Array:
        """The value, as a read-only view."""
        value: Any = self._value
        if type(value) is Node:
            [value] = settle([value])
            value = value.attributes.buffer.peek()
        view = value.view()
        view.setflags(False)  # As `write=False` it takes twice as long.
        return view

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._only_element("item", ValueError)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def _only_element(self, caller: str, error: type[Exception]) -> Any:
        shape: Any = self._value.shape
        if all(isinstance(length, int) for length in shape) and math.prod(shape) != 1:
            raise error(f"{caller}: needs a tensor with one element, but got shape {shape}")
        return self.numpy().item()

    def _require_constant(self, reading: str) -> None:
        """Refuses a conversion that other code may make unseen, if the gradient would be lost in it."""
        if open_tapes() and any(node.name != "input" for node in sources_of([self._node])):
            raise TracerError(
                f"this tensor is being differentiated, and {reading} would lose its gradient: use brograph's ops, or "
                "if it is meant as a constant, stop_gradient, item() or numpy()"
            )

    def __bool__(self) -> bool:
        return bool(self._only_element("bool", ValueError))

    def __complex__(self) -> complex:
        self._require_constant("complex()")
        return complex(self._only_element("complex", TypeError))

    def __int__(self) -> int:
        return int(self._only_element("int", TypeError))

    def __float__(self) -> float:
        self._require_constant("float(), which the functions in math use too,")
        return float(self._only_element("float", TypeError))

    def __index__(self) -> int:
        if self.ndim or self.dtype not in dtypes.INTEGERS:
            raise TypeError(f"only a 0-d integer tensor can be used as an int, but got {self._type_text()}")
        return int(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len: a 0-d tensor has no length")
        return operator.index(self.shape[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self._require_constant("converting it to a NumPy array")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        self._require_constant("exporting it through DLPack")
        # Consumers such as PyTorch ignore that memory is marked read-only, so only one that insists gets a view.
        copy = copy is None or copy
        return dlpack.to_capsule(self.numpy(), stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets PyTorch read a tensor, as a module's `load_state_dict` does."""
        torch = sys.modules["torch"]
        given = trees.map_with_paths(
            lambda _, x: torch.from_dlpack(x) if isinstance(x, cls) else x, (args, kwargs or {})
        )
        return function(*given[0], **given[1])

    def __repr__(self) -> str:
        try:
            array = self.numpy()
        except TracerError:
            return f"Tensor(traced {self._type_text()})"
        text = np.array2string(
            array.astype(dtypes.computed_in(self.dtype), copy=False), separator=", ", prefix="Tensor("
        )
        shape = f", shape={array.shape}" if "..." in text or not array.size else ""
        return f"Tensor({text}{shape}, dtype={self.dtype})"

    def __format__(self, specification: str) -> str:
        return format(self._only_element("format", TypeError), specification) if specification else repr(self)

    def _type_text(self) -> str:
        return type_text(self.shape, self.dtype)

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_constant("pickling it")
        return asarray, (self.numpy(),)

    def __copy__(self) -> "Tensor":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        return self

    if TYPE_CHECKING:

        def __add__(self, other: Any) -> "Tensor": ...

        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = __add__
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __add__
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__

        def __eq__(self, other: Any) -> "Tensor": ...  # type: ignore[override]
        def __ne__(self, other: Any) -> "Tensor": ...  # type: ignore[override]
        def __array_namespace__(self, *, api_version: str | None = None) -> Any: ...
        def __neg__(self) -> "Tensor": ...
        def __pos__(self) -> "Tensor": ...
        def __abs__(self) -> "Tensor": ...
        def __invert__(self) -> "Tensor": ...
        def __getitem__(self, key: Any) -> "Tensor": ...
        def __contains__(self, value: Any) -> bool: ...
        def __iter__(self) -> Iterator["Tensor"]: ...
        @property
        def at(self) -> Any: ...
        @property
        def T(self) -> "Tensor": ...
        @property
        def mT(self) -> "Tensor": ...
        def reshape(self, *shape: Any) -> "Tensor": ...
        def astype(self, dtype: Any) -> "Tensor": ...
        def sum(self, axis: _Axes = None, *, dtype: Any = None, keepdims: bool = False) -> "Tensor": ...
        def var(self, axis: _Axes = None, *, correction: float = 0, keepdims: bool = False) -> "Tensor": ...
        def mean(self, axis: _Axes = None, *, keepdims: bool = False) -> "Tensor": ...
        def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> "Tensor": ...

        prod = sum
        std = var
        max = min = any = all = mean
        argmin = argmax

        def squeeze(self, axis: _Axes = None) -> "Tensor": ...
        def flatten(self, start_axis: int = 0, end_axis: int = -1) -> "Tensor": ...


def constant_node(buffer: Buffer) -> Node:
    pace.count(buffer.nbytes)
    return Node(constant, (), Constant(buffer), buffer.shape, buffer.dtype, None)


def asarray(obj: Any, *, dtype: Any = None, device: str | None = None, copy: bool | None = True) -> Tensor:
    """A tensor from a NumPy array, a DLPack producer, nested lists or a scalar.

    An array keeps its dtype; Python floats give `float32` and ints `int64`. The data is copied, so later writes to
    `obj` change nothing. With `copy=False` the caller promises not to write, and memory is shared unless its layout or
    dtype has to change. `copy=None` makes no such promise, so it copies.
    """
    require_cpu("asarray", device)
    try:
        wanted = None if dtype is None else dtypes.as_dtype(dtype)
        if isinstance(obj, Dim):
            return Tensor(full(obj._length, (), dtypes.int64 if wanted is None else wanted))
        if isinstance(obj, Tensor):
            return obj if wanted is None or wanted == obj.dtype else Tensor(build.convert(obj._node, wanted))
        if isinstance(obj, list | tuple) and open_tapes():
            _require_no_gradient(obj)
        return Tensor(constant_node(to_buffer(obj, wanted, copy is None or copy)))
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"asarray: cannot convert this {type(obj).__name__}: {error}") from None


def _require_no_gradient(items: Tree) -> None:
    """Tensors in a list are copied by value, which would silently lose their gradients."""
    if sources_of([leaf._node for leaf in trees.leaves(items) if isinstance(leaf, Tensor)]):
        raise TypeError("it holds tensors that are being differentiated: join them with stack")


def scalar_dtype(value: Any, wanted: DType) -> DType | None:
    """`wanted`, if `value` is a scalar that can adopt it. None for anything else."""
    if isinstance(value, bool | np.bool_):
        return wanted
    if isinstance(value, np.integer) and wanted in dtypes.INTEGERS:
        return wanted if value.astype(wanted) == value else None
    if isinstance(value, int | np.integer | Dim):
        return None if wanted == dtypes.bool_ else wanted
    if isinstance(value, complex | np.complexfloating):
        return wanted if wanted == dtypes.complex64 else None
    return wanted if isinstance(value, float | np.floating) and wanted in dtypes.INEXACT else None


def realize(*tensors: Tree) -> Tree:
    """Computes trees of tensors in one graph, so that what they share is computed once.

    Returns its argument, or a tuple of them if there is not exactly one.
    """
    leaves = trees.leaves(tensors)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"realize: takes tensors, or tuples, lists and dicts of them, but got {type(leaf).__name__}"
            )
    pending = [leaf for leaf in leaves if isinstance(leaf._value, Node)]
    for leaf, node in zip(pending, settle([leaf._value for leaf in pending]), strict=True):
        leaf._value = node
    return tensors[0] if len(tensors) == 1 else tensors


def buffers_of(tensors: Sequence[Tensor]) -> list[Buffer]:
    """Where their values lie. Those that are pending are computed first."""
    return [tensor._node.attributes.buffer for tensor in realize(tensors)]
