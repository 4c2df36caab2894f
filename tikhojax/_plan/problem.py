"""What a solver is handed: the data, the model, and the plan for them."""

import dataclasses
from typing import Any, Literal, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._backend import limit
from .._backend.linalg import matmul, power_of_two, times
from .._base import arrays
from .._base.record import Record
from .._base.status import RETRY, Status, first, flag, worst
from .._base.stop import Stop
from .._dense import routes
from .._dense.wide import Wide
from .._jax.batching import anywhere
from .._jax.derivatives import at_rest, frozen
from .._model.data import Data
from .._model.design import Design
from .._model.fit import Fit, assemble
from .._model.model import Model, zeroed
from .._model.predictor import Solution
from ..filters import Filter
from ..penalties import Groups
from .plan import Method, Need, Plan, factorize, make_plan
from .public import rung


class Problem(Record):
    """Everything about a fit but the loss and the amount of regularization.

    It is made outside `jit`. Inside, call `cleaned` first: the other methods assume it.
    """

    data: Data
    model: Model
    plan: Plan = eqx.field(static=True)
    stop: Stop = Stop()
    factor: Any = None  # A `Factor`, of the kind that the plan makes: a Spectrum's, or from `factored`.
    system: Any = None  # A `System`, of the kind that the plan names.
    sums: Any = None  # What `factored` has started from, if its factor may have `UNEXPLORED` modes.
    group_grams: Inexact[Array, "groups n n"] | None = None  # See `with_group_grams`.

    @staticmethod
    def of(data: Data, model: Model, method: Method, need: Need, gigabytes: float = 0.0) -> "Problem":
        """The problem, planned under the dense limit in force, or under `gigabytes` if that is more."""
        return Problem(
            data, model, make_plan(data, model, method, need, max(gigabytes, limit.current()), rung.get())
        )

    @property
    def dtype(self) -> np.dtype:
        """The real dtype of the computation."""
        return self.data.dtype

    def cleaned(self, rescale: Literal["each", "all"] | None = None) -> Self:
        """This problem at the data's precision, with no junk in rows of weight zero, and with its system.

        A result that is proportional to y may have each target, or all together, divided by a power of 2
        near its size. That changes no digit, and keeps every square in range. See `in_units`.
        """
        data, model, factor = arrays.cast((self.data, self.model, self.factor), self.dtype)
        if rescale is not None:
            sizes = data.sizes
            if model.prior_mean is not None:
                sizes = jnp.maximum(sizes, jnp.max(jnp.abs(model.prior_mean), -1))
            if data.given_offset is not None:
                sizes = jnp.maximum(sizes, data.replace(y=data.given_offset.T).sizes)
            if rescale == "all" and len(sizes) > 1:  # Halfway, if that leaves the largest in range.
                most, least = jnp.max(sizes, keepdims=True), jnp.min(jnp.where(sizes > 0, sizes, jnp.inf))
                room = jnp.finfo(most.dtype).max ** 0.3
                sizes = jnp.maximum(jnp.sqrt(most) * jnp.sqrt(least), most / room)
            unit = power_of_two(sizes)
            y = jnp.asarray(data.y)
            # As the result of a branch it is one copy, where XLA would fuse one into each layout of y.
            y = (
                y / unit
                if y.size < 2**16
                else lax.cond(anywhere(unit != 1), jnp.divide, lambda y, _: y, y, unit)
            )
            offset = jax.tree.map(lambda x: x / unit[:, None], data.given_offset)
            data = data.replace(y=y, given_offset=offset, unit=unit)
            each = unit[0] if data.one_target else unit[:, None]
            model = model.replace(prior_mean=jax.tree.map(lambda w: w / each, model.prior_mean))
        model = model.ready()
        problem = self.replace(model=model).on(model.clean(data), data)
        return problem.replace(group_grams=self.group_grams)._with(factor)

    def truncated(self) -> Self:
        """This problem, not yet cleaned, for a score that reads the rank. See `Penalty._truncated`."""
        penalty = arrays.cast(self.model.penalty, self.dtype)
        if penalty is None or self.factor is not None:
            return self
        return self.replace(model=self.model.replace(penalty=penalty._truncated()))

    def on(self, data: Data, given: Data | None = None) -> Self:
        """The same model on other, cleaned, data. `given` is what those were cleaned from."""
        plan, model, system = self.plan, self.model, None
        if plan.system is not None:
            design = self.replace(data=data).design()
            system = plan.system.of(design if given is None else design.uncleaned(data, given), data, model)
        return self.replace(data=data, factor=None, sums=None, group_grams=None, system=system)

    def fitting(self, Y: Inexact[Array, "*t n"]) -> Self:
        """This problem for other targets, which are measured from the prior mean."""
        return self.replace(
            data=self.data.replace(y=Y.T, offset=None, given_offset=None),
            model=self.model.replace(prior_mean=None),
        )

    def _with(self, factor: Any) -> Self:
        return self if factor is None else self.replace(factor=factor, system=self.system.informed(factor))

    def with_group_grams(self, candidates: int) -> Self:
        """This problem, not yet cleaned, with each group's AAᴴ if that pays for so many `Groups`."""
        groups, n, d = cast(Groups, self.model.groups), len(self.data), self.model.width
        if self.plan.system is not Wide or len(groups.p) > min(candidates - 1, 2 * d / n):
            return self
        A = frozen(self.cleaned().system.design.A)
        gram = lambda k: times(jnp.conj(A), jnp.where(groups.ids == k, A, 0))  # noqa: E731
        return self.replace(group_grams=lax.map(gram, jnp.arange(len(groups.p))))

    def weighted(self, p: Float[Array, " groups"]) -> Self:
        """This problem, not yet cleaned, with other weights for its `Groups`."""
        data, model = self.data, self.model.weighted(p)
        if model.stacked is not None and data.stack is not None:
            data = data.replace(X=model.stacked._mix(data.stack))
        return self.replace(data=data, model=model)

    def design(self) -> Design:
        return self.plan.design.of(*self.model.masked(self.data))

    def factored(self, filter: Filter, *, rows: bool = False, sums: Any = None) -> Self:
        """This problem with a factor that keeps the accuracy promise along `filter`'s whole path.

        With `rows`, the factor serves `System.modes`, and any targets. Without, it serves these targets
        along this path. `sums` is what `System.sums` would give, for a caller who has a cheaper way to it.
        """
        if self.factor is not None and not (rows and self.factor_is_for_these_targets):
            return self
        system = frozen(self.system)
        if self.plan.iterative is not None:
            return self._with(self.plan.iterative(system, frozen(self.stop)))
        if (grams := self.group_grams) is not None:
            groups = system.penalty
            prior = jnp.zeros_like(groups.p).at[groups.ids].set(zeroed(system.prior, self.model.off))
            K = matmul(prior, grams.reshape(len(prior), -1)).reshape(grams.shape[1:])
            sums = system.sums(frozen(self.data.response), K)
        sums = system.sums(frozen(self.data.response)) if sums is None else sums
        still = at_rest((self.system, self.data.response, filter))
        factor = factorize(self.plan, system, sums, frozen(filter), rows, still)
        return self._with(factor).replace(sums=sums if routes.primal_shifts in self.plan.shortcuts else None)

    @property
    def factor_is_for_these_targets(self) -> bool:
        return getattr(self.factor, "moments", None) is not None

    def ridge(self, lam: Float[Array, "*path #t"]) -> tuple[Solution, Int[Array, "*path #t"]]:
        """The solution of a factored problem, and its status. λ may differ from target to target."""
        solution, status = self.system.ridge(self.factor, self.data.response, lam)
        return solution.replace(coef=zeroed(solution.coef, self.model.off)), status

    def status(self) -> Int[Array, ""]:
        """The status of the data, the options and the factor."""
        status = self.model.status(self.data, (self.system or self.design()).status())
        if self.plan.iterative is not None:
            return worst(status, self.stop.status())
        return status if self.factor is None else worst(status, flag(~self.factor.trusted, RETRY))

    def retried(self, status: Int[Array, "*path"]) -> Int[Array, "*path"]:
        """`status`, with `RETRY` for what the banded route has left unresolved and products may resolve."""
        if not (self.plan.banded and self.plan.bands_or_products):
            return status
        return worst(status, flag((status != Status.OK) & self.system.chain.may_be_singular, RETRY))

    def fit(
        self, solution: Solution, lam: Float[Array, "..."], status: Int[Array, "*path"], **more: Any
    ) -> Fit:
        """The Fit of a solution. See `assemble`."""
        limit.check_path(solution.coef.shape, solution.coef.dtype, self.plan.gigabytes)
        if more.get("posterior") is not None and solution.rms is None:  # Products have found the fit.
            rms = self.system.rms(self.factor, self.data.response, jnp.asarray(lam), solution.coef)
            solution = solution.replace(rms=rms)
        return assemble(self.data, self.model, solution, jnp.asarray(lam), self.retried(status), **more)

    def in_units(self, fit: Fit) -> Fit:
        """A fit to rescaled targets, as the fit to the caller's."""
        if (unit := self.data.unit) is None:
            return fit
        fit = fit._mapped(lambda x: x * (unit[0] if len(unit) == 1 else unit))
        overflows = jnp.any(jnp.isinf(fit.norm), range(len(fit.shape), fit.norm.ndim))
        return dataclasses.replace(fit, status=first(fit.status, flag(overflows, Status.OUT_OF_RANGE)))
