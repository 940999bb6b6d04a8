"""A folder for each family of kernels. Importing this package imports them all, and so registers their lowerings."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
