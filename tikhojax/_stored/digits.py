"""Which float64 objects would answer wrongly in float32, to which JAX rounds a pickle unless x64 is on."""

import pickle
from typing import Any

import jax
import numpy as np

from .._model.fit import Fit
from .._solvers.spectrum import Spectrum
from .._streams.moments import Rooted
from ..features import Additive, Nystrom

_EPS = float(np.finfo(np.float32).eps)
_MOST = _EPS**-0.5  # By which the terms of a sum may exceed it, for float32 to keep half its digits.
_SAMPLE = 256  # Rows.


def is_double(thing: Any) -> bool:
    return any(getattr(x, "dtype", None) in (np.float64, np.complex128) for x in jax.tree.leaves(thing))


def needs_float64(thing: Any) -> bool:
    if isinstance(thing, Fit):
        cancels = thing._model.kernel is not None or isinstance(thing._model.features, Nystrom)
        return is_double(thing.coef) and (cancels or _level_cancels(thing))
    if isinstance(thing, Rooted):
        spread = np.linalg.norm(np.asarray(thing.root), axis=-2)
        return is_double(thing) and _is_far(thing.origin, spread)
    if isinstance(thing, Additive):
        return is_double(thing._low) and _is_far(thing._low, thing._span)
    return isinstance(thing, Spectrum) and is_double(thing._factors.basis) and _is_fine(thing)


def _is_far(level: Any, spread: Any) -> bool:
    level, spread = np.abs(np.asarray(level)), np.asarray(spread)
    return bool(np.any((level > _MOST * spread) & (spread > np.finfo(float).eps ** 0.75 * level)))


def _is_fine(spectrum: Spectrum) -> bool:
    """Whether it resolves what float32 does not."""
    mu = np.asarray(spectrum._factors.mu)
    return spectrum._model.kernel is not None or bool(np.any((mu > 0) & (mu * _MOST < mu[..., :1])))


def _level_cancels(fit: Fit) -> bool:
    """Whether a linear fit's terms, at the mean row, are far greater than its values."""
    posterior: Any = fit._model.posterior
    mean = getattr(getattr(posterior, "space", posterior), "mean", None)
    X = getattr(getattr(posterior, "data", None), "X", None)
    if mean is None and (fit._model.features is not None or not isinstance(X, jax.Array)):
        return False
    mean = np.asarray(X).mean(-2) if mean is None else np.asarray(mean)[..., 0, :]
    w = np.moveaxis(np.asarray(fit.coef), len(fit.shape), -1)
    terms = w * np.expand_dims(mean, tuple(range(mean.ndim - 1, w.ndim - 1)))
    values = np.abs(terms.sum(-1) + np.asarray(fit.intercept))
    misfit = np.asarray(fit._misfit)
    misfit = misfit.reshape(misfit.shape + (1,) * (values.ndim - misfit.ndim))
    return bool(np.any(np.abs(terms).sum(-1) > _MOST * (values + misfit)))


def was_float64(fit: Fit) -> bool:
    """Whether an old kernel fit, now in float32, has a λ that float32 did not resolve and terms that cancel.

    The formats before 2 do not say which precision they were written in.
    """
    model = fit._model
    if model.knots is not None or model.inputs is None or model.inputs.dtype == bool or is_double(fit.coef):
        return False
    if model.mapped.ndim:
        return any(was_float64(fit[index]) for index in np.ndindex(model.mapped.shape))
    rows = model.inputs[:: -(-len(model.inputs) // _SAMPLE)]
    K, alpha = np.asarray(model.design(rows)), np.moveaxis(np.asarray(fit.coef), len(fit.shape), -1)
    lost = _EPS * np.abs(K).max() * np.linalg.norm(alpha, axis=-1) > 0.01 * np.abs(alpha @ K.T).max(-1)
    lost, lam = (x.reshape(*fit.shape, -1) for x in (lost, np.asarray(fit.lam)))
    return bool(np.any(lost & (lam < 4 * _EPS * abs(K.mean())) & (np.asarray(fit.status) == 0)[..., None]))


def refusal(thing: Any) -> pickle.UnpicklingError:
    kind = "Summary" if isinstance(thing, Rooted) else type(thing).__name__
    return pickle.UnpicklingError(
        f"This pickle holds a float64 {kind}, which would answer wrongly once rounded to float32. "
        "Call jax.config.update('jax_enable_x64', True) before opening it."
    )
