"""The benchmarks, a module for each family. A new module with a list named `ROWS` is found by itself."""

import importlib
import pkgutil

from benchmarks.row import Row


def all_rows() -> list[Row]:
    families = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [row for family in families for row in family.ROWS]
