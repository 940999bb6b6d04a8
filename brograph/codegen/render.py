"""The Jinja environment of the LLVM IR templates."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import jinja2
from jinja2.bccache import Bucket

from brograph.codegen.types import Type
from brograph.ir import dtypes
from brograph.system.interrupts import uninterrupted
from brograph.system.sources import source_files

# Each lies beside the Python that renders it, and no two have one name.
_TEMPLATES = ("codegen/**/*.ll.j2", "export/*.ll.j2")


def render(template: str, **values: Any) -> str:
    """The text of `<template>.ll.j2`."""
    return _environment().get_template(f"{template}.ll.j2").render(**values)


def macros(template: str) -> Any:
    """The macros of a template, as attributes."""
    return _environment().get_template(f"{template}.ll.j2").module


class Shelf(Protocol):
    def template(self, name: str) -> bytes | None: ...

    def keep_template(self, name: str, code: bytes) -> None: ...


_shelf: ContextVar[Shelf | None] = ContextVar("shelf", default=None)


@contextlib.contextmanager
def templates_kept_in(shelf: Shelf) -> Iterator[None]:
    """Jinja takes longer to compile a kernel's templates than LLVM takes over a small kernel."""
    token = _shelf.set(shelf)
    try:
        yield
    finally:
        _shelf.reset(token)


class _Bytecode(jinja2.BytecodeCache):
    def get_cache_key(self, name: str, filename: str | None = None) -> str:
        return f"{sys.implementation.cache_tag} {jinja2.__version__} {filename}"

    def load_bytecode(self, bucket: Bucket) -> None:
        if (shelf := _shelf.get()) and (code := shelf.template(bucket.key)):
            bucket.bytecode_from_string(code)

    def dump_bytecode(self, bucket: Bucket) -> None:
        if shelf := _shelf.get():
            shelf.keep_template(bucket.key, bucket.bytecode_to_string())


class _Loader(jinja2.FileSystemLoader):
    @uninterrupted()
    def load(self, *args: Any, **kwargs: Any) -> jinja2.Template:
        """Compiling a template imports a codec and takes a lock."""
        return super().load(*args, **kwargs)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=_Loader(sorted({path.parent for path in source_files(*_TEMPLATES)})),
        bytecode_cache=_Bytecode(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        optimized=False,  # Folding constants takes longer than the few renders that it would speed up.
        cache_size=-1,  # A plain dict, with no lock for a signal's handler or a child to find held.
    )
    environment.filters["constant"] = lambda value, type: type.constant(value)
    environment.globals["type_of"] = lambda name, lanes=1: Type(dtypes.BY_NAME[name], lanes)
    return environment
