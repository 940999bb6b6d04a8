"""Reads the tensors that a model stores, in the file itself or beside it."""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

import brograph as bg
from brograph import limits
from brograph.onnx.values import Array
from brograph.system.files import leaves_folder
from brograph.system.mapping import Content, map_file

_NAMES = "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE"
DTYPES = {code: helper.tensor_dtype_to_np_dtype(code) for code in map(TensorProto.DataType.Value, _NAMES.split())}
_WIDER = {"INT2": np.int8, "INT4": np.int8, "UINT2": np.uint8, "UINT4": np.uint8}


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else f"number {code}"


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in DTYPES:
        raise TypeError(f"the type {type_name(code)} is not supported")
    return DTYPES[code]


def wider_dtype(code: int) -> Any:
    """For a type of quantised weights that has no dtype, one that holds all its values. Otherwise None."""
    name = type_name(code)
    return np.float32 if name.startswith(("FLOAT4", "FLOAT6", "FLOAT8")) else _WIDER.get(name)


class TensorReader:
    """`path` is the model's file, or None if it has none."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._mapped: dict[str, Content] = {}

    def dense(self, proto: TensorProto) -> Array:
        """The tensor's values. External data is mapped, not read."""
        try:
            if proto.data_type not in DTYPES and wider_dtype(proto.data_type) is None:
                raise ValueError(f"its type, {type_name(proto.data_type)}, is not supported")
            is_external = proto.data_location == TensorProto.EXTERNAL
            array = self._external(proto) if is_external else numpy_helper.to_array(proto)
        except (ValueError, TypeError, OSError, OverflowError) as error:
            raise bg.FormatError(f"cannot read the tensor {proto.name!r}: {error}") from None
        if array.dtype == np.bool_:
            # Kernels count on a true value being the byte 1, which no file promises.
            return np.asarray(array.view(np.uint8) != 0)
        return array if proto.data_type in DTYPES else array.astype(wider_dtype(proto.data_type))

    def sparse(self, proto: SparseTensorProto) -> Array:
        values, indices = self.dense(proto.values), self.dense(proto.indices)
        try:
            limits.require_count(math.prod(proto.dims), limits.MAX_SPARSE_ELEMENTS, "elements")
            array = np.zeros(tuple(proto.dims), values.dtype)
            array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
        except (ValueError, IndexError, TypeError) as error:
            raise bg.FormatError(f"cannot read the sparse tensor {proto.values.name!r}: {error}") from None
        return array

    def _external(self, proto: TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if location not in self._mapped:
            self._mapped[location] = map_file(self._data_file(location))
        mapped = self._mapped[location]
        dtype = DTYPES.get(proto.data_type)
        offset = int(entries.get("offset", 0))
        needed = None if dtype is None else math.prod(proto.dims) * dtype.itemsize
        length = int(entries.get("length", len(mapped) - offset if needed is None else needed))
        if offset < 0 or not 0 <= length <= len(mapped) - offset:
            raise ValueError(f"it is {length} bytes at offset {offset} of {location!r}, which has {len(mapped)}")
        if needed not in (None, length):
            raise ValueError(f"its shape needs {needed} bytes, but its length in {location!r} is {length}")
        if dtype is None or sys.byteorder != "little":
            data = mapped[offset : offset + length]
            return numpy_helper.to_array(TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=data))
        return np.frombuffer(memoryview(mapped).toreadonly(), dtype, math.prod(proto.dims), offset).reshape(
            tuple(proto.dims)
        )

    def _data_file(self, location: str) -> Path:
        if self._path is None:
            raise ValueError(f"its external data {location!r} cannot be found without the model's path: load the file")
        file = self._path.parent / location.replace("\\", "/")
        # In a Hugging Face cache the model and its data are both symlinks into one folder of blobs.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        if leaves_folder(location) or not any(map(file.resolve().is_relative_to, folders)):
            raise ValueError(f"its external data {location!r} is outside the model's folder")
        if not file.is_file():
            raise ValueError(f"its external data {location!r} is missing")
        return file
