"""Several penalties at once, each with its weight."""

from collections.abc import Iterable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._backend.linalg import flushed, matmul, safe_divide
from .._base import arrays
from .._jax.derivatives import frozen
from .._numerics.roots import rewhitening
from ._diagonal import Diagonal
from ._penalty import Penalty, Scaled, near_null


class Sum(Penalty):
    """Σⱼ weightsⱼ · termⱼ(w). The terms may overlap, and the weights are 1 unless given.

    What every term of positive weight leaves free is free.

    >>> import tikhojax as tj
    >>> terms = [tj.penalties.Difference(1), tj.penalties.Diagonal([1, 1])]
    >>> print(tj.ridge([[1, 0], [0, 1]], [0, 4], 0.5, penalty=tj.penalties.Sum(terms, [3, 1])).coef.round(3))
    [0.75 1.25]
    """

    terms: tuple[Penalty, ...]
    weights: Float[Array, " terms"] | None

    def __init__(self, terms: Iterable[Penalty], weights: Any = None) -> None:
        if not isinstance(terms, Iterable) or not (terms := tuple(terms)):
            raise TypeError("`terms` must be a list of one or more penalties.")
        for term in terms:
            arrays.require(term, Penalty, "terms", "[tj.penalties.Quadratic(S) for S in matrices]")
        self.terms, self.weights = terms, None if weights is None else arrays.as_real(weights, "weights")

    def _pairs(self) -> Iterable[tuple[Any, Penalty]]:
        weights = [1] * len(self.terms) if self.weights is None else flushed(self.weights)
        return zip(weights, self.terms, strict=True)

    def _mapped(self, function: Any) -> Self:
        return eqx.tree_at(lambda p: p.terms, self, tuple(map(function, self.terms)))

    def _merged(self, d: int, dtype: Any) -> Diagonal:
        """The same penalty, if it is `_separable`."""
        return Diagonal(self._times(jnp.ones(d, jnp.finfo(dtype).dtype)))

    def __call__(self, w: Inexact[Array, " d"], /) -> Inexact[Array, " k"]:
        return jnp.concatenate([weight**0.5 * term(w) for weight, term in self._pairs()])

    @property
    def _separable(self) -> bool:
        return all(term._separable for term in self.terms)

    @property
    def _in_any_precision(self) -> bool:
        return all(term._in_any_precision for term in self.terms)

    @property
    def _rounded(self) -> bool:
        return any(term._rounded for term in self.terms)

    def _ready(self) -> Self:
        return self._mapped(lambda term: term._ready())

    def _truncated(self) -> Self:
        return self._mapped(lambda term: term._truncated())

    def _check(self, d: int) -> None:
        if self.weights is not None and self.weights.shape != (len(self.terms),):
            raise ValueError(
                f"`weights` must have one entry for each of the {len(self.terms)} terms, "
                f"got shape {self.weights.shape}. For several sets of weights, use jax.vmap."
            )
        for term in self.terms:
            term._check(d)

    def _is_valid(self) -> Bool[Array, ""]:
        valid = [term._is_valid() & (weight >= 0) & (weight < jnp.inf) for weight, term in self._pairs()]
        return jnp.all(jnp.stack(valid))

    def _known_free(self, d: int) -> int:
        if not self._separable:
            return 0
        with jax.ensure_compile_time_eval():
            return self._merged(d, jnp.result_type(float))._known_free(d)

    def _times(self, w: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        return sum((weight * term._times(w) for weight, term in self._pairs()), jnp.zeros_like(w))

    def _value(self, w: Inexact[Array, "*b d"]) -> Float[Array, "*b"]:
        return jnp.sum(jnp.stack([weight * term._value(w) for weight, term in self._pairs()]), 0)

    def _rows(self, w: Inexact[Array, " d"]) -> tuple[Inexact[Array, " k"], Float[Array, " k"]]:
        parts = [(weight, *term._rows(w)) for weight, term in self._pairs()]
        return jnp.concatenate([r for _, r, _ in parts]), jnp.concatenate([c * s for c, _, s in parts])

    def _balanced(
        self, d: int, dtype: np.dtype
    ) -> tuple[list[Array], Float[Array, " d"], Float[Array, " J"]]:
        """Each term's root at unit size, the sizes of the columns, and the factor that restores each root.

        The null space is that of the terms together, whatever their weights, so it is found without those.
        """
        roots, sizes, factors = [], [], []
        for weight, term in frozen(self)._pairs():
            L, size = term._root(d, dtype)
            factor = weight**0.5 * jnp.max(size)
            scale = safe_divide(factor > 0, jnp.max(size))
            roots.append(L * scale)
            sizes.append(size * scale)
            factors.append(factor)
        return roots, jnp.max(jnp.stack(sizes), 0), jnp.stack(factors)

    def _svd(self, d: int, dtype: np.dtype) -> Scaled:
        roots, sizes, _ = self._balanced(d, dtype)
        return Scaled.of(jnp.concatenate(roots), sizes)

    def _rank(self, sigma: Float[Array, " d"]) -> Int[Array, ""] | int:
        d, rank = len(sigma), super()._rank(sigma)
        if self._rounded:  # Terms that share a null space each know it only so well.
            rank = jnp.minimum(rank, jnp.sum(~near_null(sigma, rank, 1000)))
        for weight, term in self._pairs():
            if not term._separable and (free := term._known_free(d)):
                rank = jnp.maximum(rank, (weight > 0) * (d - free))
        return rank

    def _rank_in_doubt(self, d: int, dtype: np.dtype) -> Bool[Array, ""] | bool:
        doubt = super()._rank_in_doubt(d, dtype)
        for weight, term in self._pairs():
            doubt |= (weight > 0) & term._rank_in_doubt(d, dtype)
        return doubt

    def _whiten(self, d: int, dtype: np.dtype) -> tuple[Inexact[Array, "d d"], Bool[Array, " d"]]:
        """The balanced sum is whitened first, and the weights come in after."""
        if self._separable:
            return self._merged(d, dtype)._whiten(d, dtype)
        (T, free), (roots, _, factors) = super()._whiten(d, dtype), self._balanced(d, dtype)
        factors = jnp.concatenate([jnp.full(len(L), s) for L, s in zip(roots, factors, strict=True)])
        return matmul(T, rewhitening(matmul(jnp.concatenate(roots), T * ~free), factors, free)), free
