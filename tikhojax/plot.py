"""Pictures of paths, filters, choices and smooths. They need matplotlib: `pip install "tikhojax[plot]"`.

Each function draws on `ax`, or on a new figure, and returns the axes. Other keywords go to `ax.plot`.
`terms` takes and returns several axes.

>>> import jax, jax.numpy as jnp, tikhojax as tj, tikhojax.plot
>>> X, y, _ = tj.datasets.regression(50, [4.0, 1.0, 0.25], jax.random.key(0))
>>> ax = tikhojax.plot.path(tj.ridge(X, y, jnp.logspace(-3, 2, 30)), labels=["a", "b", "c"])
>>> ax.get_xlabel(), len(ax.lines)
('λ', 3)
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._base import arrays
from ._model.fit import Fit
from ._selection.select import Selection
from ._selection.tune import Tuned
from ._solvers.spectrum import Spectrum, decompose
from .features import Additive
from .filters import Filter, Truncated

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.colors import CenteredNorm
    from matplotlib.ticker import LogLocator, MaxNLocator
except ImportError as error:
    raise ImportError('tikhojax.plot needs matplotlib: pip install "tikhojax[plot]".') from error

__all__ = ["convergence", "filters", "lcurve", "path", "picard", "selection", "terms"]

_MOST_LABELS = 12  # A longer legend would hide the picture.
_STEPS = 201, 41  # The points along a curve, and along each side of a contour plot.
_MOST_MARKS = 2000  # Of the rows in a rug.
_MARK: dict[str, Any] = dict(marker="o", linestyle="", color="black", markerfacecolor="none", markersize=9)


def _axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = pyplot.subplots(layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _legend(ax: Axes) -> Axes:
    if 0 < len(ax.get_legend_handles_labels()[1]) <= _MOST_LABELS:
        ax.legend(fontsize="small")
    return ax


def _scale(ax: Axes, x: np.ndarray) -> None:
    """A logarithmic axis if x spans decades, with a linear stretch to hold 0."""
    positive = x[(x > 0) & np.isfinite(x)]
    if positive.size and positive.max() > 50 * positive.min():
        if np.any(x <= 0):
            ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())), linscale=0.5)
        else:
            ax.set_xscale("log")
    elif x.dtype.kind in "iu":
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def _parameter(grid: Any, name: str) -> tuple[np.ndarray, str]:
    """The values of a grid, and what to call them."""
    if isinstance(grid, Filter):
        grid, name = grid._parameter, dataclasses.fields(grid)[0].name
    return np.asarray(grid), "λ" if name == "lam" else name


def _require_path(fit: Fit) -> None:
    arrays.require(fit, Fit, "fit", "tj.ridge(X, y, lams)")
    if len(fit.shape) != 1:
        raise ValueError(f"`fit` must be a path with one axis, got shape {fit.shape}. Index it, as fit[0].")


def _target(values: Any, axes: int, target: int | None) -> np.ndarray:
    """One target's part of `values`, or all. Any axis beyond the first `axes` is that of the targets."""
    values = np.asarray(values)
    return values if target is None or values.ndim == axes else values[..., target]


def path(
    fit: Fit,
    grid: Any = None,
    *,
    labels: Sequence[str] | None = None,
    target: int | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Each coefficient along a path.

    Args:
        fit: a path with one axis.
        grid: what to plot against: the filter, steps or radii that made the path. By default it is λ, or
            the position in the path if λ does not vary.
        labels: a name for each coefficient, such as a DataFrame's columns.
        target: which target or class to show. By default, all.
        ax: the axes to draw on.
    """
    _require_path(fit)
    coef, lam = _target(fit.coef, 2, target), _target(fit.lam, 1, target or 0)
    if grid is not None:
        x, name = _parameter(grid, "parameter")
    elif lam.shape == fit.shape and len(np.unique(lam)) > 1:
        x, name = lam, "λ"
    else:
        x, name = np.arange(len(fit)), "position in the path"
    if x.shape != fit.shape:
        raise ValueError(f"`grid` must have the path's shape {fit.shape}, got {x.shape}.")
    if labels is not None and len(labels) != coef.shape[1]:
        raise ValueError(f"`labels` must name the {coef.shape[1]} coefficients, got {len(labels)}.")

    coef, what = (np.abs(coef), "|coefficient|") if np.iscomplexobj(coef) else (coef, "coefficient")
    ax, order = _axes(ax, name, what), np.argsort(x, kind="stable")
    for j, values in enumerate(np.moveaxis(coef[order], 1, 0)):
        first, *others = ax.plot(x[order], values, **style)
        for line in others:
            line.set_color(first.get_color())
        if labels is not None:
            first.set_label(list(labels)[j])
    _scale(ax, x)
    return _legend(ax)


def filters(
    *filters: Filter, spectrum: Spectrum | None = None, y: Any = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """φ(μ) for each filter, and for each entry of a filter's path.

    Args:
        filters: from `tj.filters`.
        spectrum: show φ at its eigenvalues. By default μ runs from 0 to 1.
        y: the targets, for the filters that depend on them. Those need `spectrum` too.
        ax: the axes to draw on.
    """
    if not filters:
        raise TypeError("`filters` takes one or more filters, such as tj.filters.Tikhonov(0.1).")
    for filter in filters:
        arrays.require(filter, Filter, "filters", "tj.filters.Tikhonov(0.1)")
    if spectrum is None:
        if any(isinstance(filter, Truncated) for filter in filters):
            raise ValueError("Truncated counts eigenvalues, so pass `spectrum=tj.decompose(X)`.")
        mu = np.linspace(0, 1, 401)
        factors = [filter._over_path(lambda f: f(arrays.as_real(mu, "mu"))) for filter in filters]
    else:
        arrays.require(spectrum, Spectrum, "spectrum", "tj.decompose(X)")
        mu, style = np.asarray(spectrum.eigenvalues)[: int(spectrum.rank)], {"marker": ".", **style}
        factors = [spectrum.filter_factors(filter, y) for filter in filters]

    ax = _axes(ax, "eigenvalue μ", "filter factor φ(μ)")
    for filter, phi in zip(filters, map(np.asarray, factors), strict=True):
        values, name = _parameter(filter, "")
        for index in np.ndindex(values.shape):
            label = f"{type(filter).__name__}, {name} = {values[index]:.4g}"
            ax.plot(mu, phi[index][: len(mu)], **{"label": label, **style})
    if spectrum is not None:
        _scale(ax, mu)
    return _legend(ax)


def selection(
    selection: Selection, *, target: int | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """The scores of a `Selection` along its grid, with the choice circled.

    With `per_target` there is a curve for each target, unless `target` picks one.
    """
    arrays.require(selection, Selection, "selection", "tj.select(X, y)")
    x = np.asarray(selection.grid)
    penalized = x.dtype.kind == "f" and np.array_equal(selection.fit.lam, selection.parameter, equal_nan=True)
    name = "λ" if penalized else "parameter"
    if x.ndim != 1:
        raise ValueError(f"The grid of `selection` must have one axis, got shape {x.shape}.")
    scores, order = _target(selection.scores, 1, target), np.argsort(x)
    chosen, score = (_target(v, 0, target) for v in (selection.parameter, selection.score))
    ax = _axes(ax, name, "score")
    ax.plot(x[order], scores[order], **style)
    label = "chosen" if chosen.ndim else f"{name} = {chosen:.4g}"
    edge = ", at the grid's edge" if np.any(_target(selection.at_edge, 0, target)) else ""
    ax.plot(chosen, score, label=label + edge, **_MARK)
    _scale(ax, x)
    finite = scores[np.isfinite(scores)]
    if finite.size and finite.min() > 0 and finite.max() > 10 * finite.min():
        ax.set_yscale("log")
    if ax.get_xscale() == "log" and finite.size:
        _trim(ax, x[order], scores[order].reshape(len(x), -1), chosen)
    return _legend(ax)


def _trim(ax: Axes, x: np.ndarray, scores: np.ndarray, chosen: np.ndarray) -> None:
    """Show at most two decades of the level stretches at either end, which a search makes very long."""
    known = np.ma.masked_invalid(scores)
    steep = np.ma.filled(np.abs(np.diff(known, axis=0)) > 1e-4 * np.abs(known[1:]), False).any(1)
    shown = np.concatenate([x[1:][steep], x[:-1][steep], np.ravel(chosen)])
    shown, (left, right) = shown[np.isfinite(shown)], ax.get_xlim()
    if steep.any():
        ax.set_xlim(max(left, shown.min() / 100), min(right, shown.max() * 100))


def _sizes(fit: Fit, X: Any, y: np.ndarray, weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """The root-mean-square residual and ‖f‖ along a path, each averaged in squares over the targets."""
    f, lead = np.asarray(fit.predict(X)), fit.shape
    if f.shape[len(lead) :] != y.shape:
        raise ValueError(f"`y` must have the shape {f.shape[len(lead) :]} of a prediction, got {y.shape}.")
    s = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    squares = np.mean(np.abs(f - y).reshape(*lead, len(y), -1) ** 2, -1)
    norm = np.sqrt(np.mean(np.asarray(fit.norm).reshape(*lead, -1) ** 2, -1))
    return np.sqrt(np.average(squares[..., s > 0], -1, s[s > 0])), norm


def lcurve(
    fit: Fit,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    mark: Fit | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """‖f‖ against the root-mean-square residual along a path, on logarithmic axes.

    Args:
        fit: a path with one axis.
        X: the inputs that it was fitted to.
        y: the targets.
        sample_weight: the weights, if it had any.
        mark: one fit to circle, such as `selection.fit`.
        ax: the axes to draw on.
    """
    _require_path(fit)
    y = np.asarray(arrays.numbers(y, "y"))
    sizes = _sizes(fit, X, y, sample_weight)
    ax = _axes(ax, "root-mean-square residual", "‖f‖")
    ax.plot(*sizes, **{"marker": ".", **style})
    if mark is not None:
        arrays.require(mark, Fit, "mark", "tj.select(X, y).fit")
        label = f"λ = {float(mark.lam):.4g}" if mark.lam.ndim == 0 and mark.lam > 0 else "chosen"
        ax.plot(*_sizes(mark, X, y, sample_weight), label=label, **_MARK)
    ax.set_xscale("log", nonpositive="mask")
    ax.set_yscale("log", nonpositive="mask")
    for axis in (ax.xaxis, ax.yaxis):  # Over a short range, the default labels run into each other.
        low, high = axis.get_view_interval()
        if high < 100 * low:
            axis.set_major_locator(MaxNLocator(4) if high < 5 * low else LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    return _legend(ax)


def picard(X: Any, y: Any, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The singular values σₖ of X, the data's coefficients |uₖᵀy|, and their ratios, the solution's.

    The modes are worth keeping as long as the ratios fall. Where |uₖᵀy| levels off, noise has taken over.
    X may be a `Spectrum`. With weights or a kernel, σₖ is √(nμₖ). Several targets are averaged in squares.
    """
    spectrum = X if isinstance(X, Spectrum) else decompose(X)
    rank, rows = int(spectrum.rank), np.count_nonzero(spectrum._data.weights)
    sigma, c = np.sqrt(rows * np.asarray(spectrum.eigenvalues)[:rank]), np.asarray(spectrum.picard(y))
    c = np.sqrt(np.mean(c.reshape(len(c), -1) ** 2, 1))[:rank]
    ax, k = _axes(ax, "mode k", ""), np.arange(1, rank + 1)
    curves = {"$σ_k$": (sigma, "."), "$|u_k^T y|$": (c, "x"), "$|u_k^T y| / σ_k$": (c / sigma, "+")}
    for label, (values, marker) in curves.items():
        ax.plot(k, values, **{"marker": marker, "linewidth": 0.7, "label": label, **style})
    ax.set_yscale("log", nonpositive="mask")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return _legend(ax)


def convergence(
    result: Fit | Tuned, steps: Any = None, *, optimum: Any = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """The objective against the number of steps, with a curve for each λ or radius, and for each target.

    Args:
        result: the `Fit` of an iteration, whose last path axis is the steps, or what `tune` returns.
        steps: the counts that were asked for. By default 0, 1, 2, and so on.
        optimum: the least objective, or one for each curve. The gap to it is shown on a logarithmic axis.
        ax: the axes to draw on.
    """
    if isinstance(result, Fit) and result.objective is not None and result.shape:
        values = np.moveaxis(np.asarray(result.objective), len(result.shape) - 1, 0)
        lams = np.asarray(result.lam)[:, 0] if values.ndim == np.ndim(result.lam) == 2 else np.zeros(0)
    elif isinstance(result, Tuned):
        values, lams = np.moveaxis(np.asarray(result.history), -1, 0)[: np.max(result.steps) + 1], np.zeros(0)
    else:
        raise TypeError("`result` must come from `tune`, or from an iteration given several `steps`.")
    x = np.arange(len(values)) if steps is None else np.asarray(steps)
    if x.shape != values.shape[:1]:
        raise ValueError(f"`steps` must have shape {values.shape[:1]}, as in the call; got {x.shape}.")
    if len(np.unique(lams)) > 1:
        style = {"label": [f"λ = {lam:.4g}" for lam in lams], **style}

    ax, order = _axes(ax, "steps", "objective" if optimum is None else "objective − optimum"), np.argsort(x)
    if optimum is not None:
        values = values - np.asarray(optimum)
        ax.set_yscale("log", nonpositive="mask")
    ax.plot(x[order], values.reshape(len(x), -1)[order], **style)
    _scale(ax, x)
    return _legend(ax)


def terms(fit: Fit, X: Any, *, target: int | None = None, ax: Any = None, **style: Any) -> list[Axes]:
    """Each smooth of an additive model, on axes of its own, with the rows of X marked.

    A curve has a pointwise band of two posterior standard deviations to either side, if the fit has a
    posterior. A cyclic one is drawn over one period. A tensor product is a filled contour in its first two
    columns, with any others at their medians.

    Args:
        fit: one fit, made with `features=tj.features.Additive(...)`.
        X: the inputs to mark, whose range is drawn. Usually those that it was fitted to.
        target: which target or class to show, if there are several.
        ax: the axes to draw on, one for each smooth.

    >>> import numpy as np, tikhojax as tj, tikhojax.plot
    >>> X = np.random.default_rng(0).uniform(size=(200, 2))
    >>> f = tj.features.Additive(X, smooth=[0], linear=[1])
    >>> fit = tj.ridge(X, np.sin(6 * X[:, 0]), 1e-6, features=f, penalty=f.penalty, intercept=True)
    >>> [ax.get_ylabel() for ax in tikhojax.plot.terms(fit, X)]
    ['f(x0)']
    """
    arrays.require(fit, Fit, "fit", "tj.ridge(X, y, lam, features=f, penalty=f.penalty, intercept=True)")
    if not isinstance(features := fit._model.features, Additive):
        raise TypeError("`fit` must have been made with features=tj.features.Additive(...).")
    if fit.shape:
        raise ValueError(f"`fit` must be one fit, not a path of shape {fit.shape}. Index it, as fit[0].")
    if target is None and fit.coef.ndim > 1 and fit.coef.shape[1] > 1:
        raise ValueError(f"`fit` has {fit.coef.shape[1]} targets or classes. Choose one with `target`.")
    if np.iscomplexobj(coef := _target(fit.coef, 1, target or 0)):
        raise TypeError("`terms` draws real functions, but `fit` is complex.")
    X = np.array(fit._as_inputs(X)).reshape(-1, fit._model.columns)
    X = X[np.isfinite(X[:, features._used]).all(1)]
    if not len(X):
        raise ValueError("`X` must have a row that is finite in all the columns of the model.")
    offset = np.zeros(X.shape[1]) if fit._model.origin is None else np.asarray(fit._model.origin, float)
    fit = fit._local()
    names = [name if isinstance(name, str) else f"x{name}" for name in features._names]
    typical = np.zeros(X.shape[1], X.dtype)
    typical[features._used] = np.median(X[:, features._used], 0)
    limits = np.stack([X.min(0), X.max(0)], 1)
    for j, (start, period) in features._cycles.items():
        X[:, j], limits[j] = start + (X[:, j] - start) % period, (start, start + period)
    marks, panels = X[:: math.ceil(len(X) / _MOST_MARKS)] + offset, _panels(ax, len(features.smooth))
    origin = np.asarray(features(typical[None]))

    for ax, columns, place in zip(panels, features.smooth, features.slices, strict=True):
        shown, label = list(columns[:2]), f"f({', '.join(names[j] for j in columns)})"
        sides = np.linspace(limits[shown, 0], limits[shown, 1], _STEPS[len(shown) - 1], dtype=X.dtype).T
        grid = np.meshgrid(*sides)
        points = np.tile(typical, (grid[0].size, 1))
        points[:, shown] = np.stack(grid, -1).reshape(len(points), -1)
        B = np.zeros((len(points), len(coef)), X.dtype)
        B[:, place] = np.asarray(features(points))[:, place]
        f = B @ coef
        sides, grid = sides + offset[shown, None], [x + offset[j] for x, j in zip(grid, shown, strict=True)]
        if len(shown) == 1:
            (line,) = _axes(ax, names[shown[0]], label).plot(sides[0], f, **style)
            if fit._model.posterior is not None:
                band = 2 * _std_of_difference(fit, origin, B, target or 0)
                ax.fill_between(sides[0], f - band, f + band, color=line.get_color(), alpha=0.2, linewidth=0)
            x, rug = marks[:, shown[0]], dict(color="black", alpha=0.3, markeredgewidth=0.6)
            ax.plot(x, np.full(len(x), 0.02), "|", transform=ax.get_xaxis_transform(), **rug)
        else:
            _axes(ax, names[shown[0]], names[shown[1]])
            filled = ax.contourf(*grid, f.reshape(grid[0].shape), 12, cmap="RdBu_r", norm=CenteredNorm())
            ax.figure.colorbar(filled, ax=ax, label=label)
            ax.plot(*marks[:, shown].T, ".", color="black", alpha=0.3, markersize=2, markeredgewidth=0)
            ax.set_title(
                ", ".join(f"{names[j]} = {typical[j] + offset[j]:.4g}" for j in columns[2:]),
                fontsize="medium",
            )
    return panels


def _panels(ax: Any, count: int) -> list[Axes]:
    """The given axes, or those of a new figure."""
    if ax is None:
        rows = math.ceil(count / max(3, math.sqrt(count)))
        columns = math.ceil(count / rows)
        figure = pyplot.figure(figsize=(4 * columns, 3 * rows), layout="constrained")
        return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    if len(panels := list(np.ravel(ax))) < count:
        raise ValueError(f"`ax` must hold axes for each of the {count} smooths, got {len(panels)}.")
    return panels[:count]


def _std_of_difference(fit: Fit, origin: np.ndarray, B: np.ndarray, target: int) -> np.ndarray:
    """The posterior standard deviation of Bw, as that of f(origin + B) − f(origin), both given as features.

    The intercept drops out of the difference. An `origin` among the data keeps the two variances small.
    """
    model = fit._model.replace(features=None, names=None, columns=B.shape[1])
    C = dataclasses.replace(fit, _model=model).predict_cov(np.vstack([origin, origin + B]))
    C = _target(C, 2, target)
    return np.sqrt(np.maximum(np.diag(C)[1:] - 2 * C[0, 1:] + C[0, 0], 0))
