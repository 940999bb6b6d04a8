"""The ops that follow PyTorch, against PyTorch in float64."""

import numpy as np
import pytest

import brograph as bg

pytestmark = pytest.mark.peers

generator = np.random.default_rng(0)


def normal(*shape):
    return generator.standard_normal(shape).astype(np.float32)


x, image, channel = normal(5, 19), normal(2, 6, 5, 7), normal(6)
labels = np.array([3, -100, 18, 0, 3])
q, k, v = normal(2, 4, 9, 8), normal(2, 2, 21, 8), normal(2, 2, 21, 5)

CASES = [
    *((name, (4 * x,), {}) for name in ["relu", "sigmoid", "silu", "softplus", "leaky_relu", "elu", "gelu"]),
    ("gelu", (x,), {"approximate": "tanh"}),
    ("linear", (image, normal(11, 7), normal(11)), {}),
    ("embedding", (np.array([[4, 0], [4, 2]]), x), {}),
    ("index_add", (x, 1, np.array([3, 18, 3]), normal(5, 3)), {"alpha": -0.5}),
    ("index_copy", (x, 0, np.array([3, 1]), normal(2, 19)), {}),
    ("slice_scatter", (x, normal(5, 6)), {"axis": 1, "start": 1, "end": -1, "step": 3}),
    ("split", (x, 4), {"axis": 1}),
    ("topk", (x, 3), {"axis": 0, "largest": False}),
    ("layer_norm", (image, (5, 7), normal(5, 7), normal(5, 7)), {}),
    ("rms_norm", (image, (7,), normal(7)), {"eps": 1e-6}),
    ("group_norm", (image, 3, channel, normal(6)), {}),
    ("batch_norm", (image, channel, channel**2, normal(6), normal(6)), {"eps": 0.1}),
    ("normalize", (image,), {"p": 3.0}),
    ("softmax", (image,), {"axis": 1}),
    ("log_softmax", (30 * image,), {"axis": -1}),
    ("cross_entropy", (x, labels), {}),
    ("cross_entropy", (x, labels, normal(19) ** 2), {"label_smoothing": 0.1}),
    ("cross_entropy", (image, normal(2, 6, 5, 7) ** 2, channel**2), {"label_smoothing": 0.1}),
    ("mse_loss", (x, normal(5, 19)), {"reduction": "sum"}),
    ("binary_cross_entropy_with_logits", (9 * x, (x > 0) * np.float32(0.9)), {"pos_weight": normal(19) ** 2}),
    ("scaled_dot_product_attention", (q, k, v), {"enable_gqa": True, "is_causal": True}),
    ("scaled_dot_product_attention", (q, k, v, normal(2, 1, 9, 21) > 0), {"enable_gqa": True, "scale": 0.5}),
    ("scaled_dot_product_attention", (q[:, :2], k, v, normal(9, 21)), {}),
]


@pytest.mark.parametrize(("name", "arguments", "options"), CASES, ids=[case[0] for case in CASES])
def test_agrees_with_pytorch(name, arguments, options):
    import torch

    def theirs(value):
        if not isinstance(value, np.ndarray):
            return value
        return torch.from_numpy(value.astype(np.float64) if value.dtype == np.float32 else value)

    function = getattr(torch.nn.functional, name, None) or getattr(torch, name)
    renamed = {"dim" if key == "axis" else key: theirs(value) for key, value in options.items()}
    expected, actual = function(*map(theirs, arguments), **renamed), getattr(bg, name)(*arguments, **options)
    pairs = zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    for ours, reference in pairs:
        assert ours.shape == reference.shape
        np.testing.assert_allclose(ours.numpy(), reference.numpy(), rtol=1e-5, atol=1e-5)
