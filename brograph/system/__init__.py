"""All that touches the process or the operating system. It knows nothing of tensors.

Importing it refuses a Python that not even eager mode works on, so it is imported ahead of what would fail obscurely.
"""

import os
import sys

if not hasattr(os, "register_at_fork"):
    raise ImportError(f"brograph needs Linux or macOS, not {sys.platform}. On Windows, use it under WSL 2.")
if sys.implementation.name != "cpython":
    raise ImportError(f"brograph needs CPython, not {sys.implementation.name}.")
