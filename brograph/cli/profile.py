"""`brograph profile`: where the time of a call goes."""

import json
from pathlib import Path
from typing import Annotated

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
from brograph.cli.output import UserError
from brograph.cli.overwriting import require_safe_outputs
from brograph.cli.sources import load_call, users_code
from brograph.system.files import replacing

_MAX_SECONDS = 3600


def profile(
    source: SourceArgument,
    inputs: InputsOption = None,
    dims: DimsOption = None,
    matmul_precision: PrecisionOption = None,
    quantize: QuantizeOption = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write one call in Chrome's trace format.")
    ] = None,
    each: Annotated[bool, typer.Option("--each", help="A row for each launch, in the order that they run.")] = False,
    seconds: Annotated[float, typer.Option(help="How long to keep calling.")] = 0.5,
    as_json: JsonOption = False,
) -> None:
    """Time each kernel. Inputs that no file gives are random."""
    from brograph.debug import profile as profiler

    if not 0 <= seconds <= _MAX_SECONDS:
        raise UserError(f"--seconds {seconds:g}: must be from 0 to {_MAX_SECONDS}")
    # The profiler compiles for itself.
    with approximating(matmul_precision, quantize):
        program, arrays = load_call(source, inputs or (), dims or (), make_up=True, native=False)
    require_safe_outputs((trace, ".json"))
    with users_code(source):
        result = profiler.profile(program, *arrays, seconds=seconds)
    if trace is not None:
        with replacing(trace) as draft:
            draft.write_text(json.dumps(result.as_trace()))
    typer.echo(json.dumps(result.as_json(), indent=2) if as_json else result.text(merged=not each))
