"""`brograph check`: compiled against eager, or against ONNX Runtime."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from brograph.cli.arguments import (
    DimsOption,
    InputsOption,
    JsonOption,
    PrecisionOption,
    QuantizeOption,
    SourceArgument,
    approximating,
)
from brograph.cli.onnx_files import is_onnx
from brograph.cli.output import UserError
from brograph.cli.overwriting import require_safe_outputs
from brograph.cli.run import write_npz
from brograph.cli.sources import load_call, users_code
from brograph.compiler.options import MATMUL_PRECISION, QUANTIZE
from brograph.ir.node import Array
from brograph.programs.program import Program

_TOLERANCE = 1e-3


def check(
    source: SourceArgument,
    inputs: InputsOption = None,
    dims: DimsOption = None,
    matmul_precision: PrecisionOption = None,
    quantize: QuantizeOption = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Write the inputs, and what each kernel stores, compiled and eager."),
    ] = None,
    onnxruntime: Annotated[
        bool, typer.Option("--onnxruntime", help="Compare with ONNX Runtime, and name the first node that differs.")
    ] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help=f"With --onnxruntime: as a share of a tensor's largest value. By default {_TOLERANCE}.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare compiled with eager, and name the first pass or kernel that differs or makes a NaN.

    With --matmul-precision high or --quantize, report the error against float32 instead, and the products that add the
    most. Inputs that no file gives are random. The exit status is 1 if something differs.
    """
    if onnxruntime and save is not None:
        raise UserError("--save writes what the kernels store, so it does not go with --onnxruntime")
    if tolerance is not None and not (onnxruntime and 0 <= tolerance < 1):
        raise UserError("--tolerance goes with --onnxruntime, and must be at least 0 and less than 1")
    with approximating(matmul_precision, quantize):
        precision, format = MATMUL_PRECISION.get(), QUANTIZE.get()
    is_approximate = precision != "highest" or bool(format)
    if is_approximate and (onnxruntime or save is not None):
        raise UserError("--matmul-precision high and --quantize do not go with --onnxruntime or --save")
    with approximating("highest" if is_approximate else None, ""):
        if onnxruntime:
            share = _TOLERANCE if tolerance is None else tolerance
            report = _against_onnxruntime(source, inputs or [], dims or [], share)
        else:
            program, arrays = load_call(source, inputs or [], dims or [], make_up=True, native=not is_approximate)
            # An artifact may have been compiled with it.
            precision = matmul_precision or (precision if precision == "high" else program.graph.precision)
            if precision == "high" or format:
                if save is not None:
                    raise UserError(f"--save does not go with high precision, which {source} was compiled with")
                report = _against_float32(source, program, arrays, precision, format)
            else:
                report = _against_eager(source, program, arrays, save)
    typer.echo(json.dumps(report.as_json(), indent=2) if as_json else str(report))
    if not report.agrees:
        raise typer.Exit(1)


def _against_float32(source: str, program: Program, arrays: tuple[Array, ...], precision: str, format: str) -> Any:
    from brograph.debug.precision import compare_precision

    if format and program.graph.quantize:
        raise UserError(f"{source} is quantised already: check the model that it was made from")
    with users_code(source):
        return compare_precision(program, *arrays, precision=precision, quantize=format)


def _against_eager(source: str, program: Program, arrays: tuple[Array, ...], save: Path | None) -> Any:
    from brograph.debug import check as checker

    require_safe_outputs((save, ".npz"))
    kept: dict[str, Array] = {}
    with users_code(source):
        report = checker.check(program, *arrays, keep=None if save is None else kept)
    if save is not None:
        write_npz(save, kept)
    return report


def _against_onnxruntime(source: str, inputs: list[str], dims: list[str], tolerance: float) -> Any:
    if not is_onnx(source):
        raise UserError(f"--onnxruntime needs an .onnx file, and {source} is not one")
    if importlib.util.find_spec("onnxruntime") is None:
        raise UserError("--onnxruntime needs ONNX Runtime: pip install onnxruntime")
    program, arrays = load_call(source, inputs, dims, make_up=True)
    from brograph.debug.onnx_runtime import compare

    feed = {str(spec.name): array for spec, array in zip(program.inputs, arrays, strict=True)}
    with users_code(source):
        return compare(source, program, feed, tolerance)
