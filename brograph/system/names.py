"""Pickles and tracebacks name a function or class by its `__module__`. A public path lasts, and a file's may not."""

from collections.abc import Iterable
from typing import Any


def publish(module: str, values: Iterable[Any]) -> None:
    """Makes `module` the home of those among `values` that are brograph's own."""
    for value in values:
        if getattr(value, "__module__", "").startswith("brograph."):
            value.__module__ = module
