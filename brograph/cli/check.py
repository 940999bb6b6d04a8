"""`brograph check`: compiled against eager, or against ONNX Runtime."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from brograph.cli.arguments import DimsOption, InputsOption, JsonOption, SourceArgument
from brograph.cli.onnx_files import is_onnx
from brograph.cli.output import UserError
from brograph.cli.overwriting import require_safe_outputs
from brograph.cli.run import write_npz
from brograph.cli.sources import load_call, users_code
from brograph.ir.node import Array

_TOLERANCE = 1e-3


def check(
    source: SourceArgument,
    inputs: InputsOption = None,
    dims: DimsOption = None,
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

    Inputs that no file gives are random. The exit status is 1 if something differs.
    """
    if onnxruntime and save is not None:
        raise UserError("--save writes what the kernels store, so it does not go with --onnxruntime")
    if tolerance is not None and not (onnxruntime and 0 <= tolerance < 1):
        raise UserError("--tolerance goes with --onnxruntime, and must be at least 0 and less than 1")
    if onnxruntime:
        report = _against_onnxruntime(source, inputs or [], dims or [], _TOLERANCE if tolerance is None else tolerance)
    else:
        report = _against_eager(source, inputs or [], dims or [], save)
    typer.echo(json.dumps(report.as_json(), indent=2) if as_json else str(report))
    if not report.agrees:
        raise typer.Exit(1)


def _against_eager(source: str, inputs: list[str], dims: list[str], save: Path | None) -> Any:
    from brograph.debug import check as checker

    program, arrays = load_call(source, inputs, dims, make_up=True)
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
