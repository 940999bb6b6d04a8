"""A graph-compiling tensor runtime for CPUs. The public API is what `__all__` lists."""

import importlib as _importlib
import sys as _sys
import typing as _typing
from math import e as e, inf as inf, nan as nan, pi as pi

from brograph import system
from brograph.compiler.options import get_options as get_options, options as options
from brograph.formats.bgx.manifest import NotSavable as _NotSavable
from brograph.ir.dtypes import (
    bfloat16 as bfloat16,
    bool_,
    complex64 as complex64,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from brograph.ir.requirements import loose_lengths as loose_lengths
from brograph.ops.array import methods as _methods, namespace as _namespace, sorting as _sorting
from brograph.programs.program import Program as Program, compile as compile, load as load
from brograph.runtime.counters import Counters as _Counters
from brograph.system.errors import CompilerError as _CompilerError, FormatError as FormatError
from brograph.system.interrupts import uninterrupted as _uninterrupted
from brograph.system.names import publish as _publish
from brograph.tensor.capture import TracerError as TracerError
from brograph.tensor.dim import Dim as Dim
from brograph.tensor.quantized import QuantizedTensor as QuantizedTensor
from brograph.tensor.spec import Spec as Spec, Symbol as Symbol
from brograph.tensor.state import State as State
from brograph.tensor.tensor import Tensor as Tensor, asarray as asarray, realize as realize

if _typing.TYPE_CHECKING:
    from brograph import fft as fft, linalg as linalg, nn as nn, optim as optim, random as random
    from brograph.catalogue import *  # noqa: F403

_methods.attach()

# Imported when they are first used, which keeps `import brograph` quick.
_LAZY_MODULES = ("fft", "linalg", "nn", "optim", "random")
# The types of results and errors that have no name in the API, but need a lasting one in pickles.
_UNLISTED = {
    each.__name__: each
    for each in (
        *(_sorting.UniqueAll, _sorting.UniqueCounts, _sorting.UniqueInverse),
        *(_namespace.FloatLimits, _namespace.IntegerLimits, _namespace.NamespaceInfo),
        *(_Counters, _CompilerError, _NotSavable),
    )
}


class _OldPickles:
    """The last finder of modules, so it is asked only for those that do not exist."""

    @staticmethod
    def find_spec(name: str, path: _typing.Any = None, target: _typing.Any = None) -> _typing.Any:
        if not name.startswith("brograph."):
            return None
        return _importlib.import_module("brograph.programs.old_pickles").old_module(name)


_sys.meta_path.append(_OldPickles)


def _public(names: dict[str, _typing.Any]) -> dict[str, _typing.Any]:
    return {name: value for name, value in names.copy().items() if name[0] != "_" and type(value) is not type(system)}


def __getattr__(name: str) -> _typing.Any:
    if name in _UNLISTED:
        return _UNLISTED[name]
    with _uninterrupted():
        if "__all__" not in globals():
            globals().update(_public(vars(_importlib.import_module(f"{__name__}.catalogue"))))
            globals()["__all__"] = sorted(_public(globals()))
        if name in (*_LAZY_MODULES, "torch"):
            return _importlib.import_module(f"{__name__}.{name}")
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *_LAZY_MODULES, *globals()})


bool = bool_
del bool_
newaxis = None
__array_api_version__ = _namespace.API_VERSION
__array_namespace_info__ = _namespace.NamespaceInfo

_publish(__name__, [*_public(globals()).values(), *_UNLISTED.values()])
