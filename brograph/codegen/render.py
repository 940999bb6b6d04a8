"""The Jinja environment of the LLVM IR templates."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from brograph.codegen.types import Type
from brograph.ir import dtypes


def render(template: str, **values: Any) -> str:
    """The text of `templates/<template>.ll.j2`."""
    return _environment().get_template(f"{template}.ll.j2").render(**values)


def macros(template: str) -> Any:
    """The macros of a template, as attributes."""
    return _environment().get_template(f"{template}.ll.j2").module


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["constant"] = lambda value, type: type.constant(value)
    environment.globals["type_of"] = lambda name, lanes=1: Type(dtypes.BY_NAME[name], lanes)
    return environment
