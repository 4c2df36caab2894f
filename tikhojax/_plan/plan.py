"""The one place where a route is chosen, and where a job that has none is refused."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._backend import limit
from .._backend.linalg import least_valid
from .._banded.banded import Banded, banded_route, is_banded, is_whittaker, worth_trying
from .._banded.spline import BandedSpline
from .._base.stop import Stop
from .._dense import routes, svd
from .._dense.dual import Dual
from .._dense.factor import INVERTED, Factor
from .._dense.primal import Primal
from .._dense.routes import Route, Shortcut
from .._dense.system import System
from .._dense.wide import Differenced, Spline, Wide
from .._jax.batching import anywhere, lone, redone
from .._jax.sharding import parts
from .._model.data import Data
from .._model.design import Dense, Design, OperatorDesign
from .._model.kernel_design import KernelDesign, Tiled
from .._model.model import Model
from .._model.spline import SplineDesign
from .._numerics.operator import Operator, refusal
from .._operators import factored, subspace
from .._operators.iterative import MatrixFree, krylov_route
from .._operators.tiled import tiled_route
from .._streams import streamed
from .._streams.design import Streamed
from .._transform import transform
from ..features import Nystrom
from ..filters import Filter, Tikhonov
from ..penalties import Difference
from .public import Rung

Method = Literal["auto", "cholesky", "gram", "svd", "cg"]

# What a solver needs of a problem:
#   "ridge"       solutions at given λ, by any factor;
#   "search"      the same at any λ, and the scale of λ;
#   "spectrum"    eigenvalues, for a filter;
#   "modes"       every mode's values at the rows, or else products, for a loss that is not quadratic;
#   "products"    the design alone.
Need = Literal["ridge", "search", "spectrum", "modes", "products"]

_FEW = 2048  # Up to this many rows, features that approximate a kernel are simply computed.
_FEW_SITES = 128  # Up to this many, a spline's dense route is as quick, and serves a path at once.
# How many copies of its square matrix a system's stable route works in, as XLA's memory analysis has it.
_COPIES = {Dual: 5, Spline: 12, Wide: 11, Differenced: 11, Primal: 11, streamed.StreamedPrimal: 14}
_FOR_STANDARD_FORM = 8  # More, with a penalty.
# From a side of this, plus that for each target, a few Cholesky factors beat an eigendecomposition on a CPU.
_SHIFTS_FROM, _SHIFTS_EACH = 1300, 800

_LINEAR_ROUTE = (
    "Use method='cg' in `ridge`, or pass X as a lineax operator or a sparse matrix: those need only products."
)
_KERNEL_ROUTE = (
    "Use method='cg' in `ridge` for the exact fit by blocked kernel products, or approximate the kernel with "
    "features=tj.features.Nystrom(kernel, centers) or RandomFourier."
)


class Plan(NamedTuple):
    """How a problem is solved. It is static, so a route that it does not name is never compiled."""

    design: type[Design]
    system: type[System] | None = None
    single: Route | None = None  # For one λ, where that has a faster route than a path has.
    path: Route | None = None  # For every λ, or any filter, at once.
    fallback: Route | None = None  # For when those are not trusted.
    iterative: Callable[[Any, Stop], Factor] | None = None  # In place of all three.
    checked: bool = True  # Whether the fast routes must be trusted to be used.
    gigabytes: float = 0.0  # The dense limit.
    shortcuts: tuple[Shortcut, ...] = ()  # To be tried before `path`.
    bands_or_products: bool = False  # Whether either may serve. If `banded`, products are the stable rung.

    @property
    def spectral(self) -> bool:
        """Whether one factorization serves every λ and every filter."""
        return self.path is not None

    @property
    def each(self) -> bool:
        """Whether each λ takes a Cholesky factor of its own."""
        return self.path is None and self.single is not None

    @property
    def banded(self) -> bool:
        """Whether each λ takes a banded QR factorization, which gives all that a dense one does of ridge."""
        return self.iterative is banded_route

    @property
    def has_bands(self) -> bool:
        """Whether banded factorizations can answer for the fit's posterior, whatever route finds the fit."""
        return self.banded or self.bands_or_products

    def for_leverages(self) -> "Plan":
        """This plan, for a criterion that products cannot serve."""
        bands = Plan(OperatorDesign, Banded, iterative=banded_route, gigabytes=self.gigabytes)
        return bands if self.bands_or_products else self

    def for_terms(self) -> "Plan":
        """This plan, for a factor that serves any weights of the terms of a `Sum`."""
        return self._replace(
            single=None, path=routes.primal_root if self.path is routes.primal_eigh else self.path
        )

    def check_size(self, side: int, dtype: Any, **how: Any) -> None:
        """Raise if a dense square matrix of this side is out of reach."""
        advice = _KERNEL_ROUTE if self.design.dual else _LINEAR_ROUTE
        limit.check(side, dtype, self.gigabytes, advice, **how)


def make_plan(data: Data, model: Model, method: Method, need: Need, gigabytes: float, rung: Rung) -> Plan:
    """The plan for data and a model, from their shapes and types alone."""
    if method not in get_args(Method):
        raise ValueError(f"`method` must be one of {get_args(Method)}, got {method!r}.")
    if method == "auto" and need in ("ridge", "search") and (banded := _banded(data, model)):
        plan = Plan(OperatorDesign, banded, iterative=banded_route, gigabytes=gigabytes)
        if banded is BandedSpline or (rung == "both" and is_whittaker(data, model)):
            return plan
        if rung != "fast" or not worth_trying(data, model):  # Of many solutions, products find the least.
            plan = _by_products(data, model, method, need, gigabytes, rung)._replace(gigabytes=gigabytes)
        return plan._replace(bands_or_products=True)
    if isinstance(data.X, Operator) or method == "cg":
        return _by_products(data, model, method, need, gigabytes, rung)._replace(gigabytes=gigabytes)

    n, d, dtype, features = len(data), model.width, data.X.dtype, model.features
    if isinstance(features, Nystrom):  # It factors the kernel matrix of its centres.
        limit.check(d, dtype, gigabytes, "Use fewer centres.")
    streams = (
        features is not None and features._approximates_kernel and n > max(_FEW, d) and need != "products"
    )
    streams &= not model.many_free
    if features is not None and (not streams or need == "modes"):
        limit.check_held(n, d, dtype, gigabytes)

    penalty = model.penalty
    along_one_axis = type(penalty) is Difference and len(penalty.shape or [d]) == 1 and not penalty.periodic
    wide, forced, side = (routes.wide_cholesky, routes.wide_eigh, svd.wide_svd), routes.dual_eigh, n
    spline = model.is_spline and n > 1 and limit.fits(_COPIES[Spline] * n * n * dtype.itemsize, gigabytes)
    if spline and need != "products":
        plan = Plan(SplineDesign, Spline, *wide)
    elif model.kernel is not None:
        plan = Plan(KernelDesign, Dual, routes.kernel_cholesky, routes.dual_eigh, routes.dual_eigh)
    elif d > n and not model.many_free and (penalty is None or penalty._separable):
        plan = Plan(Dense, Wide, *wide)
    elif d > max(_FEW, 2 * n) and not model.many_free and along_one_axis:
        plan = Plan(Dense, Differenced, *wide)
    elif streams:
        fast = streamed.streamed_cholesky, streamed.streamed_eigh
        plan, side = Plan(Streamed, streamed.StreamedPrimal, *fast, streamed.streamed_svd), d
        forced = streamed.streamed_eigh_forced if penalty is None else streamed.streamed_eigh
    else:
        plan, side = Plan(Dense, Primal, routes.primal_cholesky, routes.primal_eigh, svd.primal_svd), d
        forced = routes.primal_eigh_forced
    plan = plan._replace(gigabytes=gigabytes)

    if need == "products":
        if model.kernel is not None:
            plan.check_size(n, dtype, factored=False)
        return Plan(plan.design, gigabytes=gigabytes)
    plan.check_size(side, dtype)
    system: Any = plan.system
    copies = _COPIES[system] + _FOR_STANDARD_FORM * (penalty is not None and not system.dual)
    # Only the stable route provides for the free modes of a penalty that couples the columns.
    free = not system.dual and penalty is not None and not penalty._separable and penalty._known_free(d)
    if method == "cholesky" and need == "ridge":
        return plan._replace(path=None, fallback=None, checked=False)
    # What the stable route hands to a library: a wide design, or one triangle from each device.
    largest = (n, 2 * n if spline else d) if system.dual else (parts(n, data.X) * d, d)
    if free or method == "svd":
        plan.check_size(side, dtype, copies=copies)
    elif not limit.fits(copies * side**2 * dtype.itemsize, gigabytes) or (
        system is not Dual and not limit.has_svd(*largest)
    ):
        plan = plan._replace(fallback=routes.flagging(plan.path))

    if method == "svd" or (rung == "stable" and (method == "auto" or penalty is not None)):
        return plan._replace(single=None, path=plan.fallback, fallback=None)
    if method != "auto":  # Only a penalty's free modes can make it fail.
        fallback = plan.fallback if penalty is not None and not system.dual else None
        plan = plan._replace(single=None, path=forced, fallback=fallback)
    if streams or need != "ridge":  # Beside a pass over the rows, a Cholesky factor would save nothing.
        plan = plan._replace(single=None)
    if free:
        plan = plan._replace(path=plan.fallback)
    if method == "auto" and need == "ridge" and penalty is None:
        plan = plan._replace(shortcuts=_shortcuts(system, side, math.prod(data.targets)))
    return plan._replace(fallback=None) if rung == "fast" else plan


def _banded(data: Data, model: Model) -> type[System] | None:
    if any(map(jnp.iscomplexobj, jax.tree.leaves((data, model)))):
        return None
    if model.is_spline and model.width == 1 and len(data) > _FEW_SITES:
        return BandedSpline
    return Banded if is_banded(data, model) else None


def _shortcuts(system: type[System], side: int, targets: int) -> tuple[Shortcut, ...]:
    shifts = jax.default_backend() == "cpu" and side >= _SHIFTS_FROM + _SHIFTS_EACH * targets
    if system is Primal:
        return (routes.primal_shifts,) * shifts + (routes.primal_graded,) * (side > INVERTED)
    return (routes.dual_shifts,) * (shifts and system in (Dual, Wide))


def need_of(filter: Filter, model: Model, method: Method, name: str) -> Need:
    """What a filter needs under the squared loss. `name` is the argument that it came in."""
    if isinstance(filter, Tikhonov):
        return "ridge"
    if method == "cholesky":
        raise ValueError(
            f"`method='cholesky'` cannot be combined with `{name}` {type(filter).__name__}: it solves "
            "ridge only."
        )
    return "products" if filter._depends_on_y and model.penalty is None else "spectrum"


def _by_products(data: Data, model: Model, method: Method, need: Need, gigabytes: float, rung: Rung) -> Plan:
    if data.summarized is not None:
        raise ValueError(
            "`method='cg'` cannot be combined with a Summary as `X`, which is small enough to factor."
        )
    if model.kernel is not None:
        if need != "ridge":
            raise ValueError(
                "`kernel` and `method='cg'` can be combined only in `ridge`, and in `evaluate` and `select` "
                "with a grid of λ and Holdout or KFold."
            )
        return Plan(Tiled, Dual, iterative=tiled_route)
    if model.features is not None:
        raise refusal("`features`")
    if method not in ("auto", "cg"):
        raise refusal(f"`method={method!r}`")
    if method == "auto" and need in ("ridge", "search", "spectrum") and transform.applies(data, model):
        return Plan(OperatorDesign, transform.Transformed, path=transform.transform_route)
    if need == "spectrum":
        raise refusal("this call")
    if need == "products":
        return Plan(OperatorDesign)
    penalized, system, route = model.penalty is not None, MatrixFree, subspace.subspace_route
    if method == "auto" and need != "modes" and factored.pays(data.X, penalized, need == "search", gigabytes):
        system, route = factored.FactoredPrimal, factored.factored_route
        rung = rung if data.dtype.itemsize > 4 else "both"  # In float32 the ends of a path need the runs.
    elif need == "modes" or not penalized:
        return Plan(OperatorDesign, MatrixFree, iterative=krylov_route)
    return Plan(OperatorDesign, system, iterative=factored.without_runs(route) if rung == "fast" else route)


def factorize(plan: Plan, system: System, sums: Any, filter: Filter, rows: bool, at_rest: Array) -> Factor:
    """Factor a frozen system by the plan's fast route, and by its fallback if that is not trusted.

    A plain call has no fallback in its first plan. It reads `RETRY` in the status, and is made again.
    `at_rest` says that no derivative will be asked of the factor.
    """
    path, one = filter._parameter, filter._parameter.size == 1
    # A number that a `vmap` maps where it maps the matrix or the penalty. Its value is never read.
    leaves = [jax.tree.leaves(sums)[0], *jax.tree.leaves(system.penalty)]
    entry: Any = sum(jnp.ravel(x)[0] for x in leaves if jnp.size(x))
    single = plan.single if plan.each or (one and not rows) else None
    if isinstance(filter, Tikhonov):  # The least λ is the hardest.
        filter = filter._with(least_valid(filter.lam))
    else:
        single = None
    shortcuts = plan.shortcuts if isinstance(filter, Tikhonov) and path.size > 1 and not rows else ()

    def by(route: Any, filter: Filter = filter) -> Any:
        return conformed(route(system, sums, filter, rows))

    def conformed(factor: Any) -> Any:
        return factor if plan.fallback is None else system.conformed(factor.joined() if single else factor)

    def by_first(shortcuts: tuple[Shortcut, ...]) -> Any:
        if not shortcuts:
            return by(single or plan.path)
        found, factor = shortcuts[0](system, sums, path, at_rest)
        others = functools.partial(by_first, shortcuts[1:])
        return lax.cond(anywhere(~found), others, lambda: conformed(factor()))

    if single is not None and plan.fallback is not None:
        # A `vmap` over λ alone shares one eigendecomposition. The compiler drops the other branch.
        lam, alone = lone(entry, filter._parameter)
        factor = lax.cond(alone, lambda: by(single, filter._with(lam)), lambda: by(plan.path))
    else:
        factor = by_first(shortcuts)
    trusted = factor.replace(trusted=jnp.array(True))
    if plan.fallback is None or (single is None and plan.fallback is plan.path):
        return factor if plan.checked else trusted
    return redone(lambda: by(plan.fallback), ~factor.trusted, entry, trusted)
