"""The options: set for a block by `options`, and for the process by `BROGRAPH_<NAME>` variables."""

import contextlib
import numbers
import os
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from brograph.codegen.target import parse_target, why_not_native
from brograph.ir.quantized.encoders import FORMATS
from brograph.system.cpus import available_cores
from brograph.system.forks import repair_in_child
from brograph.system.interrupts import uninterrupted

T = TypeVar("T")

# The dict behind `os.environ`, whose own `get` takes as long as a small compiled call when the variable is absent.
_environment: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
_WORDS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class Option(Generic[T]):
    """`check` validates a value, `parse` turns a variable's text into one, and `default` is called once if needed."""

    def __init__(
        self, name: str, check: Callable[[Any], T], parse: Callable[[str], Any], default: Callable[[], T]
    ) -> None:
        self.name, self.check, self.parse, self.default = name, check, parse, default
        self.chosen: ContextVar[T | None] = ContextVar(name, default=None)
        self._variable = f"BROGRAPH_{name.upper()}"
        self.key = os.environ.encodekey(self._variable)
        # The variable as last seen, and what it means.
        self._known: dict[bytes | None, T] = {}
        # A child is often pinned to other CPUs than its parent.
        repair_in_child("options", self._known.clear)

    def get(self) -> T:
        value = self.chosen.get()
        if value is not None:
            return value
        raw = _environment.get(self.key)
        try:
            return self._known[raw]
        except KeyError:
            self._known.clear()
        value = self._known[raw] = self._interpret(raw)
        return value

    def is_set(self) -> bool:
        return self.chosen.get() is not None or bool(_environment.get(self.key))

    def _interpret(self, raw: bytes | None) -> T:
        if not raw:
            return self.default()
        try:
            return self.check(self.parse(os.fsdecode(raw)))
        except ValueError as error:
            raise ValueError(f"{self._variable}: {error}") from None


def _count(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"must be a whole number of at least 1, but got {value!r}")
    return int(value)


def _parse_count(text: str) -> int | str:
    return int(text) if text.strip().isdecimal() else text


def _switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"must be true or false (1 or 0), but got {value!r}")
    return bool(value)


def _parse_switch(text: str) -> bool | str:
    return _WORDS.get(text.strip().lower(), text)


def _one_of(*names: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value not in names:
            raise ValueError(f"must be one of {', '.join(map(repr, names))}, but got {value!r}")
        return value

    return check


def _format(value: Any) -> str:
    return "" if value is None or (isinstance(value, str) and not value) else _one_of(*FORMATS)(value)


def _target(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be a name such as 'x86-64-v3', but got {value!r}")
    # The host is looked up only when compiling, so that eager mode works on any CPU.
    return value if value == "host" else parse_target(value).spelling


def _folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError(f"must be a path, but got {value!r}")
    return Path(value).expanduser().absolute()


@uninterrupted()
def _user_cache() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("brograph", appauthor=False, opinion=False)


def _cannot_compile() -> bool:
    if reason := why_not_native():
        advice = "It runs through NumPy instead, which is much slower. Set BROGRAPH_EAGER=1 to do so without a warning."
        warnings.warn(f"{reason}. {advice}", RuntimeWarning, stacklevel=1)
    return reason is not None


THREADS = Option("threads", _count, _parse_count, available_cores)
EAGER = Option("eager", _switch, _parse_switch, _cannot_compile)
TARGET = Option("target", _target, str, lambda: "host")
CACHE_DIR = Option("cache_dir", _folder, str, _user_cache)
INT8_ACTIVATIONS = Option("int8_activations", _switch, _parse_switch, lambda: False)
MATMUL_PRECISION = Option("matmul_precision", _one_of("highest", "high"), str, lambda: "highest")
QUANTIZE = Option("quantize", _format, str, str)


class CodeOptions(NamedTuple):
    eager: bool
    target: str
    int8_activations: bool
    matmul_precision: str
    quantize: str


_CODE_OPTIONS: tuple[Option[Any], ...] = EAGER, TARGET, INT8_ACTIVATIONS, MATMUL_PRECISION, QUANTIZE
_BY_NAME: dict[str, Option[Any]] = {"threads": THREADS} | {each.name: each for each in _CODE_OPTIONS}
_BY_NAME["cache_dir"] = CACHE_DIR


# What `code_options` has found for each state of the variables. A block begins another at its start and at its end.
_found: ContextVar[dict[Any, CodeOptions]] = ContextVar("found", default={})  # noqa: B039
_CODE_KEYS = [each.key for each in _CODE_OPTIONS]


def code_options() -> CodeOptions:
    """The options that decide what a function is traced and compiled into, for the key of a cache. Each call asks."""
    variables = () if _environment.keys().isdisjoint(_CODE_KEYS) else tuple(map(_environment.get, _CODE_KEYS))
    found = _found.get()
    return found.get(variables) or found.setdefault(variables, CodeOptions._make(each.get() for each in _CODE_OPTIONS))


def get_options() -> dict[str, Any]:
    """The value in force of each option, by the name that `options` takes."""
    return {name: option.get() for name, option in _BY_NAME.items()}


def options(**settings: Any) -> contextlib.AbstractContextManager[None]:
    """Sets options for a `with` block, in this thread or task only.

    - `threads`: how many threads a call may use. By default, one for each core that this process may use.
    - `eager`: run every op through its NumPy reference, with no passes and no LLVM. By default, only on a
      system that nothing can be compiled for.
    - `target`: the CPU to compile for, such as `"x86-64-v4+avx512vnni"`, or with a system `"windows/x86-64-v3"`. By
      default, `"host"`.
    - `cache_dir`: where compiled kernels are kept. By default, the user's cache folder.
    - `int8_activations`: let a product with a quantised weight round its activations to 8 bits.
    - `matmul_precision`: `"high"` lets `float32` products keep about 11 bits of each operand, where that is faster. By
      default, `"highest"`.
    - `quantize`: a format such as `"q8_0"`, in which the constant weights of products are encoded. Their activations
      are rounded to 8 bits. By default, none.

    The variable `BROGRAPH_<NAME>` sets an option for the whole process.
    """
    checked = {}
    for name, value in settings.items():
        if name not in _BY_NAME:
            raise TypeError(f"options: unknown option {name!r}: use {', '.join(_BY_NAME)}")
        try:
            checked[name] = _BY_NAME[name].check(value)
        except ValueError as error:
            raise ValueError(f"options: {name}: {error}") from None
    return _choosing(checked)


@contextlib.contextmanager
def _choosing(settings: dict[str, Any]) -> Iterator[None]:
    tokens = [_BY_NAME[name].chosen.set(value) for name, value in settings.items()]
    _found.set({})
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)
        _found.set({})
