"""A classifier's `ZipMap` outputs. The model gives the probabilities, and the session pairs them with their labels."""

import itertools
from typing import Any

import onnx

import brograph as bg
from brograph.onnx.model import as_text
from brograph.onnx.values import Array

Labels = list[int] | list[str]


def take_zip_maps(graph: onnx.GraphProto) -> dict[str, Labels]:
    """Makes each output of a `ZipMap` a tensor, in place, and returns its labels by the output's name."""
    outputs = {each.name: each for each in graph.output}
    labels: dict[str, Labels] = {}
    for node in graph.node:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap") and node.output and node.output[0] in outputs:
            given = {each.name: each for each in node.attribute}
            numbers = given.get("classlabels_int64s", onnx.AttributeProto()).ints
            words = given.get("classlabels_strings", onnx.AttributeProto()).strings
            if bool(numbers) == bool(words):
                raise bg.FormatError(f"the ZipMap node for {node.output[0]!r} needs one list of labels")
            labels[node.output[0]] = list(numbers) or list(map(as_text, words))
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
            outputs[node.output[0]].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    return labels


def maps_type(labels: Labels) -> str:
    return f"seq(map({'string' if isinstance(labels[0], str) else 'int64'},tensor(float)))"


def as_maps(labels: Labels, probabilities: Array) -> list[dict[Any, float]]:
    if probabilities.ndim not in (1, 2) or probabilities.shape[-1] != len(labels):
        raise ValueError(f"ZipMap has {len(labels)} labels, but got probabilities of shape {probabilities.shape}")
    return list(map(dict, map(zip, itertools.repeat(labels), probabilities.reshape(-1, len(labels)).tolist())))
