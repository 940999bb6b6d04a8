"""Rewrites the table of ops at the end of docs/onnx.md: python tools/onnx_ops.py"""

from collections import defaultdict
from pathlib import Path

import onnx

from brograph.onnx.definitions import is_function
from brograph.onnx.registry import CONVERTERS

PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"
MARK = "<!-- Written by tools/onnx_ops.py -->"


def row(title: str, ops: list[str]) -> str:
    return f"| {title} | {', '.join(sorted(ops))} |"


def converter_rows() -> list[str]:
    families = defaultdict(list)
    for op, converter in CONVERTERS.items():
        family = converter.function.__module__.rpartition(".")[2]
        domain, _, name = op.rpartition(".")
        families[f"`{domain}`" if domain else f"`{family}.py`"].append(name)
    return [row(f"Converter: {title}", ops) for title, ops in sorted(families.items())]


def other_rows() -> list[str]:
    functions, evaluated, refused = [], [], []
    for schema in onnx.defs.get_all_schemas():
        if not schema.domain and schema.name not in CONVERTERS and schema.name != "Constant":
            is_text = schema.name.startswith(("String", "Regex"))
            (functions if is_function(schema) else refused if is_text else evaluated).append(schema.name)
    return [
        row("Compiled from ONNX's definition as a function", functions),
        row("Left to ONNX's reference evaluator, and refused if that lacks them", evaluated),
        row("Refused, because they take strings", refused),
    ]


if __name__ == "__main__":
    table = ["| How | Ops |", "|---|---|", *converter_rows(), *other_rows()]
    lines = [MARK, "", f"For onnx {onnx.__version__}:", "", *table, ""]
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + "\n".join(lines))
