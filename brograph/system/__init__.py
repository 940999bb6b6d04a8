"""All that touches the process or the operating system. It knows nothing of tensors.

Importing it refuses a Python that not even eager mode works on, so it is imported ahead of what would fail obscurely.
"""

import sys

if sys.implementation.name != "cpython":
    raise ImportError(f"brograph needs CPython, not {sys.implementation.name}.")
