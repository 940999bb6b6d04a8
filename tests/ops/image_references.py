"""Convolution, pooling and resampling as their definitions read, one tap or one output at a time."""

import math

import numpy as np

import brograph as bg


def per_axis(value, rank):
    return np.broadcast_to(value, rank)


def conv(x, weight, bias=None, *, stride=1, padding=0, dilation=1, groups=1):
    rank = x.ndim - 2
    s, p, d, k = per_axis(stride, rank), per_axis(padding, rank), per_axis(dilation, rank), np.array(weight.shape[2:])
    counts = (x.shape[2:] + 2 * p - d * (k - 1) - 1) // s + 1
    x = np.pad(x, [(0, 0), (0, 0), *zip(p, p, strict=True)])
    y = np.zeros((len(x), groups, len(weight) // groups, *counts))
    for tap in np.ndindex(*k):
        met = x[:, :, *map(slice, tap * d, tap * d + (counts - 1) * s + 1, s)]
        factors = weight[:, :, *tap].reshape(groups, len(weight) // groups, weight.shape[1])
        y += np.einsum("ngi...,goi->ngo...", met.reshape(len(x), groups, weight.shape[1], *counts), factors)
    return _with_bias(y.reshape(len(x), len(weight), *counts), bias)


def conv_transpose(x, weight, bias=None, *, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    rank = x.ndim - 2
    s, p, d, k = per_axis(stride, rank), per_axis(padding, rank), per_axis(dilation, rank), np.array(weight.shape[2:])
    spread = (np.array(x.shape[2:]) - 1) * s + 1
    whole = spread + d * (k - 1) + output_padding
    y = np.zeros((len(x), groups, weight.shape[1], *whole))
    for tap in np.ndindex(*k):
        factors = weight[:, :, *tap].reshape(groups, -1, weight.shape[1])
        terms = np.einsum("ngi...,gio->ngo...", x.reshape(len(x), groups, -1, *x.shape[2:]), factors)
        y[..., *map(slice, tap * d, tap * d + spread, s)] += terms
    return _with_bias(y.reshape(len(x), -1, *whole)[..., *map(slice, p, whole - p)], bias)


def _with_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def deform_conv2d(x, offset, weight, bias=None, *, stride=1, padding=0, dilation=1, mask=None):
    s, p, d = (per_axis(each, 2) for each in (stride, padding, dilation))
    (samples, channels, height, width), kernel, counts = x.shape, weight.shape[2:], offset.shape[2:]
    shifts = offset.reshape(samples, -1, *kernel, 2, *counts)
    factors = np.ones_like(shifts[:, :, :, :, 0]) if mask is None else mask.reshape(samples, -1, *kernel, *counts)
    read = np.zeros((samples, channels, counts[0], kernel[0], counts[1], kernel[1]))
    for n, c, i, a, j, b in np.ndindex(read.shape):
        field = c // (channels // shifts.shape[1])
        row, column = np.array([i, j]) * s - p + np.array([a, b]) * d + shifts[n, field, a, b, :, i, j]
        tents = [np.maximum(1 - abs(np.arange(length) - at), 0) for at, length in ((row, height), (column, width))]
        read[n, c, i, a, j, b] = tents[0] @ x[n, c] @ tents[1] * factors[n, field, a, b, i, j]
    image = read.reshape(samples, channels, counts[0] * kernel[0], -1)
    return conv(image, weight, bias, stride=kernel, groups=channels // weight.shape[1])


def _windows(shape, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    """For each of the two axes, the positions of each window, those in the padding too."""
    options = (per_axis(each, 2) for each in (kernel_size, stride or kernel_size, padding, dilation))
    for n, k, s, p, d in zip(shape[-2:], *options, strict=True):
        count = (math.ceil if ceil_mode else math.floor)((n + 2 * p - d * (k - 1) - 1) / s) + 1
        count -= (count - 1) * s >= n + p
        yield [[at for at in range(i * s - p, i * s - p + k * d, d) if at < n + p] for i in range(count)]


def _inside(x, rows, columns):
    height, width = x.shape[-2:]
    positions = np.array([r * width + c for r in rows for c in columns if 0 <= r < height and 0 <= c < width])
    return x.reshape(*x.shape[:-2], -1)[..., positions], positions


def _each_window(function, rows, columns):
    return np.stack([np.stack([function(r, c) for c in columns], -1) for r in rows], -2)


def max_pool2d(x, kernel_size, **options):
    def winner(rows, columns):
        cells, positions = _inside(x, rows, columns)
        return positions[cells.argmax(-1)]

    indices = _each_window(winner, *_windows(x.shape, kernel_size, **options))
    values = np.take_along_axis(x.reshape(*x.shape[:-2], -1), indices.reshape(*x.shape[:-2], -1), -1)
    return values.reshape(indices.shape), indices


def avg_pool2d(x, kernel_size, count_include_pad=True, **options):
    def mean(rows, columns):
        cells, _ = _inside(x, rows, columns)
        return cells.sum(-1) / (len(rows) * len(columns) if count_include_pad else cells.shape[-1])

    return _each_window(mean, *_windows(x.shape, kernel_size, **options))


def adaptive_avg_pool2d(x, output_size):
    axes = zip(x.shape[-2:], per_axis(output_size, 2), strict=True)
    windows = [[range(o * n // m, -(-(o + 1) * n // m)) for o in range(m)] for n, m in axes]
    return _each_window(lambda rows, columns: _inside(x, rows, columns)[0].mean(-1), *windows)


def interpolate(x, size=None, *, scale_factor=None, mode="nearest", align_corners=False, cubic_a=-0.75):
    for axis, wanted in enumerate(per_axis(scale_factor if size is None else size, x.ndim - 2), 2):
        n = x.shape[axis]
        m, step = (math.floor(n * wanted), 1 / wanted) if size is None else (wanted, n / wanted)
        if m == n:
            continue
        matrix = np.zeros((m, n))
        for o in range(m):
            u = o * (n - 1) / max(m - 1, 1) if align_corners else (o + 0.5) * step - 0.5
            for index, share in _shares(mode, o, step, u, cubic_a):
                matrix[o, min(max(index, 0), n - 1)] += share
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def _shares(mode, o, step, u, a):
    i, t = math.floor(u), u - math.floor(u)
    if mode == "nearest-even":
        return [(round(u), 1)]
    if mode.startswith("nearest"):
        return [(math.floor(np.float32(o + 0.5 * (mode == "nearest-exact")) * np.float32(step)), 1)]
    if mode != "bicubic":
        return [(i, 1 - t), (i + 1, t)]
    distances = [(i + j, abs(t - j)) for j in range(-1, 3)]
    return [(at, (a + 2) * r**3 - (a + 3) * r**2 + 1 if r <= 1 else a * (r - 1) * (r - 2) ** 2) for at, r in distances]


def assert_gradients(op, reference, *operands):
    """The pullback of each float64 operand agrees with the reference's slope in a random direction."""
    generator = np.random.default_rng(0)
    result, pullback = bg.vjp(op, *map(bg.asarray, operands))
    cotangent = generator.standard_normal(result.shape)
    for position, gradient in enumerate(bg.realize(pullback(bg.asarray(cotangent)))):
        direction = generator.standard_normal(operands[position].shape)
        above, below = (
            reference(*operands[:position], operands[position] + step * direction, *operands[position + 1 :])
            for step in (1e-6, -1e-6)
        )
        slope = ((above - below) * cotangent).sum() / 2e-6
        np.testing.assert_allclose((gradient.numpy() * direction).sum(), slope, rtol=1e-6, atol=1e-6)
