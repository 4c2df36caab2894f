"""The inputs and the options of a call: checked, cast, and with rows of weight zero made harmless."""

import dataclasses
from typing import Any, ClassVar, Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base import arrays, limit
from .._base.derivatives import frozen
from .._base.jit import compiled
from .._base.status import Status, flag, worst
from .._numerics.linalg import adjoint, times
from .._numerics.operator import ArrayOperator, Operator, as_operator, is_operator
from ..features import FeatureMap
from ..kernels import Kernel, Precomputed
from ..penalties import Penalty, _Weighted

Method = Literal["auto", "cholesky", "gram", "svd", "cg"]

MOST_FREE = 32  # Shapes are static, so wide X keeps this much room for features whose penalty is zero.

_LINEAR_ROUTE = (
    "Use method='cg' in `ridge`, or pass X as a lineax operator or a sparse matrix: those need only products."
)
_KERNEL_ROUTE = (
    "Use method='cg' in `ridge` for the exact fit by blocked kernel products, or approximate the kernel with "
    "features=tj.features.Nystrom(kernel, centers) or RandomFourier."
)


class Problem(eqx.Module):
    """Everything about a fit but the targets and the amount of regularization.

    `prepare` builds it outside `jit`. Inside, call `cleaned` first: the other methods assume it.
    """

    X: Any  # An array of shape (n, d), or an `Operator`.
    sample_weight: Float[Array, " n"] | None
    kernel: Kernel | None
    features: FeatureMap | None
    penalty: Penalty | None
    prior_mean: Inexact[Array, " m"] | None
    intercept: bool = eqx.field(static=True)
    method: Method = eqx.field(static=True)
    primal: bool = eqx.field(static=True, default=False)  # Solve in the features even if X is wide.
    gigabytes: float = eqx.field(static=True, default_factory=limit.current.get)  # The dense limit.

    summarized: ClassVar[bool] = False

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    def with_prior_mean(self, prior_mean: Any, y: Any) -> "Problem":
        """This problem with a prior mean, of shape (d,) or that of `coef`, checked."""
        if prior_mean is None:
            return self
        if self.kernel is not None:
            raise ValueError(
                "`kernel` and `prior_mean` cannot be combined: `prior_mean` is for linear models."
            )
        prior_mean, d = arrays.as_inexact(prior_mean, "prior_mean", self.dtype), self.width
        if prior_mean.shape not in [(d,), (d, *np.shape(y)[1:])]:
            raise ValueError(
                f"`prior_mean` must have shape ({d},) or that of `coef`, got {prior_mean.shape}."
            )
        return self.replace(prior_mean=prior_mean.T)

    @property
    def width(self) -> int:
        """The number of columns of `design`."""
        return (self.X if self.features is None else jax.eval_shape(_design, self.features, self.X)).shape[1]

    @property
    def dtype(self) -> np.dtype:
        """The real dtype of the computation."""
        return jnp.finfo(self.X.dtype).dtype

    @property
    def matrix_free(self) -> bool:
        """Whether X is an `Operator`. There is then no kernel and no feature map."""
        return isinstance(self.X, Operator)

    def check_size(self, side: int, *, factored: bool = True) -> None:
        """Raise if a dense square matrix of this side is out of reach."""
        route = _LINEAR_ROUTE if self.kernel is None else _KERNEL_ROUTE
        limit.check(side, self.X.dtype, self.gigabytes, route, factored=factored)

    def require_rows(self, what: str) -> None:
        """Raise if the rows only stand in for the data."""

    @property
    def count(self) -> Int[Array, ""]:
        """The number of rows that have weight."""
        return jnp.sum(self.weights > 0)

    @property
    def inputs(self) -> tuple[FeatureMap | None, int]:
        """The feature map that new rows go through, and how many columns they have."""
        return self.features, self.X.shape[1]

    @property
    def precomputed(self) -> bool:
        return isinstance(self.kernel, Precomputed)

    @property
    def weights(self) -> Float[Array, " n"]:
        """The share p of each row in the mean loss. They sum to 1."""
        if self.sample_weight is None:
            return jnp.full(len(self.X), 1 / len(self.X), self.dtype)
        s = self.sample_weight / frozen(jnp.max(self.sample_weight))
        return s / jnp.sum(s)

    def cleaned(self) -> "Problem":
        """This problem with parameters at the data's precision, and no junk in rows of weight zero.

        A row of weight zero that holds ordinary numbers is kept, as the derivative in its weight needs it.
        """
        self = arrays.cast(self, self.dtype)
        X = self.X
        if self.sample_weight is not None:
            idle = self.sample_weight == 0
            if self.matrix_free:
                X = X.cleaned(idle, _ordinary)
            elif self.precomputed:
                X = jnp.where((idle[:, None] | idle) & ~_ordinary(X), 0, X)
            else:
                usable = jnp.all(_ordinary(X), 1) & jnp.all(_ordinary(frozen(self).design()), 1)
                stand_in = frozen(jnp.take(X, jnp.argmax(self.sample_weight)[None], 0))
                X = jnp.where((idle & ~usable)[:, None], stand_in, X)
        return self.replace(X=X)

    def design(self) -> Inexact[Array, "n m"]:
        """The inputs after the feature map."""
        if self.matrix_free:
            raise self.X.refusal("this call")
        if self.features is None:
            return self.X
        limit.check_held(len(self.X), self.width, self.X.dtype, self.gigabytes)
        return apply_features(self.features, self.X)

    def apply(self, w: Inexact[Array, "*b m"]) -> Inexact[Array, "*b n"]:
        """The design times each vector w."""
        return self.X.apply(w) if self.matrix_free else times(self.design(), w)

    def kernel_matrix(self) -> Inexact[Array, "n n"]:
        assert self.kernel is not None
        if self.method == "cg":
            raise ValueError(
                "`kernel` and `method='cg'` can be combined only in `ridge`, and in `evaluate` and `select` "
                "with a grid of λ and Holdout or KFold."
            )
        self.check_size(len(self.X), factored=False)
        if self.precomputed:
            return (self.X + adjoint(self.X)) / 2
        design = self.design()
        return apply_kernel(self.kernel, design, design)

    def targets(self, y: Inexact[Array, "n *t"]) -> Inexact[Array, "t n"]:
        """The targets as rows, with junk at weight zero replaced by a real row's value."""
        Y = y.reshape(len(y), -1).T
        if self.sample_weight is not None:
            stand_in = frozen(jnp.take(Y, jnp.argmax(self.sample_weight)[None], 1))
            Y = jnp.where((self.sample_weight == 0) & ~_ordinary(Y), stand_in, Y)
        return Y.astype(jnp.result_type(Y, self.X.dtype))

    def beyond_prior(self, Y: Inexact[Array, "t n"]) -> Inexact[Array, "t n"]:
        """What the prior mean leaves unexplained."""
        return Y if self.prior_mean is None else Y - self.apply(self.prior_mean)

    def status(self, *data: Array) -> Int[Array, ""]:
        """The status of the options, and of `data`: the targets, and the design or kernel matrix."""
        found = [flag(~arrays.all_finite((data, self.prior_mean)), Status.BAD_DATA)]
        if self.matrix_free:
            found.append(range_status(self.X.magnitude()))
        if self.kernel is not None:
            # A bad parameter spoils the kernel matrix, so it has to be named first.
            valid = self.kernel._is_valid()
            found = [jnp.where(valid, found[0], np.int32(Status.BAD_PARAMETER))]
            found.append(flag(~arrays.all_finite(self.X), Status.BAD_DATA))
        if self.precomputed:  # Loose enough to let finite differences through.
            lopsided = jnp.max(jnp.abs(self.X - adjoint(self.X))) > 0.01 * jnp.max(jnp.abs(self.X))
            found.append(flag(lopsided, Status.BAD_DATA))
        if self.penalty is not None:
            found.append(flag(~self.penalty._is_valid(), Status.BAD_PARAMETER))
        if (s := self.sample_weight) is not None:
            found.append(flag(~(jnp.all((s >= 0) & (s < jnp.inf)) & jnp.any(s > 0)), Status.BAD_WEIGHTS))
        return worst(*found)


def range_status(X: Inexact[Array, "n d"]) -> Int[Array, ""]:
    """Whether X is finite, and of a size whose squares neither overflow nor vanish."""
    size, info = jnp.max(jnp.abs(frozen(X))), jnp.finfo(X.dtype)
    outside = (size > float(info.max * info.eps) ** 0.5) | (size > 0) & (
        size < float(info.tiny / info.eps) ** 0.5
    )
    return worst(flag(~arrays.all_finite(X), Status.BAD_DATA), flag(outside, Status.OUT_OF_RANGE))


def _ordinary(x: Array) -> Bool[Array, "..."]:
    """Where x is small enough to be raised to a few powers and then multiplied by a weight of zero."""
    return jnp.abs(x) < float(jnp.finfo(x.dtype).max) ** 0.2


def apply_features(features: FeatureMap, X: Inexact[Array, "n d"]) -> Inexact[Array, "n m"]:
    """The features of X, at X's precision."""
    out = arrays.as_inexact(features(X), "features(X)", X.dtype)
    if out.ndim != 2 or len(out) != len(X):
        raise ValueError(f"`features` must map shape {X.shape} to ({len(X)}, m), but gave {out.shape}.")
    return out


_design = compiled()(apply_features)  # Compiled, so that it takes rows on any mesh.


def apply_kernel(kernel: Kernel, A: Inexact[Array, "a d"], B: Inexact[Array, "b d"]) -> Inexact[Array, "a b"]:
    """The kernel matrix, at the points' precision."""
    out = arrays.as_inexact(kernel(A, B), "kernel(A, B)", A.dtype)
    if out.shape != (len(A), len(B)):
        raise ValueError(f"`kernel` must give a matrix of shape {(len(A), len(B))}, but gave {out.shape}.")
    return out


def as_inputs(X: Any, name: str, dtype: np.dtype) -> Inexact[Array, "n d"]:
    """X as a matrix."""
    X = arrays.as_inexact(X, name, dtype)
    if X.ndim != 2:
        hint = f" For a single feature, pass {name}[:, None]." if X.ndim == 1 else ""
        raise ValueError(f"`{name}` must have shape (n, d), got {X.shape}.{hint}")
    return X


def as_targets(y: Any, n: int, dtype: np.dtype) -> Inexact[Array, "n *t"]:
    """y as a vector or a matrix with n rows."""
    y = arrays.as_inexact(y, "y", dtype)
    if y.ndim not in (1, 2) or len(y) != n or y.size == 0:
        raise ValueError(f"`y` must have shape ({n},) or ({n}, t) to match X's rows, got {y.shape}.")
    return y


def as_weights(sample_weight: Any, n: int, dtype: np.dtype) -> Float[Array, " n"] | None:
    """`sample_weight` as a vector of length n, if it was given."""
    if sample_weight is None:
        return None
    s = arrays.as_real(sample_weight, "sample_weight", dtype)
    if s.shape != (n,):
        raise ValueError(f"`sample_weight` must have shape ({n},), got {s.shape}.")
    return s


def as_flag(value: Any, name: str) -> bool:
    """An option that is on or off."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"`{name}` must be True or False (bind it with functools.partial under jit), got {value!r}."
        )
    return bool(value)


def prepare(
    X: Any,
    y: Any = None,
    *,
    intercept: bool = False,
    sample_weight: Any = None,
    kernel: Kernel | None = None,
    features: FeatureMap | None = None,
    penalty: Penalty | None = None,
    prior_mean: Any = None,
    method: Method = "auto",
) -> Problem:
    """Check shapes, types and combinations. `y` only has a say in the precision."""
    if method not in get_args(Method):
        raise ValueError(f"`method` must be one of {get_args(Method)}, got {method!r}.")
    others = {} if y is None else {"y": y}
    if is_operator(X):
        X = as_operator(X, "X", **others)
    else:
        X = as_inputs(X, "X", arrays.precision(X=X, **others))
        X = ArrayOperator(X.shape, X) if method == "cg" and kernel is None else X
    if isinstance(X, Operator):
        for name, value in {"kernel": kernel, "features": features}.items():
            if value is not None:
                raise X.refusal(f"`{name}`")
        if method not in ("auto", "cg"):
            raise X.refusal(f"`method={method!r}`")
    if 0 in X.shape:
        raise ValueError(f"`X` must have at least one row and one column, got shape {X.shape}.")
    dtype = jnp.finfo(X.dtype).dtype
    intercept = as_flag(intercept, "intercept")

    if features is not None:
        arrays.require(features, FeatureMap, "features", "tj.features.Polynomial(2)")
    if kernel is not None:
        arrays.require(kernel, Kernel, "kernel", "tj.kernels.RBF(1.0)")
        for name, value in {"features": features, "penalty": penalty}.items():
            if value is not None:
                raise ValueError(f"`kernel` and `{name}` cannot be combined: `{name}` is for linear models.")
        if isinstance(kernel, Precomputed) and X.shape[0] != X.shape[1]:
            raise ValueError(f"With kernel=Precomputed(), `X` must be square, got shape {X.shape}.")
        intercept = intercept or kernel._leaves_lines_free()

    weights = as_weights(sample_weight, len(X), dtype)
    problem = Problem(X, weights, kernel, features, penalty, None, intercept, method)
    if penalty is not None:
        arrays.require(penalty, Penalty, "penalty", "tj.penalties.Difference(2)")
        penalty._check(problem.width)
    if isinstance(penalty, _Weighted) and problem.width > len(X) and penalty._known_free() > MOST_FREE:
        problem = problem.replace(primal=True)
    return problem.with_prior_mean(prior_mean, y)
