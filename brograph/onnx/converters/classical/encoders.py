"""Categories that are numbers, and features that are put side by side."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.classical.linear import samples
from brograph.onnx.registry import DeclinedError, converts
from brograph.onnx.values import Array


def _listed(attributes: dict[str, Any], role: str) -> Array:
    for suffix, dtype in (("tensor", None), ("int64s", np.int64), ("floats", np.float32)):
        if not isinstance(given := attributes.get(f"{role}_{suffix}", ""), str):
            return np.array(given, dtype).ravel()
    raise DeclinedError(f"{role} that are not numbers")


@converts("ai.onnx.ml.LabelEncoder")
def label_encoder(x: Tensor, *, default_int64: int = -1, default_float: float = -0.0, **attributes: Any) -> Tensor:
    keys, values = _listed(attributes, "keys"), _listed(attributes, "values")
    default = attributes.get("default_tensor", default_float if values.dtype.kind == "f" else default_int64)
    if not keys.size or keys.size != values.size or np.size(default) != 1:
        raise ValueError(f"needs a value for each key and one default, but has {keys.size} keys and {values.size}")
    # Of equal keys the last counts.
    distinct, places = np.unique(keys[::-1], return_index=True)
    table, wanted = bg.asarray(distinct), x.astype(keys.dtype)
    nearest = bg.minimum(bg.searchsorted(table, wanted), distinct.size - 1)
    found = bg.take(table, nearest)
    is_known = (found == wanted) | (bg.isnan(found) & bg.isnan(wanted))
    results = np.append(values[::-1][places], np.array(default).astype(values.dtype))
    return bg.take(bg.asarray(results), bg.where(is_known, nearest, distinct.size))


@converts("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(x: Tensor, *, cats_int64s: Sequence[int], zeros: int = 1) -> Tensor:
    matches = x.astype(bg.int64)[..., None] == bg.asarray(np.array(cats_int64s, np.int64))
    if zeros:
        return matches.astype(bg.float32)
    # An unknown category is refused, as the index 1 of this one element.
    return matches * bg.take(bg.ones((1,)), (~bg.any(matches, axis=-1, keepdims=True)).astype(bg.int64))


@converts("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each input is cut or padded to its number of features."""
    pieces = []
    for x, count in zip(inputs, inputdimensions, strict=True):
        rows = samples(x if x.ndim < 3 else x.reshape((x.shape[0], math.prod(x.shape[1:])))).astype(bg.float32)
        pieces.append(bg.concat([rows, bg.zeros((rows.shape[0], count))], axis=1)[:, :count])
    return bg.concat(pieces, axis=1)
