"""Conversions between dtypes. Each rounds once, to nearest even."""

from brograph.codegen.emit.math.routines import Speller
from brograph.ir import dtypes
from brograph.ir.dtypes import DType


def convert(result: str, source: Speller, dtype: DType, value: str) -> str:
    """IR that defines `result` as `value` in another dtype."""
    stops = _route(source.type.dtype, dtype)
    names = [f"{result}.{dtypes.NAME[stop]}" for stop in stops[:-1]] + [result]
    lines = []
    for name, stop in zip(names, stops, strict=True):
        lines.append(_step(name, source, source.of(stop), value, is_last=name == result))
        source, value = source.of(stop), name
    return "\n".join(lines)


def _route(source: DType, wanted: DType) -> list[DType]:
    """The dtypes that a value passes through, ending with `wanted`."""
    if source == wanted:
        return [wanted]
    if source in dtypes.HALVES and wanted != dtypes.float32:
        return [dtypes.float32, *_route(dtypes.float32, wanted)]
    if wanted in dtypes.HALVES and source != dtypes.float32:
        # An integer that float32 has to round is infinite as a float16 either way, but not as a bfloat16.
        is_long = source in dtypes.INTEGERS and source.itemsize >= 4 and wanted == dtypes.bfloat16
        return [dtypes.float64, dtypes.float32, wanted] if is_long else [dtypes.float32, wanted]
    if source in dtypes.WIDE_FLOATS and wanted in dtypes.INTEGERS and wanted.itemsize < 4:
        return [dtypes.int32, wanted]
    return [wanted]


def _step(result: str, source: Speller, wanted: Speller, value: str, is_last: bool) -> str:
    if source.is_float and wanted.type.dtype in dtypes.INTEGERS:
        # A value that does not fit is poison until it is frozen.
        cast = source.cast("fptosi" if wanted.is_signed else "fptoui", value, wanted)
        return f"{result}.unfrozen = {cast}\n{result} = freeze {wanted} {result}.unfrozen"
    # Rounding to odd on the way keeps what the last rounding needs to know, so that the two act as one.
    if not is_last and source.type.dtype == dtypes.float64:
        return f"{result} = {source.call('float64_to_odd_float32', value, gives=wanted)}"
    if not is_last and source.width == 64 and wanted.type.dtype == dtypes.float64:
        return f"{result} = {source.call('integer_to_odd_float64', value, gives=wanted)}"
    return f"{result} = {_cast(source, wanted, value)}"


def _cast(source: Speller, wanted: Speller, value: str) -> str:
    before, after = source.type.dtype, wanted.type.dtype
    if before == after:
        return source.cast("bitcast", value, wanted)
    if before in dtypes.HALVES or after in dtypes.HALVES:
        return source.call(f"{dtypes.NAME[before]}_to_{dtypes.NAME[after]}", value, gives=wanted)
    if after == dtypes.bool_:
        return f"{'fcmp une' if source.is_float else 'icmp ne'} {source} {value}, {source(0)}"
    if source.is_float:
        opcode = "fpext" if wanted.width > source.width else "fptrunc"
    elif wanted.is_float:
        opcode = "sitofp" if source.is_signed else "uitofp"
    elif wanted.width > source.width:
        opcode = "sext" if source.is_signed else "zext"
    else:
        opcode = "trunc" if wanted.width < source.width else "bitcast"
    return source.cast(opcode, value, wanted)
