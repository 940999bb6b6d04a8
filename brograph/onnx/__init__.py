"""Imports ONNX models. It needs the `onnx` extra, and is written on brograph's public API."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    advice = "pip install '.[onnx]' in a clone of brograph"
    raise ModuleNotFoundError(f"ONNX models need the onnx package: run {advice}", name="onnx") from error

from brograph.onnx.model import Model, load

__all__ = ["Model", "load"]
