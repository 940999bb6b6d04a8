"""Linear models, and what prepares their features and presents their scores."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor
from brograph.onnx.registry import DeclinedError, converts
from brograph.onnx.values import require_choice

# To SOFTMAX_ZERO a score nearer to 0 than this is absent.
_NEGLIGIBLE = 1e-7


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    powers = bg.exp(scores - bg.max(scores, axis=-1, keepdims=True))
    powers = bg.where(bg.abs(scores) > _NEGLIGIBLE, powers, 0)
    return powers / bg.sum(powers, axis=-1, keepdims=True)


_TRANSFORMS = {
    "NONE": lambda scores: scores,
    "LOGISTIC": bg.sigmoid,
    "SOFTMAX": lambda scores: bg.softmax(scores, axis=-1),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
}


def transformed(scores: Tensor, name: str, dtype: Any = bg.float32) -> Tensor:
    if name == "PROBIT":
        raise DeclinedError("the transform PROBIT")
    require_choice("post_transform", name, _TRANSFORMS)
    return _TRANSFORMS[name](scores).astype(dtype)


def regressed(scores: Tensor, name: str, dtype: Any = bg.float32) -> Tensor:
    """ONNX Runtime leaves a single target as it is."""
    return transformed(scores, name if scores.shape[1] > 1 or name == "PROBIT" else "NONE", dtype)


def samples(x: Tensor) -> Tensor:
    """`x` with a row for each sample. A vector is one sample."""
    if x.ndim not in (1, 2):
        raise ValueError(f"the features must have one or two axes, but have shape {x.shape}")
    return x if x.ndim == 2 else x[None]


def labelled(classes: Tensor, labels: Sequence[int]) -> Tensor:
    return bg.take(bg.asarray(np.array(labels, np.int64)), classes.astype(bg.int64))


def _floats(values: Sequence[float]) -> Tensor:
    return bg.asarray(np.array(values, np.float32))


def _scores(x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Tensor:
    weight = bg.asarray(np.array(coefficients, np.float32).reshape(count, -1))
    return bg.linear(samples(x).astype(bg.float32), weight, _floats(intercepts) if intercepts else None)


@converts("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    return regressed(_scores(x, coefficients, intercepts, targets), post_transform)


@converts("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    classlabels_ints: Sequence[int],
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    scores = _scores(x, coefficients, intercepts, len(intercepts or classlabels_ints))
    if scores.shape[1] > 1:
        return labelled(bg.argmax(scores, axis=1), classlabels_ints), transformed(scores, post_transform)
    if len(classlabels_ints) != 2 or post_transform != "NONE":
        raise DeclinedError("one score that is transformed, or is not for two classes")
    return labelled(scores[:, 0] > 0, classlabels_ints), bg.concat([1 - scores, scores], axis=1)


@converts("ai.onnx.ml.Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    wide = x if x.dtype == bg.float64 else x.astype(bg.float32)
    return ((wide - _floats(offset)) * _floats(scale)).astype(bg.float32)


@converts("ai.onnx.ml.Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    require_choice("norm", norm, ("MAX", "L1", "L2"))
    x = x.astype(bg.float32)
    if norm == "MAX":
        size = bg.max(x, axis=-1, keepdims=True)
    elif norm == "L1":
        size = bg.sum(bg.abs(x), axis=-1, keepdims=True)
    else:
        size = bg.sqrt(bg.sum(x * x, axis=-1, keepdims=True))
    return x / bg.where(size == 0, 1, size)


@converts("ai.onnx.ml.Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).astype(x.dtype)


@converts("ai.onnx.ml.Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    missing: Any = replaced_value_float if imputed_value_floats else replaced_value_int64
    fill = bg.asarray(np.array(imputed_value_floats or imputed_value_int64s, x.dtype))
    return bg.where(bg.isnan(x) if math.isnan(missing) else x == missing, fill, x)


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    return bg.take(x[None] if x.ndim == 1 else x, indices.reshape((indices.size,)), axis=-1)


@converts("ai.onnx.ml.ZipMap")
def zip_map(scores: Tensor, *, classlabels_int64s: Sequence[int]) -> Tensor:
    """A program returns tensors, so this gives a column for each label in place of a dict for each row."""
    if scores.shape[-1] != len(classlabels_int64s):
        raise ValueError(f"there are {len(classlabels_int64s)} labels for scores of shape {scores.shape}")
    return samples(scores)
