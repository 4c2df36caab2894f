"""The simplest function that fits the data to within their noise."""

from typing import Any

from .._base import arrays
from .._base.shortcut import shortcut
from .._base.status import report
from .._model.fit import Fit
from ..features import FeatureMap
from ..kernels import Kernel
from ..penalties import Penalty
from .bound import bound_fit
from .call import gather


@shortcut
def morozov(
    X: Any,
    y: Any,
    noise: Any,
    *,
    intercept: bool = False,
    sample_weight: Any = None,
    kernel: Kernel | None = None,
    features: FeatureMap | None = None,
    penalty: Penalty | None = None,
    prior_mean: Any = None,
) -> Fit:
    """Minimize ‖f‖ subject to (1/n) Σ |f(xᵢ) − yᵢ|² ≤ noise², for each target.

    `fit.lam` is the λ at which `ridge` gives the same fit, with a last axis for several targets. It is ∞
    if the unpenalized part alone meets the bound. If no function does, the status is `INFEASIBLE` and the
    least-squares fit is returned.

    `noise` is a root-mean-square residual, of any shape, whose axes lead the result. The other arguments
    are those of `ridge`.

    >>> import tikhojax as tj
    >>> fit = tj.morozov([[1.0], [1.0]], [2.0, 2.0], 0.5)
    >>> print(fit.coef.round(3), round(float(fit.lam), 3))
    [1.5] 0.333
    """
    options = dict(kernel=kernel, features=features, penalty=penalty, prior_mean=prior_mean)
    problem, factors, y = gather(X, y, intercept=intercept, sample_weight=sample_weight, **options)
    fit = bound_fit(problem, factors, y, arrays.as_real(noise, "noise", problem.dtype), "noise")
    report(fit.status, "morozov")
    return fit
