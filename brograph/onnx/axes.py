"""What a file's symbolic axes are likely to be. Files say nothing of it, so this goes by names and positions."""

import re
from collections.abc import Callable, Sequence

import brograph as bg
from brograph.onnx.values import is_float

_FEATURES = re.compile(r"head|dim$|chan|feat|hidden|embed", re.IGNORECASE)
_CACHED = re.compile(r"past|cache|total|kv", re.IGNORECASE)
_SEQUENCE = re.compile(r"seq|len|time|frame|sample|token", re.IGNORECASE)
_SIDE, _FRAMES, _SAMPLES, _OTHER = 384, 256, 4096, 64
_COLOURS, _LEAST_SIDE = 4, 14


def _typical(spec: bg.Spec, axis: int) -> int:
    name, shape = spec.shape[axis], spec.shape
    if "batch" in name and len(shape) == 1:
        return 1
    if axis == 0 and len(shape) > 1:
        # The rows of a plain table are often many, and the choices for many cost little if they are few.
        is_table = len(shape) == 2 and isinstance(shape[1], int) and is_float(spec.dtype)
        return _OTHER if is_table or _SEQUENCE.search(name) else 1
    if _FEATURES.search(name):
        return _OTHER
    if _CACHED.search(name) or _CACHED.search(str(spec.name)):
        return _FRAMES
    if len(shape) == 4 and not _SEQUENCE.search(name):
        is_channels_last = isinstance(shape[3], int) and shape[3] <= 4
        if is_channels_last:
            return _SIDE
        # An input with many channels is a map of features, which networks make smaller as they make it deeper.
        channels = shape[1] if isinstance(shape[1], int) else _COLOURS
        return max(round(_SIDE * (_COLOURS / max(channels, _COLOURS)) ** 0.6), _LEAST_SIDE) if axis > 1 else _OTHER
    if not is_float(spec.dtype) or len(shape) > 3:
        return _OTHER
    return {2: _SAMPLES, 3: _FRAMES}.get(len(shape), _OTHER)


def described(specs: Sequence[bg.Spec], is_name: Callable[[str], bool] = bool) -> tuple[bg.Spec, ...]:
    """`specs`, with a typical value for each name that is not yet a `Symbol`.

    In a file all are names, even those that read as expressions, which are often wrong: the length of a mask is
    called `past_sequence_length + 1` however many tokens are new.
    """
    typical: dict[str, int] = {}

    def length(spec: bg.Spec, axis: int) -> int | str:
        name = spec.shape[axis]
        if type(name) is not str or not is_name(name):
            return name
        return bg.Symbol(name, typical=typical.setdefault(name, _typical(spec, axis)))

    return tuple(
        bg.Spec([length(spec, axis) for axis in range(len(spec.shape))], spec.dtype, spec.name) for spec in specs
    )
