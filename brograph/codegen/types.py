"""How dtypes and constants are spelled in LLVM IR."""

import struct
from dataclasses import dataclass

from brograph.ir import dtypes
from brograph.ir.dtypes import DType


@dataclass(frozen=True)
class Type:
    """The type of a value in registers: a scalar if it has one lane, and otherwise a vector.

    A bool is an `i1`. A 16-bit float is an `i16` that only conversions look into, since LLVM's own half types need
    library calls on some targets.
    """

    dtype: DType
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def element(self) -> str:
        if self.dtype in dtypes.WIDE_FLOATS:
            return "float" if self.dtype == dtypes.float32 else "double"
        return "i1" if self.dtype == dtypes.bool_ else f"i{self.dtype.itemsize * 8}"

    @property
    def suffix(self) -> str:
        """The type as it appears in the name of an intrinsic, such as `v16f32`."""
        element = {"float": "f32", "double": "f64"}.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @property
    def scalar(self) -> "Type":
        return Type(self.dtype)

    @property
    def stored(self) -> "Type":
        """The type in memory, where a bool takes a byte."""
        return self.of(dtypes.uint8) if self.dtype == dtypes.bool_ else self

    @property
    def mask(self) -> "Type":
        return self.of(dtypes.bool_)

    def of(self, dtype: DType | str) -> "Type":
        """As many lanes of another dtype."""
        return Type(dtypes.BY_NAME[dtype] if isinstance(dtype, str) else dtype, self.lanes)

    def constant(self, value: int | float) -> str:
        """`value` in every lane. Floats are printed as bits, so that nothing is lost or fails to parse."""
        if self.dtype == dtypes.bool_:
            text = "true" if value else "false"
        elif self.dtype in dtypes.WIDE_FLOATS:
            text = "0x" + struct.pack(">d", float(self.dtype.type(value))).hex().upper()
        else:
            text = str(dtypes.bits_of(value, self.dtype) if self.dtype in dtypes.HALVES else int(value))
        return text if self.lanes == 1 else f"splat ({self.element} {text})"
