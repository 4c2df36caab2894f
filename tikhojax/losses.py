"""Losses ℓ(f, y)."""

import abc

import equinox as eqx
from jaxtyping import Array, Float, Inexact

from ._base.linalg import abs2

__all__ = ["Loss", "Squared"]


class Loss(eqx.Module):
    """A loss, convex in the prediction. A subclass defines `__call__`."""

    @abc.abstractmethod
    def __call__(self, f: Inexact[Array, "*s"], y: Inexact[Array, "*s"], /) -> Float[Array, "*s"]:
        """ℓ(f, y), entry by entry."""


class Squared(Loss):
    """|f − y|², with no factor ½."""

    def __call__(self, f: Inexact[Array, "*s"], y: Inexact[Array, "*s"], /) -> Float[Array, "*s"]:
        return abs2(f - y)
