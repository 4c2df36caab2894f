"""Differentiable regularization in JAX: whole paths in one call."""

from . import datasets, features, filters, kernels, losses, penalties
from ._base.status import Status, TroubleWarning
from ._core.fit import Fit
from ._core.spectrum import Spectrum, decompose
from ._solvers.ridge import ridge
from ._solvers.spectral import spectral

__all__ = [
    "Fit",
    "Spectrum",
    "Status",
    "TroubleWarning",
    "datasets",
    "decompose",
    "features",
    "filters",
    "kernels",
    "losses",
    "penalties",
    "ridge",
    "spectral",
]
