"""Differentiable regularization in JAX: whole paths in one call."""

from . import features, filters, kernels, losses, penalties
from ._base.status import Status, TroubleWarning
from ._core.fit import Fit

__all__ = ["Fit", "Status", "TroubleWarning", "features", "filters", "kernels", "losses", "penalties"]
