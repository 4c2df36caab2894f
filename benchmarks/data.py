"""The data of the workloads."""

import numpy as np


def correlated(rng, n, d, smallest=0.01):
    """A matrix whose singular values, over the root of its longer side, fall from about 1 to `smallest`."""
    m = min(n, d)
    rotation = np.linalg.qr(rng.standard_normal((m, m)))[0]
    X = rng.standard_normal((max(n, d), m)) @ (np.geomspace(1, smallest, m)[:, None] * rotation)
    return X if n >= d else np.ascontiguousarray(X.T)


def regression(n, d, targets=(), dtype=np.float64, smallest=0.01):
    rng = np.random.default_rng(0)
    X = correlated(rng, n, d, smallest)
    y = X @ rng.standard_normal((d, *targets)) + 3 * rng.standard_normal((n, *targets))
    return X.astype(dtype), y.astype(dtype)


def classification(n, d, smallest=0.01):
    rng = np.random.default_rng(0)
    X = correlated(rng, n, d, smallest)
    score = X @ rng.standard_normal(d)
    return X, (2 * score / score.std() + rng.logistic(size=n) > 0).astype(float)


def digit_features(n):
    """384 features of n handwritten digits, by one layer of random convolutions, and their labels.

    The images are scikit-learn's copy of Alpaydin and Kaynak's. Beyond those, some are used again, shifted.
    """
    from sklearn.datasets import load_digits

    rng, digits = np.random.default_rng(0), load_digits()
    shifted = [
        np.roll(digits.images / 16, (k % 3 - 1, k // 3 - 1), (1, 2)) for k in (4, 0, 1, 2, 3, 5, 6, 7, 8)
    ]
    order = rng.permutation(n)
    images, labels = np.concatenate(shifted)[order], np.tile(digits.target, 9)[order]
    patches = np.lib.stride_tricks.sliding_window_view(images, (5, 5), (1, 2)).reshape(n, 2, 2, 2, 2, 25)
    maps = np.maximum(patches @ rng.standard_normal((25, 96)) / 5 + rng.standard_normal(96) / 4, 0)
    return maps.mean((2, 4)).reshape(n, 384).astype(np.float32), labels


def tanh_jacobian(rng, inputs, width):
    """The gradients in its parameters, at each number of `inputs`, of a network with two tanh layers."""
    w1, b1, b2 = rng.standard_normal((3, width))
    W2 = rng.standard_normal((width, width)) / np.sqrt(width)
    w3 = rng.standard_normal(width) / np.sqrt(width)
    first = np.tanh(inputs[:, None] * w1 + b1)
    second = np.tanh(first @ W2 + b2)
    in_b2 = w3 * (1 - second**2)
    in_b1 = in_b2 @ W2.T * (1 - first**2)
    in_W2 = (first[:, :, None] * in_b2[:, None]).reshape(len(inputs), -1)
    return np.hstack([inputs[:, None] * in_b1, in_b1, in_W2, in_b2, second])


def conditioned(rng, n, d, condition):
    """A tall X for which the eigenvalues of XᵀX/n fall geometrically from 1 to exactly 1/condition."""
    Z = rng.standard_normal((n, d))
    whitening = np.linalg.inv(np.linalg.cholesky(Z.T @ Z / n)).T
    rotation = np.linalg.qr(rng.standard_normal((d, d)))[0]
    return Z @ (whitening * np.geomspace(1, condition**-0.5, d) @ rotation)


def dummies(rng, n, d, factors=5):
    """Indicators of every level of some factors. Each factor's sum to 1: the rank is d − factors + 1."""
    levels = d // factors
    return np.hstack([np.eye(levels)[rng.permutation(n) % levels] for _ in range(factors)])
