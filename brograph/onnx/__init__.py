"""Imports ONNX models. It needs the `onnx` extra, and is written on brograph's public API."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("ONNX models need the onnx package: pip install 'brograph[onnx]'", name="onnx") from error

from brograph.onnx.model import Model, load

__all__ = ["Model", "load"]
