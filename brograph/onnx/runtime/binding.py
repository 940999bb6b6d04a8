"""ONNX Runtime's wrapper of an array, and inputs and outputs that are bound ahead of a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from brograph.onnx.runtime.description import type_text
from brograph.onnx.values import Array


def _require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise ValueError(f"the device must be 'cpu', but got {device_type!r}")


class OrtValue:
    """It shares the memory of the array that it is made from."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        _require_cpu(device_type)
        return cls(np.asarray(numpy_obj))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        _require_cpu(device_type)
        dtype = helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else element_type
        return cls(np.zeros(shape, dtype))

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self._array.dtype)

    def data_type(self) -> str:
        return type_text(self.element_type())

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def update_inplace(self, np_arr: Array) -> None:
        held = self._array
        if (np_arr.dtype, np_arr.shape) != (held.dtype, held.shape):
            raise ValueError(f"an OrtValue of {held.dtype}{held.shape} cannot take {np_arr.dtype}{np_arr.shape}")
        held[...] = np_arr


class IOBinding:
    """What `InferenceSession.run_with_iobinding` reads and writes. Inputs are read at each run."""

    def __init__(self, session: Any = None) -> None:
        self.inputs: dict[str, Any] = {}
        # None where each run makes a new array.
        self.outputs: dict[str, OrtValue | None] = {}
        self.results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue

    def bind_input(self, *arguments: Any, **by_name: Any) -> None:
        raise NotImplementedError("binding an address is not supported: use bind_cpu_input or bind_ortvalue_input")

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is not None:
            raise NotImplementedError("binding an address is not supported: use bind_ortvalue_output")
        self.outputs[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self.results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [each.numpy().copy() for each in self.results]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self.results = []

    def synchronize_inputs(self) -> None:
        """A CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """A CPU has nothing to wait for."""
