"""The most that a file or an option may ask for. Each is far above real use, and a reader refuses more at once.

Without them a few damaged bytes could take all of the memory, the stack or the day. `docs/guarantees.md` lists them.
"""

import math
from collections.abc import Sequence
from pathlib import Path

# NumPy's own limit.
MAX_AXES = 64
# Of one tensor. Its offsets in bytes stay far from overflowing an int64.
MAX_ELEMENTS = 2**48
# Of a sparse tensor, which takes memory that its file does not.
MAX_SPARSE_ELEMENTS = 2**28
# Of a table that is computed while an ONNX node is imported: the length of a Fourier transform, or mel filters.
MAX_TABLE_ELEMENTS = 2**24
# Of a manifest, a graph as text, a JSON file or a string in a header.
MAX_TEXT_BYTES = 2**28
# Of the keys, tensors or strings in a GGUF header, and of an ONNX model's nodes once its functions are written out.
MAX_ITEMS = 2**22
# Of loops, branches and functions within each other, of trees of inputs and results, and of arrays of arrays.
MAX_NESTING = 32
# Of brackets in text IR, and of the operators in one term of a length.
MAX_BRACKETS = 64
# Of a symbolic length, or of the number of a tensor's elements, once it is multiplied out.
MAX_TERMS = 1024
MAX_LENGTH_CHARACTERS = 2**20
# Of a language model's layers, of the experts in one, and of the features in one of its heads.
MAX_LAYERS = MAX_EXPERTS = MAX_HEAD_SIZE = 2**16
# Of the files that a GGUF file is split into.
MAX_PARTS = 2**12
# Of what rendering a chat template takes and writes. The last two grow by 64 and 8 for each byte that it is given.
MAX_TEMPLATE_SECONDS = 3
MAX_TEMPLATE_BYTES = 2**29
MAX_TEMPLATE_CHARACTERS = 2**20
# Of the taps of an ONNX filter or window, where each becomes nodes of its own.
MAX_TAPS = 2**12


def require_shape(shape: Sequence[object], label: str) -> None:
    """Raises `ValueError` past the limits. An empty axis counts as 1, so that it hides no other, as does a symbol."""
    if len(shape) > MAX_AXES:
        raise ValueError(f"{label} has {len(shape)} axes, but the limit is {MAX_AXES}")
    fixed = [length for length in shape if isinstance(length, int) and length]
    if min(fixed, default=0) < 0:
        raise ValueError(f"{label} has a negative length: {list(shape)}")
    if math.prod(fixed) > MAX_ELEMENTS:
        raise ValueError(f"{label} has the shape {list(shape)}, but the limit is {MAX_ELEMENTS:,} elements")


def require_count(count: int, limit: int, label: str) -> None:
    """`label` says what is counted."""
    if count > limit:
        raise ValueError(f"{count:,} {label} are more than the limit of {limit:,}")


def text_bytes(path: Path) -> bytes:
    """The contents of a file that should hold text. Raises `ValueError` if it is too long for that."""
    require_count(path.stat().st_size, MAX_TEXT_BYTES, "bytes of text")
    return path.read_bytes()
