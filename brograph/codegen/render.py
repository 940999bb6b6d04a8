"""The Jinja environment of the LLVM IR templates."""

import functools
from typing import Any

import jinja2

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


class _Loader(jinja2.FileSystemLoader):
    @uninterrupted()
    def load(self, *args: Any, **kwargs: Any) -> jinja2.Template:
        """Compiling a template imports a codec and takes a lock."""
        return super().load(*args, **kwargs)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=_Loader(sorted({path.parent for path in source_files(*_TEMPLATES)})),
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
