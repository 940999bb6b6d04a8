"""The C header of an exported model."""

import json
from pathlib import Path

import jinja2

from brograph.codegen.target import Target
from brograph.export.interface import MESSAGE_BYTES, STATUSES, Field, Interface
from brograph.ir import dtypes
from brograph.ir.text.values import print_length, print_type
from brograph.runtime.plan import Plan

_C_TYPES = {
    dtypes.bool_: "bool",
    dtypes.float32: "float",
    dtypes.float64: "double",
    # Two for each element, the real part first. C and C++ spell their complex types differently.
    dtypes.complex64: "float",
    **{dtype: "uint16_t" for dtype in dtypes.HALVES},
    **{dtype: f"{dtype.name}_t" for dtype in dtypes.INTEGERS},
}


def header_text(interface: Interface, plan: Plan, target: Target) -> str:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update(c_type=lambda field: _C_TYPES[field.dtype], described=_described, comment=_comment)
    return environment.from_string(Path(__file__).with_name("header.h.j2").read_text("ascii")).render(
        **interface._asdict(),
        requirements=[f"{print_length(each.small)} <= {print_length(each.large)}" for each in plan.requirements],
        statuses=STATUSES,
        message_bytes=MESSAGE_BYTES,
        target=target,
    )


def _described(field: Field) -> str:
    parts = [] if field.dtype is None else [print_type(field.shape, field.dtype)]
    if field.name != field.identifier:
        parts.append(f"named {json.dumps(field.name)}")
    return f" // {_comment(', '.join(parts))}" if parts else ""


def _comment(text: str) -> str:
    """Text for a `//` comment. What could end the comment or join the next line to it, as `??/` can, is spelt out."""
    return "".join(each if " " <= each <= "~" and each != "?" else f"<U+{ord(each):04X}>" for each in text)
