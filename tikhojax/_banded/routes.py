"""The routes of a banded problem and of a long spline."""

from typing import Any

import jax
import jax.numpy as jnp

from .._dense.route import Job, Offers, Route
from .._model.design import OperatorDesign
from .banded import Banded, banded_route, is_banded, is_whittaker, views, worth_trying
from .posterior import FromBands
from .spline import BandedSpline

_FEW_SITES = 128  # Up to this many, a spline's dense route is as quick, and serves a path at once.


def _may_serve(job: Job) -> bool:
    real = not any(map(jnp.iscomplexobj, jax.tree.leaves((job.data, job.model))))
    return job.method == "auto" and job.need in ("ridge", "search") and real


def is_long_spline(job: Job) -> bool:
    return _may_serve(job) and job.model.is_spline and job.model.width == 1 and len(job.data) > _FEW_SITES


def has_bands(job: Job) -> bool:
    """Whether banded factorizations can answer for the fit's posterior, whichever route finds the fit."""
    return _may_serve(job) and is_banded(job.data, job.model)


def _is_tried(job: Job) -> bool:
    return has_bands(job) and (job.purpose == "leverages" or worth_trying(job.data, job.model))


def is_last(job: Job, traced: bool) -> bool:
    """Whether no products follow. They find the least of many solutions, which a smoother hardly ever has."""
    return has_bands(job) and (job.purpose == "leverages" or (traced and is_whittaker(job.data, job.model)))


def posterior(system: Any, factor: object, data: Any, model: Any) -> FromBands:
    return FromBands(data, model)


_OFFERS = Offers(views=views, posterior=posterior, bands=True, iterates=True)

ROUTES = [
    Route(is_long_spline, OperatorDesign, BandedSpline.of, banded_route, _OFFERS),
    Route(_is_tried, OperatorDesign, Banded.of, banded_route, _OFFERS),
]
