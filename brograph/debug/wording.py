"""Phrases and tables that the reports share."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from brograph.ir.node import Node, Source, label_of
from brograph.system.errors import printable


def own_source(node: Node) -> Source | None:
    """An input's line is that of whoever began the trace, and one constant serves all the lines that spell it."""
    return node.source if node.source and node.source[0] and node.name not in ("input", "full") else None


def source_text(source: Source | None) -> str:
    return f"{os.path.basename(source[0])}:{source[1]}" if source and source[1] else label_of(source)


def counted(names: Iterable[str], most: int = 3) -> str:
    """As in "matmul, 2 add, ...", in the order in which the names first appear."""
    parts = [name if count == 1 else f"{count} {name}" for name, count in Counter(names).items()]
    return ", ".join(parts if len(parts) <= most else [*parts[:most], "..."])


def table_text(titles: Sequence[str], rows: Sequence[Sequence[str]], numeric: int) -> str:
    """One line for each row however long, to suit `grep` and `sort`. The first `numeric` columns align right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    aligners = [str.rjust] * numeric + [str.ljust] * (len(titles) - numeric)
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)).rstrip()
        for row in (titles, *rows)
    )


def operation_text(node: Node) -> str:
    """The primitive's name, and the attribute that tells most about the node."""
    telling = [getattr(node.attributes, field, None) for field in ("name", "label", "combine", "value")]
    return " ".join([node.name, *(str(value) for value in telling if value is not None)])
