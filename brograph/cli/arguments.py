"""The arguments that several commands share, and what their text means."""

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated

import numpy as np
import typer

from brograph import limits
from brograph.cli.output import UserError
from brograph.codegen.target import Target, parse_target
from brograph.compiler.options import MATMUL_PRECISION, QUANTIZE, options
from brograph.ir.dtypes import as_dtype, bfloat16
from brograph.ir.node import Array
from brograph.system.errors import FormatError
from brograph.system.mapping import refuse_lfs_pointer
from brograph.tensor.spec import Spec, symbols_in, with_values

SourceArgument = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="FILE.py:FUNCTION, an .onnx or .pt2 file, text IR, or a .bgx artifact."),
]
InputsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=TYPE",
        help="An argument of the function, as in 'ids=int64[batch,seq]' or ids=ids.npy. Give one for each.",
    ),
]
DimsOption = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=LENGTH", help="Binds a symbolic length, as in seq=128. May be repeated."),
]
PrecisionOption = Annotated[
    str | None,
    typer.Option(
        "--matmul-precision",
        metavar="high|highest",
        help="With high, products keep about 11 bits where that is faster.",
    ),
]
QuantizeOption = Annotated[
    str | None,
    typer.Option(
        "--quantize",
        metavar="FORMAT",
        help="Encode the weights of products, as in q8_0 or q4_k, and round their activations to 8 bits.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

_TYPE = re.compile(r"(\w+)\s*\[(.*)\]")
_LENGTH = re.compile(r"[0-9]{1,18}")


def parse_inputs(texts: Iterable[str]) -> dict[str, Spec]:
    return {name: Spec(each.shape, each.dtype, name) for name, each in _described_or_given(texts).items()}


def parse_arrays(texts: Iterable[str]) -> dict[str, Array]:
    """The inputs that are given as files."""
    return {name: np.array(each) for name, each in _described_or_given(texts).items() if not isinstance(each, Spec)}


def parse_dims(texts: Iterable[str]) -> dict[str, int]:
    dims = _assignments("--dim", texts, "seq=128")
    for name, text in dims.items():
        if not _LENGTH.fullmatch(text):
            raise UserError(f"--dim {name}={text}: a length must be a whole number, at least 0 and below 10**18")
    return {name: int(text) for name, text in dims.items()}


def parse_target_option(name: str) -> Target:
    try:
        return parse_target(name)
    except ValueError as error:
        raise UserError(f"--target: {error}") from None


def approximating(matmul_precision: str | None, quantize: str | None) -> contextlib.AbstractContextManager[None]:
    """The options that these two flags set."""
    given = {MATMUL_PRECISION: matmul_precision, QUANTIZE: quantize}
    for option, value in given.items():
        try:
            option.check(option.default() if value is None else value)
        except ValueError as error:
            raise UserError(f"--{option.name.replace('_', '-')}: {error}") from None
    return options(**{option.name: value for option, value in given.items() if value is not None})


def require_known_dims(dims: Iterable[str], symbols: Collection[str]) -> None:
    for name in dims:
        if name not in symbols:
            raise UserError(f"--dim {name}: the inputs have no such length (they have {listed(sorted(symbols))})")


def bind_dims(specs: Mapping[str, Spec], dims: Mapping[str, int]) -> dict[str, Spec]:
    require_known_dims(dims, symbols_in(specs.values()))
    bound = {name: with_values(Spec(spec.shape, spec.dtype, name), dims) for name, spec in specs.items()}
    for name, spec in bound.items():
        try:
            limits.require_shape(spec.shape, f"the input {name}")
        except ValueError as error:
            raise UserError(str(error)) from None
    return bound


def listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


def _described_or_given(texts: Iterable[str]) -> dict[str, Spec | Array]:
    inputs: dict[str, Spec | Array] = {}
    for name, text in _assignments("--input", texts, "'ids=int64[batch,seq]' or ids=ids.npy").items():
        try:
            inputs[name] = _mapped_array(text) if text.endswith(".npy") else _spec_of_type(name, text)
        except FormatError:
            raise
        except (TypeError, ValueError) as error:
            raise UserError(f"--input {name}={text}: {error}") from None
    return inputs


def _assignments(option: str, texts: Iterable[str], example: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise UserError(f"{option} {text}: needs a name and a value, as in {example}")
        if name in values:
            raise UserError(f"{option} {name} is given twice")
        values[name] = value
    return values


def _spec_of_type(name: str, text: str) -> Spec:
    match = _TYPE.fullmatch(text)
    if match is None:
        raise ValueError("expected a type such as float32[batch,64], or a .npy file")
    lengths = [part.strip() for part in match[2].removesuffix(",").split(",")] if match[2].strip() else []
    for length in lengths:
        if not _LENGTH.fullmatch(length) and not length.isidentifier():
            raise ValueError(f"a length must be a whole number or a name, but got {length!r}")
    shape = [length if length.isidentifier() else int(length) for length in lengths]
    limits.require_shape(shape, "it")
    return Spec(shape, match[1], name)


def _mapped_array(path: str) -> Array:
    refuse_lfs_pointer(path)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    # NumPy's header parser raises several unrelated kinds of error.
    except Exception as error:
        raise ValueError(f"cannot read an array from the file: {error}") from None
    # NumPy writes a bfloat16 array as two untyped bytes for each element.
    if array.dtype == np.dtype("V2"):
        return array.view(bfloat16)
    as_dtype(array.dtype)
    return array
