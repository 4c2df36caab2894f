"""The route of a convolution and a penalty that one fast transform diagonalizes."""

import jax.numpy as jnp

from .._dense.route import Offers, Route
from .._model.data import Data
from .._model.design import OperatorDesign
from .._model.model import Model
from .posterior import FromTransform
from .readings import eigenvalues, modes, views
from .transform import Diagonalized, Transformed, transform_route


def _posterior(system: Transformed, factor: Diagonalized, data: Data, model: Model) -> FromTransform:
    residual_dof = jnp.asarray(system.count - system.free_count(factor), data.dtype)
    return FromTransform(data.X, system.penalty, residual_dof, system.intercept)


_OFFERS = Offers(modes, views, eigenvalues=eigenvalues, posterior=_posterior)

ROUTES = [
    Route(lambda job: job.form == "transform", OperatorDesign, Transformed.of, transform_route, _OFFERS)
]
