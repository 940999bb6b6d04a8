"""`brograph run`: one call, from `.npy` files to an `.npz`."""

import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from brograph.cli.arguments import (
    DimsOption,
    InputsOption,
    PrecisionOption,
    QuantizeOption,
    SourceArgument,
    approximating,
    parse_arrays,
    parse_inputs,
)
from brograph.cli.onnx_files import fed_inputs, is_onnx, load_model
from brograph.cli.output import say
from brograph.cli.overwriting import require_safe_outputs
from brograph.cli.sources import load_call, users_code
from brograph.cli.values import array_for
from brograph.ir.node import Array, type_text
from brograph.system.files import replacing
from brograph.tensor import trees


def run(
    source: SourceArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE.npz", help="Where to write the results. Otherwise they are shown."
        ),
    ] = None,
    inputs: InputsOption = None,
    dims: DimsOption = None,
    matmul_precision: PrecisionOption = None,
    quantize: QuantizeOption = None,
) -> None:
    """Run once, on inputs from .npy files."""
    program: Any
    if is_onnx(source):
        # Called rather than compiled, a model may have ranks that depend on data.
        program, given = load_model(source, inputs or ()), parse_arrays(inputs or ())
        specs = fed_inputs(program, parse_inputs(inputs or ()))
        feed = {name: array_for(spec, given, {}, make_up=False) for name, spec in specs.items()}
    else:
        with approximating(matmul_precision, quantize):
            program, arrays = load_call(source, inputs or (), dims or ())
        feed = {str(spec.name): each for spec, each in zip(program.inputs, arrays, strict=True)}
    require_safe_outputs((output, ".npz"))
    with approximating(matmul_precision, quantize), users_code(source):
        tensors = trees.leaves(program(**feed))
        results = {str(spec.name): tensor.numpy() for spec, tensor in zip(program.outputs, tensors, strict=True)}
    if output is not None:
        write_npz(output, results)
    for name, array in results.items():
        say(f"{name}: {type_text(array.shape, array.dtype)}")
        if output is None:
            typer.echo(array)


def write_npz(path: Path, arrays: dict[str, Array]) -> None:
    """As `np.savez` does, which would take a result named `file` for its own argument."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
