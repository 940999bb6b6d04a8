"""ONNX files as sources. The `onnx` package is imported only when one is named."""

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

from brograph.cli.arguments import listed, parse_inputs
from brograph.cli.output import UserError
from brograph.tensor.spec import Spec

if TYPE_CHECKING:
    from brograph.onnx import Model


def is_onnx(source: str) -> bool:
    return source.lower().endswith(".onnx")


def load_model(source: str, inputs: Iterable[str] = ()) -> "Model":
    """`inputs` are the `--input` options, which must all name inputs of the model."""
    try:
        from brograph.onnx import load
    except ModuleNotFoundError as error:
        raise UserError(str(error)) from None
    model = load(source)
    known = [str(spec.name) for spec in (*model.inputs, *model.optional_inputs)]
    if unknown := [name for name in parse_inputs(inputs) if name not in known]:
        raise UserError(f"--input {unknown[0]}: {source} has no such input (it has {listed(known)})")
    return model


def fed_inputs(model: "Model", given: Container[str]) -> dict[str, Spec]:
    """An input that has an initialiser is a constant, unless it is among those `given`."""
    optional = [spec for spec in model.optional_inputs if str(spec.name) in given]
    return {str(spec.name): spec for spec in (*model.inputs, *optional)}
