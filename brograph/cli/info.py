"""`brograph info`: what a file holds. It never runs or links an artifact's code."""

import json
import math
import os
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import brograph
from brograph.cli.arguments import JsonOption
from brograph.cli.onnx_files import is_onnx, load_model
from brograph.cli.output import UserError, size_text
from brograph.cli.torch_files import is_pt2, load_exported
from brograph.codegen.target import parse_target
from brograph.compiler.options import TARGET
from brograph.formats.bgx.container import Artifact, is_artifact
from brograph.formats.bgx.manifest import Native, restore_tree
from brograph.formats.bgx.native import misfit
from brograph.formats.gguf_file import PLAIN_TYPES, GGUFFile, is_gguf
from brograph.formats.weights import load_weights
from brograph.system.errors import printable
from brograph.tensor import trees

Report = dict[str, Any]


def info(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An artifact, an .onnx or .pt2 file, or weights.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Check an artifact's weights against their checksums.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Describe an artifact, a model from ONNX or PyTorch, or a file of weights."""
    if is_artifact(file):
        report, lines = _artifact_report(file, verify), _artifact_lines
    elif verify and os.path.exists(file):
        raise UserError(f"--verify checks the checksums of an artifact, and {file} is not one")
    elif is_pt2(file):
        report, lines = _pytorch_report(file), _pytorch_lines
    else:
        report, lines = (_onnx_report(file), _onnx_lines) if is_onnx(file) else (_weights_report(file), _weights_lines)
    typer.echo(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, lines(report))))


def _artifact_report(file: str, verify: bool) -> Report:
    artifact = Artifact.open(file)
    artifact.verify(weights=verify)
    manifest = artifact.manifest
    values = [*manifest.written, *manifest.weights]
    weights = [*manifest.weights, *(each.value for each in manifest.derived)]
    return {
        "file": file,
        "kind": "artifact",
        "bytes": artifact.size,
        "format": artifact.version,
        "release": manifest.release,
        "matmul_precision": manifest.matmul_precision,
        "quantize": manifest.quantize or None,
        "inputs": [_typed(spec.name, spec) for spec in trees.leaves(restore_tree(manifest.parameters))],
        "outputs": [_typed(spec.name, spec) for spec in trees.leaves(restore_tree(manifest.results))],
        "state": [
            _typed(state.key, values[state.number]) | {"written": state.number < len(manifest.written)}
            for state in manifest.states
        ],
        "weights": {
            "count": len(manifest.weights),
            "bytes": sum(section.size for section in {form.section for value in weights for form in value.forms}),
            "verified": verify,
        },
        "code": [_code_report(native) for native in manifest.native],
    }


def _code_report(native: Native) -> Report:
    return {
        "target": native.target,
        "system": native.system,
        "features": native.features,
        "abi": native.abi,
        "bytes": sum(section.size for section in native.sections),
        "misfit": misfit(native, parse_target(TARGET.get())),
    }


def _artifact_lines(report: Report) -> Iterator[str]:
    yield f"{report['file']}: an artifact of {size_text(report['bytes'])}"
    yield f"Format {report['format']}, saved by brograph {report['release']}"
    for option, default in (("matmul_precision", "highest"), ("quantize", None)):
        if report[option] != default:
            yield f"Compiled with {option}={report[option]}"
    for title in ("inputs", "outputs", "state"):
        yield f"{title.capitalize()}:" + ("" if report[title] else " none")
        yield from (_typed_line(each) + ("" if each.get("written", True) else ", only read") for each in report[title])
    yield "Code:" + ("" if report["code"] else " none")
    for code in report["code"]:
        fit = "runs here" if code["misfit"] is None else f"not usable here: {code['misfit']}"
        yield f"  {code['target']} ({code['system']}), {size_text(code['bytes'])}, {fit}"
    yield f"Weights: {report['weights']['count']}, in {size_text(report['weights']['bytes'])}"
    yield "Every checksum matches." if report["weights"]["verified"] else "The weights were not checked: use --verify."


def _onnx_report(file: str) -> Report:
    model = load_model(file)
    from brograph.onnx.summary import summary

    return {
        "file": file,
        "kind": "onnx",
        "bytes": os.path.getsize(file),
        "inputs": [_typed(str(spec.name), spec) for spec in model.inputs],
        "optional_inputs": [_typed(str(spec.name), spec) for spec in model.optional_inputs],
        "outputs": [_typed(str(spec.name), spec) for spec in model.outputs],
        **summary(model),
    }


def _onnx_lines(report: Report) -> Iterator[str]:
    yield f"{report['file']}: an ONNX model of {size_text(report['bytes'])}, with {report['elements']:,} constants"
    yield "Opsets: " + (", ".join(f"{domain} {version}" for domain, version in report["opsets"].items()) or "none")
    yield from _signature_lines(report)
    if report["optional_inputs"]:
        yield "Inputs that have an initialiser, and may be left out:"
        yield from map(_typed_line, report["optional_inputs"])
    yield "Ops:" + ("" if report["ops"] else " none")
    for op, count in report["ops"].items():
        yield f"  {op}: {count}" + (", through ONNX's reference evaluator" if op in report["evaluated"] else "")


def _pytorch_report(file: str) -> Report:
    with brograph.options(eager=True):
        program = load_exported(file)
    specs = {"inputs": program.inputs, "outputs": program.outputs}
    typed = {title: [_typed(spec.name, spec) for spec in trees.leaves(each)] for title, each in specs.items()}
    return {"file": file, "kind": "pytorch", "bytes": os.path.getsize(file), **typed}


def _pytorch_lines(report: Report) -> Iterator[str]:
    yield f"{report['file']}: a program of {size_text(report['bytes'])}, exported from PyTorch"
    yield from _signature_lines(report)


def _signature_lines(report: Report) -> Iterator[str]:
    for title in ("inputs", "outputs"):
        yield f"{title.capitalize()}:" + ("" if report[title] else " none")
        yield from map(_typed_line, report[title])


def _weights_report(file: str) -> Report:
    report: Report = {"file": file, "kind": "weights", "bytes": os.path.getsize(file) if os.path.isfile(file) else None}
    held = _gguf_report(file) if is_gguf(file) else {"tensors": [_typed(*each) for each in load_weights(file).items()]}
    return report | {"elements": sum(math.prod(each["shape"]) for each in held["tensors"])} | held


def _gguf_report(file: str) -> Report:
    """From the header alone, so it also describes tensors of types that cannot be loaded."""
    try:
        opened = GGUFFile(file)
    except ImportError as error:
        raise UserError(str(error)) from None
    return {
        "metadata": {
            key: value if isinstance(value, str | int | float) else f"<{len(value)} items>"
            for key, value in opened.metadata.items()
        },
        "tensors": [
            {"name": name, "dtype": str(PLAIN_TYPES.get(entry.type, entry.type)), "shape": list(entry.shape)}
            for name, entry in opened.entries.items()
        ],
    }


def _weights_lines(report: Report) -> Iterator[str]:
    yield f"{report['file']}: {len(report['tensors'])} tensors, with {report['elements']:,} elements"
    for key, value in report.get("metadata", {}).items():
        text = repr(value)
        yield f"  {ascii(key)[1:-1]} = {text if len(text) <= 80 else text[:77] + '...'}"
    yield from map(_typed_line, report["tensors"])


def _typed(name: str, value: Any) -> Report:
    return {"name": name, "dtype": str(value.dtype), "shape": list(value.shape)}


def _typed_line(entry: Report) -> str:
    line = f"{entry['name']}: {entry['dtype']}[{', '.join(map(str, entry['shape']))}]"
    return f"  {line if line.isprintable() else ascii(line)}"
