"""SSNet Eq. 27-32 and the usual Newton-Schulz iteration, literally, for one image's ``(N, C)`` float64 array."""

import numpy as np


def upper(a):
    return np.array([a[i, j] for i in range(len(a)) for j in range(i, len(a))])


def average(x):
    return sum(np.outer(row, row) for row in x) / len(x)


def maximum(x):
    return np.max([np.outer(row, row) for row in x], axis=0)


def _of_average(x, function):
    """The singular values of the rows give even the zero eigenvalues of their mean outer product accurately."""
    _, singular, vectors = np.linalg.svd(x / np.sqrt(len(x)))
    eigenvalues = np.pad(singular**2, (0, len(vectors) - len(singular)))
    return vectors.T @ np.diag(function(eigenvalues)) @ vectors


def log(x, eps):
    return _of_average(x, lambda t: np.log(t + eps))


def sqrt(x):
    return _of_average(x, np.sqrt)


def power(x, alpha):
    return np.sign(x) * np.abs(x) ** alpha


def newton_schulz(a, iterations):
    identity = np.eye(len(a))
    y, z = a / np.trace(a), identity
    for _ in range(iterations):
        step = (3 * identity - z @ y) / 2
        y, z = y @ step, step @ z
    return y * np.sqrt(np.trace(a))
